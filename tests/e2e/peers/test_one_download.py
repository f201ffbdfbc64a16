"""Peers that read one archived checkpoint download each block once."""

import os
import signal

import pytest

from harness.checkpoints import read_files, write_files
from harness.clock import Clock
from harness.jobs import dcp_parts, join, join_as, peer_flags, save_dcp, settle, together, union
from harness.node import flags
from harness.system import MIB

SHARD = 9 * MIB


@pytest.fixture
def saved(new_node):
    writer = new_node().mount()
    files = write_files(writer / "run/step-1", union(dcp_parts(4, 1, SHARD)))
    writer.unmount()
    return files


def fleet(new_node, count, **options):
    nodes = together(lambda node: node.mount(**options), [new_node() for _ in range(count)])
    assert join(nodes, "fleet", peers=True) == "step-1"
    return nodes


def downloaded(nodes):
    return sum(node.transferred("downloaded") for node in nodes)


@pytest.mark.parametrize("read_only", [False, True], ids=["resuming", "read-only"])
def test_all_read_everything(new_node, saved, read_only):
    nodes = fleet(new_node, 5, read_only=read_only)
    assert together(lambda node: read_files(node / "run/step-1"), nodes) == [saved] * 5
    assert 4 * SHARD <= downloaded(nodes) <= 1.1 * 4 * SHARD
    assert sum(node.status()["transfer"]["shared_bytes"] for node in nodes) >= 15 * SHARD


def test_a_shard_that_one_node_reads_is_stored_once(new_node, saved):
    nodes = fleet(new_node, 4)
    for rank, node in enumerate(nodes):
        name = f"__{rank}_0.distcp"
        assert (node / "run/step-1" / name).read_bytes() == saved[name]
    for node in nodes:
        assert SHARD <= node.status()["space"]["used_bytes"] < SHARD + MIB
        assert node.status()["transfer"]["shared_bytes"] == 0


@pytest.mark.parametrize("fault", ["killed", "frozen", "evicted", "damaged"])
def test_a_node_that_cannot_serve_is_bypassed(new_node, saved, fault):
    first, second = fleet(new_node, 2, read_only=True)
    assert read_files(first / "run/step-1") == saved
    if fault == "killed":
        first.kill()
    elif fault == "frozen":
        os.kill(first.pid, signal.SIGSTOP)
    elif fault == "evicted":
        first.do("evict", "run")
    else:
        for path in (first.cache / "tree/run/step-1").glob("*.distcp"):
            with path.open("r+b") as file:
                file.write(b"not what was saved")
    try:
        assert read_files(second / "run/step-1") == saved
    finally:
        if fault == "frozen":
            os.kill(first.pid, signal.SIGCONT)


def test_readers_leave_the_training_job_alone(new_job, new_node):
    trainers = new_job(2, peers=True)
    save_dcp(trainers, 1)
    settle(trainers)
    readers = fleet(new_node, 2, read_only=True)
    assert "they share their downloads" in readers[0].do("status").stdout
    files = save_dcp(trainers, 2, size=SHARD)
    settle(trainers)
    assert join(readers, "fleet", peers=True) == "step-2"
    assert [read_files(node / "run/step-2") for node in readers] == [files] * 2
    assert downloaded(readers) <= 1.1 * 2 * SHARD


def test_a_read_only_mount_joins_only_with_peers(new_node, saved):
    node = new_node().mount(read_only=True)
    assert "read-only" in join_as(node, 0, 2).stderr
    assert join_as(node, 0, 1, *peer_flags(node)).stdout == f"{node / 'run/step-1'}\n"


def test_gc_purges_the_messages_of_readers(new_node, saved, archive):
    node, _ = fleet(new_node, 2, read_only=True)
    assert any("/jobs/readers/" in key for key in archive.all_keys())
    Clock(node).advance(days=8)
    node.run("gc", archive.url, *flags(archive.options), "--apply")
    assert not any("/jobs/readers/" in key for key in archive.all_keys())
