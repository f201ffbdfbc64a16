"""A local disk with no block or no inode left."""

import errno
import os
from contextlib import closing, suppress

import pytest

from harness.checkpoints import noise, read_files, save_trainer, trainer_files, write_files
from harness.crashes import LoopDisk
from harness.faults import fill, use_up_inodes
from harness.scenes import LARGE, checkpoints, listing, save_steps, save_torn
from harness.system import KIB, MIB, eventually

pytestmark = pytest.mark.root


@pytest.fixture
def disk(scratch):
    with closing(LoopDisk(scratch, "52M", "-N", 512)) as disk:
        yield disk.path


@pytest.fixture
def node(disk, new_node):
    node = new_node()
    node.cache = disk / "cache"
    return node


def fill_with_the_ballast_gone(node):
    with suppress(FileNotFoundError):
        fill(node.cache.parent)
        (node.cache / "ballast").unlink()
    fill(node.cache.parent)


def test_a_rename_on_a_full_disk_deletes_no_object_that_a_restart_needs(node, disk):
    shards = {f"shard-{i}.bin": noise(80 * KIB, i) for i in range(40)}
    files = write_files(
        node.mount(archive_timeout=1) / "run/checkpoint-1", shards | trainer_files(1)
    )
    node.do("evict", "run/checkpoint-1")
    fill_with_the_ballast_gone(node)
    os.rename(node / "run/checkpoint-1", node / "run/checkpoint-2")
    result = node.unmount(check=False)
    assert result.returncode == 1 and "No space left" in result.stderr
    # Now and then the index fits in its own free pages, and the daemon gets as far as exiting.
    node.kill(expect_running=False)
    (disk / "filler").unlink()
    assert read_files(node.remount() / "run/checkpoint-2") == files
    node.wait()
    assert node.archive.names("run") == checkpoints(2)


@pytest.mark.both_data_paths
def test_a_node_that_never_saves_releases_what_it_read_before(node, new_node):
    saved = save_steps(new_node().mount(), range(1, 5), 16 * MIB)
    node.mount(settle=30)
    for step, files in [*saved.items(), *saved.items()]:
        assert read_files(node / f"run/checkpoint-{step}") == files
    assert len(node.ls("run")) == 4
    node.do("evict", "run")
    assert node.status()["space"]["used_bytes"] < MIB


@pytest.mark.both_data_paths
@pytest.mark.parametrize("step", [2, 1], ids=["the next save", "an overwrite"])
def test_a_torn_save_gives_way_to_a_resume(node, step):
    files = save_steps(node.mount(), [1], 20 * MIB)[1]
    node.do("evict", "run")
    with pytest.raises(OSError, match="No space"):
        save_trainer(node / "run", step, 60 * MIB, seed=1)
    assert read_files(node.latest("run")) == files
    assert [row["state"] for row in node.ls("run")] == ["sealed"]


def test_a_torn_save_gives_way_to_a_reader_that_does_not_ask_for_the_latest(node):
    files = save_steps(node.mount(), [1], 20 * MIB)[1]
    node.do("evict", "run")
    with pytest.raises(OSError, match="No space"):
        save_trainer(node / "run", 2, 60 * MIB)
    assert read_files(node / "run/checkpoint-1") == files


def test_latest_answers_with_no_inode_left(node, disk):
    files = save_steps(node.mount(), [1])[1]
    for step in (2, 3):
        save_torn(node, step)
    use_up_inodes(disk)
    assert node.status()["space"]["free_inodes"] == 0
    assert read_files(node.latest("run")) == files
    assert listing(node / "run") == checkpoints(1)


@pytest.mark.parametrize("exhaust", [fill, use_up_inodes])
def test_the_commands_work_on_a_wholly_full_disk(node, new_node, disk, exhaust):
    node.mount(keep=10)
    save_steps(node, [1], LARGE)
    save_torn(node, 2)
    other = new_node().mount()
    save_trainer(other / "elsewhere", 7)
    other.wait()
    exhaust(disk)
    assert node.status()["checkpoints"]["torn"] == 1
    assert node.latest("run").name == "checkpoint-1"
    assert node.latest("elsewhere").name == "checkpoint-7"
    assert len(node.ls()) >= 2
    node.do("evict", "run")
    assert node.row("run/checkpoint-1")["tier"] == "archive"


def test_where_nothing_can_be_freed_the_error_is_no_space(node, new_node):
    save_steps(new_node().mount(), [1], 60 * MIB)
    node.mount()
    with pytest.raises(OSError) as failure:
        read_files(node / "run/checkpoint-1")
    assert failure.value.errno == errno.ENOSPC
    assert "no space left in the cache" in node.do("fetch", "run", check=False).stderr
    node.do("evict", "run")
    eventually(lambda: node.status()["space"]["used_bytes"] < MIB)


def test_latest_fails_sooner_than_give_an_older_checkpoint_for_lack_of_room(node, new_node, disk):
    writer = new_node().mount()
    save_steps(writer, [1])
    assert node.mount().latest("run").name == "checkpoint-1"
    shards = {f"shard-{i}.bin": b"x" for i in range(100)}
    write_files(writer / "run/checkpoint-2", shards | trainer_files(2))
    writer.wait()
    use_up_inodes(disk)
    result = node.do("latest", "run", check=False)
    assert result.returncode == 1 and "No space left" in result.stderr


@pytest.mark.both_data_paths
def test_a_read_that_can_never_fit_does_not_fail_the_next(node, new_node):
    saved = save_steps(new_node().mount(), [1], 60 * MIB)
    saved |= save_steps(new_node().mount(), [2], 12 * MIB)
    node.mount()
    for _ in range(3):
        with pytest.raises(OSError, match="No space"):
            (node / "run/checkpoint-1/model.safetensors").read_bytes()
        eventually(lambda: node.row("run/checkpoint-1")["local_bytes"] > 30 * MIB)
        assert read_files(node / "run/checkpoint-2") == saved[2]
