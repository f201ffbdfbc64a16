"""On a failing or full disk, export and finish say so and leave nothing half-written."""

import errno
import itertools
import os
import shutil
import subprocess
from contextlib import closing, contextmanager

import pytest

from harness.checkpoints import read_files, write_files
from harness.crashes import LoopDisk
from harness.node import ckptfs
from harness.scenes import listing, tool
from harness.system import BUILD_DIR, MIB
from harness.tensors import assert_exported, random_array, torch_save

# Large enough to be copied by the kernel, and small enough to be written.
WEIGHTS = {"large.weight": random_array(40000), "small.weight": random_array(3)}
CHECKPOINT = {"model.pt": torch_save({"model": WEIGHTS}), "head/weights.npy": b"head"}
WRITES = ["mkdirat", "fallocate64", "pwrite64", "copy_file_range", "close", "renameat"]
SYNCS = ["sync_file_range", "fsync"]
HUGE = {"w.weight": random_array(3 * MIB)}


def failing(name, call, number):
    """The environment in which a command's Nth call of a function fails."""
    return os.environ | {
        "LD_PRELOAD": str(BUILD_DIR / "command_shim.so"),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "CKPTFS_FAIL_NAME": name,
        "CKPTFS_FAIL_CALL": str(call),
        "CKPTFS_FAIL_ERRNO": str(number),
    }


def each_failure(name, number, *arguments):
    """Fails the first call, then the second, and so on, until the command has no more."""
    for call in itertools.count(1):
        result = ckptfs(*arguments, check=False, env=failing(name, call, number))
        if "failed call" not in result.stderr:
            assert result.returncode == 0 and call > 1, (name, result.stderr)
            return
        assert result.returncode == 1 and os.strerror(number) in result.stderr, result.stderr
        yield


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
@pytest.mark.parametrize("flags", [[], ["--no-sync"]])
def test_any_failed_call_fails_an_export(scratch, number, flags):
    write_files(scratch / "in", CHECKPOINT)
    for name in WRITES if flags else WRITES + SYNCS:
        for _ in each_failure(name, number, "export", scratch / "in", scratch / "out", *flags):
            assert listing(scratch) == {"in"}, name
        assert_exported(scratch / "out", WEIGHTS)
        shutil.rmtree(scratch / "out")


def test_a_parent_whose_sync_failed_is_not_taken_for_durable(scratch):
    write_files(scratch / "in", CHECKPOINT)
    env = failing("fsync", 1, errno.EIO)
    result = ckptfs("export", scratch / "in", scratch / "new/out", check=False, env=env)
    assert result.returncode == 1 and listing(scratch) == {"in"}


@pytest.mark.plain
def test_any_failed_call_stops_a_finish_before_the_trash(node):
    node.mount(settle=0.02)
    for name in WRITES + SYNCS:
        run = node / name
        saved = write_files(run / "step_1", CHECKPOINT)
        for _ in each_failure(name, errno.ENOSPC, "finish", run):
            assert read_files(run / "step_1") == saved
            assert set(read_files(run / "weights")) <= {"finish.json"}, name
            shutil.rmtree(run / "weights", ignore_errors=True)
        assert listing(run) == {"weights"}
        assert_exported(run / "weights/final", WEIGHTS)


@contextmanager
def disk_that_can_fail(scratch):
    """An ext4 filesystem, and a switch that makes its device refuse blocks that are new to it.

    The image is sparse, and lies on a tmpfs that the switch fills.
    """
    (backing := scratch / "backing").mkdir()
    try:
        tool("mount", "-t", "tmpfs", "-o", "size=96M", "tmpfs", backing)
    except subprocess.CalledProcessError as error:
        pytest.skip(f"cannot mount a tmpfs: {error}")
    try:
        with closing(LoopDisk(backing, "64M", "-N", 512)) as disk:
            # Only free blocks are left as holes.
            tool("fallocate", "--length", "64M", disk.image)
            tool("fstrim", disk.path)

            def set_failing(on):
                if on:
                    tool("sync", "--file-system", disk.path)
                used = shutil.disk_usage(backing).used
                tool("mount", "-o", f"remount,size={used + MIB if on else 96 * MIB}", backing)

            yield disk.path, set_failing
    finally:
        tool("umount", "--lazy", backing)


@pytest.mark.root
def test_a_failed_write_back_fails_an_export(scratch):
    (scratch / "in").write_bytes(torch_save(HUGE))
    with disk_that_can_fail(scratch) as (disk, set_failing):
        set_failing(True)
        result = ckptfs("export", scratch / "in", disk / "out", check=False)
        assert result.returncode == 1 and "cannot write the output" in result.stderr
        assert listing(disk) == {"lost+found"}


@pytest.mark.root
@pytest.mark.plain
@pytest.mark.both_data_paths
def test_a_failed_write_back_under_a_mount_stops_a_finish(scratch, node):
    with disk_that_can_fail(scratch) as (disk, set_failing), closing(node):
        node.cache = disk / "cache"
        run = node.mount(settle=0.05) / "run"
        write_files(run, {"step_1.pt": torch_save(HUGE)})
        node.wait(archived=True)
        set_failing(True)
        result = node.do("finish", "run", check=False)
        assert result.returncode == 1 and "cannot write the output" in result.stderr
        assert set(read_files(run)) == {"step_1.pt"}

        set_failing(False)
        node.do("finish", "run")
        assert_exported(node.replace() / "run/weights/final", HUGE)


@pytest.mark.root
@pytest.mark.plain
@pytest.mark.both_data_paths
def test_a_full_disk_gives_no_space_and_leaves_nothing(scratch, node):
    with closing(LoopDisk(scratch, "28M", "-N", 512)) as disk, closing(node):
        node.cache = disk.path / "cache"
        run = node.mount(settle=0.05) / "run"
        write_files(run, {"step_1.pt": torch_save(HUGE)})
        node.wait(archived=True)
        for command in ["finish", run], ["export", run / "step_1.pt", disk.path / "out"]:
            result = node.run(*command, check=False)
            assert result.returncode == 1 and "no space" in result.stderr.lower(), result.stderr
        assert set(read_files(run)) == {"step_1.pt"}
        assert listing(disk.path) == {"lost+found", "cache"}
