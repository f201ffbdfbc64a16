"""Peers that restart, freeze, are cut off or are lost."""

import json
import os
import signal

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, write_files
from harness.crashes import DiskCountdown
from harness.jobs import (
    await_contact,
    dcp_parts,
    join,
    join_as,
    peer_flags,
    peers_of,
    restart,
    save_dcp,
    settle,
    together,
    union,
)
from harness.network import Network
from harness.node import LONG_SETTLE
from harness.scenes import listing
from harness.system import MIB, eventually, throughout


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def hosts(network, new_node):
    return [network.add(new_node()).mount() for _ in range(3)]


def fails(call, *arguments):
    with pytest.raises(OSError, match="Input/output error"):
        call(*arguments)


def trouble(node):
    return peers_of(node)["trouble"] or ""


@pytest.mark.parametrize("renamed", ["", "/__1_0.distcp"], ids=["directory", "file"])
def test_a_daemon_that_dies_as_it_follows_a_rename_keeps_its_file(new_node, renamed):
    nodes = [new_node(), new_node()]
    countdown = DiskCountdown(nodes[1])
    join([node.mount(settle=60) for node in nodes], peers=True)
    for calls in 1, 2:
        old, new = f"run/old{calls}", f"run/new{calls}"
        part = write_files(nodes[1] / old, dcp_parts(2, calls)[1])
        (nodes[0] / new).mkdir()
        countdown.left = calls
        (nodes[0] / (old + renamed)).rename(nodes[0] / (new + renamed))
        moved = nodes[1].cache / "tree" / new / "__1_0.distcp"
        eventually(lambda moved=moved: countdown.left <= 0 or moved.exists())
        countdown.left = -1
        nodes[1].kill(expect_running=False)
        nodes[1].remount()
        assert [read_files(node / new) for node in nodes[::-1]] == [part, part]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_daemon_restarts_in_the_middle_of_a_save(new_job, archive, victim):
    nodes = new_job(3, peers=True)
    parts = dcp_parts(3, 1)
    (nodes[2] / "run/step-1.tmp").mkdir()
    for rank in 2, 1, 0:
        write_files(nodes[rank] / "run/step-1.tmp", parts[rank])
        restart(nodes[victim])
        assert listing(nodes[2] / "run/step-1.tmp") == set(union(parts[rank:]))
    (nodes[2] / "run/step-1.tmp").rename(nodes[2] / "run/step-1")
    restart(nodes[victim])
    assert all(read_files(node / "run/step-1") == union(parts) for node in nodes)
    settle(nodes)
    assert archive.files("run") == {f"step-1/{name}": data for name, data in union(parts).items()}


def test_a_rename_that_a_frozen_node_missed_outlives_rank_0_and_nothing_half_commits(
    new_job, archive
):
    """The first name is not a temporary one, so only the log ties rank 1's file to the save."""
    nodes = new_job(2, peers=True)
    saved = {}
    for rank, node in enumerate(nodes):
        saved |= write_files(node / "run/next", {f"{'ab'[rank]}.pt": torch_bytes(seed=rank)})
    os.kill(nodes[1].pid, signal.SIGSTOP)
    try:
        (nodes[0] / "run/next").rename(nodes[0] / "run/step-1")
        restart(nodes[0])
        fails(os.listdir, nodes[0] / "run/step-1")
        assert "rank 1 (node1) at 127.0.0.1:" in trouble(nodes[0])
        assert nodes[0].row("run/step-1")["tier"] == "local"
    finally:
        os.kill(nodes[1].pid, signal.SIGCONT)
    await_contact(nodes)
    assert read_files(nodes[0] / "run/step-1") == saved
    settle(nodes)
    assert archive.files("run/step-1") == saved


def test_writes_go_on_while_rank_0_is_frozen(new_job, archive):
    nodes = new_job(2, peers=True)
    committed = save_dcp(nodes, 1)
    settle(nodes)
    parts = dcp_parts(2, 2)
    (nodes[0] / "run/step-2").mkdir()
    os.kill(nodes[0].pid, signal.SIGSTOP)
    try:
        (nodes[1] / "run/step-2").mkdir(exist_ok=True)
        for name, data in parts[1].items():
            (nodes[1] / "run/step-2/partial").write_bytes(data)
            (nodes[1] / "run/step-2/partial").rename(nodes[1] / "run/step-2" / name)
        assert "cannot reach rank 0 (node0) at 127.0.0.1:" in trouble(nodes[1])
        fails(os.listdir, nodes[1] / "run/step-2")
        assert read_files(nodes[1] / "run/step-1") == committed
    finally:
        os.kill(nodes[0].pid, signal.SIGCONT)
    await_contact(nodes)
    write_files(nodes[0] / "run/step-2", parts[0])
    assert read_files(nodes[0] / "run/step-2") == union(parts)
    settle(nodes)
    assert archive.files("run/step-2") == union(parts)


@pytest.mark.root
def test_a_cut_network_gives_errors_and_never_a_partial_answer(hosts, network, archive):
    join(hosts, peers=True)
    first, cut, other = (node / "run" for node in hosts)
    (cut / "large").write_bytes(noise(MIB))
    (first / "step-1").mkdir()
    assert (cut / "step-1").is_dir()
    parts = dcp_parts(3, 1)
    network.cut(hosts[1])
    write_files(cut / "step-1", parts[1])
    # That close has returned, so from now on no node may deny that the file is there.
    fails(os.listdir, other / "step-1")
    fails(os.stat, first / "step-1/__1_0.distcp")
    fails(os.rmdir, first / "step-1")
    fails((other / "large").read_bytes)
    for rank in 2, 0:
        write_files(hosts[rank] / "run/step-1", parts[rank])

    assert all("rank 1 (node1) at 10.0.0.2:" in trouble(hosts[rank]) for rank in (0, 2))
    assert "no word from rank 1" in hosts[0].do("status").stdout
    findings = json.loads(hosts[2].do("doctor", "run", "--json", check=False).stdout)
    (failed,) = (finding for finding in findings if finding["result"] == "failed")
    assert "10.0.0.2:" in failed["detail"] and "--peer-address" in failed["remedy"]

    network.mend(hosts[1])
    await_contact(hosts)
    assert all(read_files(node / "run/step-1") == union(parts) for node in hosts)
    assert (other / "large").read_bytes() == noise(MIB)
    settle(hosts)
    assert archive.files("run/step-1") == union(parts)


@pytest.mark.root
def test_the_address_comes_from_nccls_interface(hosts):
    for node, pattern in zip(hosts, ["eth", "=eth0", "^lo,docker"], strict=True):
        node.env["NCCL_SOCKET_IFNAME"] = pattern
    joins = together(lambda rank: join_as(hosts[rank], rank, 3, "--peers"), range(3))
    assert [result.returncode for result in joins] == [0, 0, 0]
    assert [peers_of(n)["address"].split(":")[0] for n in hosts] == [n.peer_address for n in hosts]
    hosts[0].env["NCCL_SOCKET_IFNAME"] = "ib"
    assert "no interface of NCCL_SOCKET_IFNAME=ib" in join_as(hosts[0], 0, 3, "--peers").stderr


@pytest.mark.root
@pytest.mark.parametrize("hidden", [0, 1])
def test_join_names_an_address_that_cannot_be_reached(hosts, hidden):
    hosts[hidden].peer_address = "127.0.0.1"

    def attempt(rank):
        return join_as(hosts[rank], rank, 2, *peer_flags(hosts[rank], timeout=8))

    results = together(attempt, range(2))
    assert [result.returncode for result in results] == [1, 1]
    assert f"cannot reach rank {hidden} (node{hidden}) at 127.0.0.1:" in results[1].stderr
    assert all("--peer-address" in result.stderr for result in results)
    eventually(lambda: listing(hosts[1] / "run") == set(), "the run is usable again")


def test_a_lost_node_takes_its_save_with_it_and_a_new_join_restores_listings(new_job, archive):
    nodes = new_job(2, peers=True)
    saved = save_dcp(nodes, 1)
    settle(nodes)
    parts = dcp_parts(2, 2)
    write_files(nodes[1] / "run/step-2", parts[1])
    nodes[1].lose()
    write_files(nodes[0] / "run/step-2", parts[0])
    throughout(lambda: nodes[0].row("run/step-2").get("tier") != "both", LONG_SETTLE)
    eventually(lambda: trouble(nodes[0]), "its lease runs out")
    fails(os.listdir, nodes[0] / "run")
    assert read_files(nodes[0] / "run/step-1") == saved

    assert join(nodes[:1]) == "step-1"
    assert listing(nodes[0] / "run") == {"step-1"}


def test_a_node_whose_log_is_gone_drops_out_and_says_so(new_job):
    nodes = new_job(2, peers=True)
    nodes[1].kill()
    (log,) = nodes[1].cache.glob("peers-*")
    log.write_bytes(b"")
    nodes[1].remount()
    assert "join again" in trouble(nodes[1])
    eventually(lambda: "rank 1" in trouble(nodes[0]), "rank 0 misses it")
    assert join(nodes, "again", peers=True) is None
    await_contact(nodes)
