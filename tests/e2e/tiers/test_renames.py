"""A rename is instant, and the archive follows it with no new upload."""

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, write_files
from harness.scenes import (
    LARGE,
    OVERHEAD,
    await_upload_start,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    seen_by_a_new_node,
)
from harness.system import MIB


def rename_without_transfer(node, source, target):
    before = node.transferred("uploaded") + node.transferred("downloaded")
    (node / source).rename(node / target)
    node.wait()
    assert node.transferred("uploaded") + node.transferred("downloaded") - before < 2 * OVERHEAD


@pytest.mark.both_archives
@pytest.mark.parametrize("tier", ["both", "archive"])
def test_renaming_a_checkpoint(mount, archive, tier):
    saved = save_steps(mount, [1, 2], 2 * MIB)
    if tier == "archive":
        mount.do("evict", "run")
    rename_without_transfer(mount, "run/checkpoint-1", "run/best")
    assert archive.names("run") == {"best", "checkpoint-2"}
    assert archive.files("run/best") == saved[1]
    assert read_files(mount / "run/best") == saved[1]
    assert listing(mount.replace() / "run") == {"best", "checkpoint-2"}
    assert read_files(mount / "run/best") == saved[1]


@pytest.mark.both_archives
@pytest.mark.parametrize("where", ["same node", "new node"])
def test_renaming_a_run(node, archive, where):
    save_steps(node.mount(keep=1), [1, 2], 2 * MIB)
    write_files(node / "run", {"logs/train.log": noise(MIB)})
    node.wait()
    files = archive.files("run")
    if where == "new node":
        node.replace()
    rename_without_transfer(node, "run", "renamed")
    assert archive.keys("run") == []
    assert archive.files("renamed") == files
    assert read_files(node / "renamed") == files
    assert listing(node.replace().path) == {"renamed"}
    assert read_files(node / "renamed") == files
    assert node.latest("renamed") == node / "renamed/checkpoint-2"


def test_a_renamed_run_keeps_its_count(node, archive):
    save_steps(node.mount(mirror_every=3), [1, 2])
    (node / "run").rename(node / "away")
    node.wait()
    (node / "away").rename(node / "run")
    save_steps(node, [3])
    assert archive.names("run") == checkpoints(3)


def test_a_stub_reads_right_while_the_archive_follows_its_rename(mount):
    saved = save_steps(mount, [1], LARGE)
    mount.do("evict", "run")
    with open(mount / "run/checkpoint-1/model.safetensors", "rb") as opened_before:
        (mount / "run").rename(mount / "renamed")
        path = mount / "renamed/checkpoint-1/optimizer.pt"
        assert path.read_bytes() == saved[1]["optimizer.pt"]
        mount.wait()
        assert opened_before.read() == saved[1]["model.safetensors"]


def test_a_rename_survives_a_crash(mount, new_node):
    saved = save_steps(mount, [1])
    mount.do("evict", "run")
    (mount / "run").rename(mount / "renamed")
    mount.kill()
    mount.remount().wait()
    assert read_files(mount / "renamed/checkpoint-1") == saved[1]
    assert seen_by_a_new_node(new_node, "") == {"renamed"}


def test_renaming_during_an_upload(node, archive):
    files = save_sealed(node.mount(max_bandwidth="4M"), 1, LARGE)
    await_upload_start(node, "run/checkpoint-1")
    (node / "run").rename(node / "renamed")
    node.wait()
    assert archive.keys("run") == []
    assert archive.files("renamed/checkpoint-1") == files


@pytest.mark.both_archives
def test_rotating_names_by_renaming_one_over_another(mount, archive):
    older, newer = torch_bytes(MIB, 1), torch_bytes(MIB, 2)
    write_files(mount / "run", {"previous.pt": older, "current.pt": newer})
    mount.wait()
    mount.do("evict", "run")
    (mount / "run/current.pt").rename(mount / "run/previous.pt")
    newest = write_files(mount / "run", {"current.pt": torch_bytes(MIB, 3)})
    mount.wait()
    expected = newest | {"previous.pt": newer}
    assert archive.files("run") == expected
    assert read_files(mount / "run") == expected


def test_moving_an_archived_file_out_of_its_checkpoint(mount):
    weights = save_steps(mount, [1, 2])[1]["model.safetensors"]
    mount.do("evict", "run")
    (mount / "run/checkpoint-1/model.safetensors").rename(mount / "kept.safetensors")
    mount.do("rm", "run/checkpoint-1")
    mount.wait()
    assert (mount / "kept.safetensors").read_bytes() == weights
    assert (mount.replace() / "kept.safetensors").read_bytes() == weights
