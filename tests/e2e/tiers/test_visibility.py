"""How the tiers show in ordinary tools, `ckptfs ls` and `ckptfs status`."""

import os
import tarfile
import time

import pytest

from harness.checkpoints import read_files, total_size, trainer_files, write_files
from harness.scenes import (
    LARGE,
    OVERHEAD,
    TRICKLE,
    await_upload_start,
    du,
    listing,
    save_sealed,
    save_steps,
    tool,
)
from harness.system import KIB, MIB, eventually

TIER = "user.ckptfs.tier"


@pytest.fixture
def saved(node):
    """Step 2 is in the archive alone, 4 in both tiers, and 5 is local."""
    return save_steps(node.mount(keep=2, mirror_every=2), range(1, 6), 2 * MIB)


@pytest.mark.both_data_paths
def test_du_shows_local_bytes_and_apparent_size_logical_bytes(node, saved):
    size = total_size(saved[2])
    assert du(node / "run/checkpoint-2") < OVERHEAD
    assert size <= du(node / "run/checkpoint-4") < size + OVERHEAD
    assert size <= du(node / "run/checkpoint-2", "--apparent-size") < size + OVERHEAD


def test_ls_shows_a_stub_with_one_block_and_its_true_size(node, saved):
    stub = node / "run/checkpoint-2/model.safetensors"
    fields = tool("ls", "-ls", "--block-size=1", stub).split()
    assert 0 < int(fields[0]) <= 4 * KIB
    assert int(fields[5]) == len(saved[2]["model.safetensors"])


@pytest.mark.both_data_paths
def test_tools_that_skip_holes_copy_a_stub_whole(node, saved, scratch):
    weights = saved[2]["model.safetensors"]
    with open(node / "run/checkpoint-2/model.safetensors", "rb") as stub:
        assert os.lseek(stub.fileno(), 0, os.SEEK_HOLE) == len(weights)

    tool("tar", "--sparse", "-cf", scratch / "copy.tar", "-C", node / "run", "checkpoint-2")
    with tarfile.open(scratch / "copy.tar") as copy:
        assert copy.extractfile("checkpoint-2/model.safetensors").read() == weights

    node.do("evict", "run/checkpoint-4")
    tool("cp", "-a", "--sparse=always", node / "run/checkpoint-4", scratch / "copy")
    assert read_files(scratch / "copy") == saved[4]
    assert os.listxattr(scratch / "copy/model.safetensors") == []


def test_the_tier_attribute_answers_but_is_not_listed(node, saved):
    for step, tier in {2: "archive", 4: "both", 5: "local"}.items():
        checkpoint = node / f"run/checkpoint-{step}"
        assert listing(checkpoint) == saved[step].keys()
        for path in (checkpoint, checkpoint / "model.safetensors"):
            assert tool("getfattr", "--absolute-names", "--only-values", "-n", TIER, path) == tier
            assert os.listxattr(path) == []
    assert listing(node.path) == {"run"}


def test_small_files_stay_local_on_eviction(node, saved):
    before = node.transferred("downloaded")
    for name, data in saved[2].items():
        if len(data) < 64 * KIB:
            node.archive.delete(f"run/checkpoint-2/{name}")
            assert (node / "run/checkpoint-2" / name).read_bytes() == data
    assert node.transferred("downloaded") == before


def test_eviction_changes_no_mode_size_or_time(mount):
    def attributes():
        paths = [mount / "run", *sorted((mount / "run").rglob("*"))]
        return [(p, (s := p.stat()).st_mode, s.st_size, s.st_mtime_ns) for p in paths]

    save_steps(mount, [1])
    before = attributes()
    mount.do("evict", "run")
    assert attributes() == before
    mount.remount()
    assert attributes() == before


def test_ls_describes_each_checkpoint(node, saved):
    rows = node.ls("run")
    assert [row["path"] for row in rows] == [f"run/checkpoint-{step}" for step in (2, 4, 5)]
    for row in rows:
        assert row["state"] == "sealed"
        assert row["bytes"] == total_size(saved[row["step"]])
        assert row["files"] == len(saved[row["step"]])
        assert 0 <= time.time() - row["saved_at"] < 120
        assert row["why"] and row["next"]
    assert len({row["next"] for row in rows}) == 3
    assert rows[1]["why"] == "an Nth"
    assert "drop" in rows[2]["next"]
    node.do("pin", "run/checkpoint-5")
    assert "pinned" in node.row("run/checkpoint-5")["why"]


def test_ls_names_the_file_that_a_save_is_waiting_for(mount):
    files = trainer_files(1)
    marker = files.pop("trainer_state.json")
    write_files(mount / "run/checkpoint-1", files)
    eventually(lambda: "trainer_state.json" in mount.row("run/checkpoint-1").get("why", ""))
    assert mount.row("run/checkpoint-1")["state"] != "sealed"
    (mount / "run/checkpoint-1/trainer_state.json").write_bytes(marker)
    mount.await_state("run/checkpoint-1")


def test_status_counts_the_tiers_and_the_work_at_risk(node, saved):
    status = node.status()
    tiers = {"local": 1, "both": 1, "archive": 1, "cold": 0, "writing": 0, "torn": 0}
    size = total_size(saved[5])
    assert status["checkpoints"] == tiers
    assert status["backlog"] == {"items": 0, "bytes": 0, "uploading": None}
    assert (status["at_risk"]["checkpoints"], status["at_risk"]["bytes"]) == (1, size)
    assert 2 * size <= status["transfer"]["uploaded_bytes"] < 2 * size + OVERHEAD
    assert 2 * size <= status["space"]["used_bytes"] < 3 * size
    assert (status["conflicts"], status["last_error"]) == ([], None)


def test_status_shows_the_backlog(node):
    node.mount(max_bandwidth=TRICKLE)
    save_sealed(node, 1, LARGE)
    await_upload_start(node, "run/checkpoint-1")
    save_sealed(node, 2, LARGE)
    # The run's directory is in it too, for a moment after each save.
    eventually(lambda: node.status()["backlog"]["items"] == 2, "only the saves are left")
    assert node.status()["backlog"]["bytes"] > 1.5 * LARGE
    node.kill()
