"""rm, rotation, the trash and undelete."""

import shutil

import pytest

from harness.checkpoints import read_files
from harness.scenes import (
    LARGE,
    TRICKLE,
    await_upload_start,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    seen_by_a_new_node,
)
from harness.system import MIB, eventually, throughout


@pytest.mark.both_archives
def test_rm_moves_the_archived_copy_to_the_trash(mount, archive, new_node):
    saved = save_steps(mount, [1], MIB) | save_steps(mount, [2])
    shutil.rmtree(mount / "run/checkpoint-1")
    assert listing(mount / "run") == checkpoints(2)
    mount.wait("run")
    assert seen_by_a_new_node(new_node) == checkpoints(2)
    eventually(lambda: archive.names("run") == checkpoints(2), "its own paths are free")
    (trashed,) = archive.keys_of_size(len(saved[1]["model.safetensors"]))
    assert trashed.startswith(".ckptfs/")


@pytest.mark.both_archives
@pytest.mark.parametrize("where", ["same node", "new node"])
def test_undelete_brings_back_every_byte(mount, archive, new_node, where):
    saved = save_steps(mount, [1, 2])
    shutil.rmtree(mount / "run/checkpoint-1")
    mount.wait("run")
    if where == "new node":
        mount.replace()
    mount.do("undelete", "run/checkpoint-1")
    assert read_files(mount / "run/checkpoint-1") == saved[1]
    assert mount.latest("run") == mount / "run/checkpoint-2"
    mount.wait("run")
    assert archive.files("run/checkpoint-1") == saved[1]
    assert seen_by_a_new_node(new_node) == checkpoints(1, 2)


def test_removing_an_archived_checkpoint_downloads_no_weights(mount, new_node):
    save_steps(mount, [1, 2], LARGE)
    shutil.rmtree(mount.replace() / "run/checkpoint-1")
    mount.wait("run")
    assert mount.transferred("downloaded") < MIB
    assert seen_by_a_new_node(new_node) == checkpoints(2)


def test_a_removal_survives_a_crash(mount, new_node):
    save_steps(mount, [1, 2])
    shutil.rmtree(mount / "run/checkpoint-1")
    mount.kill()
    mount.remount().wait("run")
    assert listing(mount / "run") == checkpoints(2)
    assert seen_by_a_new_node(new_node) == checkpoints(2)


@pytest.mark.both_archives
def test_the_trash_expires(node, archive):
    node.mount(trash="2s")
    saved = save_steps(node, [1], MIB) | save_steps(node, [2])
    shutil.rmtree(node / "run/checkpoint-1")
    node.wait("run")
    size = len(saved[1]["model.safetensors"])
    eventually(lambda: not archive.keys_of_size(size), "the trash is emptied")
    result = node.do("undelete", "run/checkpoint-1", check=False)
    assert result.returncode == 1
    assert "checkpoint-1" in result.stderr
    assert archive.files("run/checkpoint-2") == saved[2]


def test_undelete_never_replaces_a_newer_save(mount):
    save_steps(mount, [1, 2])
    shutil.rmtree(mount / "run/checkpoint-1")
    mount.wait("run")
    again = save_steps(mount, [1], MIB)
    assert mount.do("undelete", "run/checkpoint-1", check=False).returncode == 1
    assert read_files(mount / "run/checkpoint-1") == again[1]


@pytest.mark.both_archives
def test_the_newest_committed_stays_visible_until_a_newer_one_commits(node, new_node):
    saved = save_steps(node.mount(trash=0), [1])
    node.remount(max_bandwidth=TRICKLE)
    save_sealed(node, 2, LARGE)
    shutil.rmtree(node / "run/checkpoint-1")
    assert listing(node / "run") == checkpoints(2)
    throughout(lambda: seen_by_a_new_node(new_node) == checkpoints(1), 1)
    assert read_files(new_node().mount(read_only=True) / "run/checkpoint-1") == saved[1]

    node.kill()
    node.remount(max_bandwidth=None).wait("run")
    assert listing(node / "run") == checkpoints(2)
    assert seen_by_a_new_node(new_node) == checkpoints(2)


def test_a_due_upload_finishes_after_rm(node, new_node):
    files = save_sealed(node.mount(max_bandwidth="4M"), 1, LARGE)
    await_upload_start(node, "run/checkpoint-1")
    shutil.rmtree(node / "run/checkpoint-1")
    node.wait("run")
    assert listing(node / "run") == set()
    assert read_files(new_node().mount() / "run/checkpoint-1") == files


def test_rotation_faster_than_the_archive_never_empties_it(node, new_node):
    save_steps(node.mount(max_bandwidth="4M"), [1])
    for step in range(2, 7):
        files = save_sealed(node, step, 3 * MIB)
        shutil.rmtree(node / f"run/checkpoint-{step - 1}")
        assert seen_by_a_new_node(new_node)
    node.wait("run")
    assert seen_by_a_new_node(new_node) == checkpoints(6)
    assert node.archive.files("run/checkpoint-6") == files


@pytest.mark.both_archives
def test_ckptfs_rm_trashes_even_the_newest(mount, new_node):
    saved = save_steps(mount, [1])
    mount.do("rm", "run/checkpoint-1")
    assert listing(mount / "run") == set()
    assert seen_by_a_new_node(new_node) == set()
    mount.do("undelete", "run/checkpoint-1")
    assert read_files(mount / "run/checkpoint-1") == saved[1]


def test_ckptfs_rm_finds_a_newest_that_rm_has_hidden(mount, new_node):
    save_steps(mount, [1])
    shutil.rmtree(mount / "run/checkpoint-1")
    mount.wait("run")
    assert seen_by_a_new_node(new_node) == checkpoints(1)
    mount.do("rm", "run/checkpoint-1")
    assert seen_by_a_new_node(new_node) == set()


@pytest.mark.both_archives
def test_removing_the_run_trashes_all_of_it(mount, new_node):
    saved = save_steps(mount, [1, 2])
    shutil.rmtree(mount / "run")
    mount.wait()
    assert seen_by_a_new_node(new_node, "") == set()
    mount.do("undelete", "run")
    for step, files in saved.items():
        assert read_files(mount / f"run/checkpoint-{step}") == files


def test_a_half_removed_checkpoint_is_not_archived_as_a_new_generation(mount, new_node):
    saved = save_steps(mount, [1])
    (mount / "run/checkpoint-1/model.safetensors").unlink()
    mount.wait("run")
    assert read_files(new_node().mount() / "run/checkpoint-1") == saved[1]


def test_a_pinned_checkpoint_that_rotation_removes_reaches_the_trash(node):
    saved = save_steps(node.mount(mirror_every=2), [1, 2])
    node.do("pin", "run/checkpoint-1")
    shutil.rmtree(node / "run/checkpoint-1")
    node.wait("run")
    node.replace().do("undelete", "run/checkpoint-1")
    assert read_files(node / "run/checkpoint-1") == saved[1]


@pytest.mark.parametrize("successor", [None, "file"])
def test_a_tree_removed_while_it_is_being_surveyed_leaves_nothing_to_wait_for(mount, successor):
    """The daemon finds new files in the background, and so can claim one that has just gone."""
    directories = [mount / f"run/scratch{number}" for number in range(100)]
    for directory in directories:
        directory.mkdir(parents=True)
        for name in range(40):
            (directory / f"{name}.txt").touch()
        shutil.rmtree(directory)
        if successor:
            directory.touch()
    mount.wait("run")
    assert mount.archive.names("run") == {path.name for path in directories if successor}
