"""A local disk that fails to store what it is given."""

import errno
import os
import subprocess
from contextlib import closing, suppress

import pytest

from harness.checkpoints import noise, read_files, save_trainer
from harness.faults import META_PAGE, SYNCS, Faults, ThinDisk
from harness.scenes import LARGE, assert_eio, checkpoints, listing, save_steps
from harness.system import KIB, MIB, eventually

WEIGHTS = "run/checkpoint-2/model.safetensors"


@pytest.fixture
def thin_disk(scratch):
    with closing(ThinDisk(scratch, "256M")) as disk:
        yield disk


@pytest.fixture
def thin_node(thin_disk, new_node):
    node = new_node()
    node.cache = thin_disk.path / "cache"
    return node


def write_back(disk):
    """Another process syncs first, and so is the first to hear of the failure."""
    for path in (disk.path / "cache/tree").rglob("*.safetensors"):
        subprocess.run(["sync", path], check=False, capture_output=True)


def metrics(node):
    lines = node.do("status", "", "--prometheus").stdout.splitlines()
    return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))


@pytest.mark.root
@pytest.mark.both_data_paths
@pytest.mark.parametrize("noticed_by", ["the sealer", "another process"])
def test_a_save_that_the_device_refused_is_torn_for_good(thin_disk, thin_node, noticed_by):
    node = thin_node.mount(mirror_every=100, settle=1)
    good = save_steps(node, [1])[1]
    with thin_disk.refusing_writes():
        save_trainer(node / "run", 2, 100 * MIB)
        if noticed_by == "another process":
            write_back(thin_disk)
        else:
            node.await_state("run/checkpoint-2", "torn")
    node.await_state("run/checkpoint-2", "torn")

    assert "the disk failed to store" in node.row("run/checkpoint-2")["why"]
    assert "run/checkpoint-2: the disk failed to store" in node.do("status").stdout
    assert metrics(node)["ckptfs_disk_lost_saves"] == "1"
    assert int(metrics(node)["ckptfs_disk_errors_total"]) > 0
    assert "the disk failed to store" in node.do("wait", "run", "--archived", check=False).stderr
    assert_eio((node / WEIGHTS).read_bytes)

    node.unmount()
    thin_disk.remount()
    node.remount().do("mirror", "run")
    assert node.archive.names("run") == checkpoints(1)
    assert read_files(node.latest("run")) == good
    assert "the disk failed to store" in node.row("run/checkpoint-2")["why"]
    node.do("undelete", "run/checkpoint-2")
    node.await_state("run/checkpoint-2", "torn")
    assert_eio((node / WEIGHTS).read_bytes)

    again = save_trainer(node / "run", 2)
    node.wait("run", archived=True)
    assert node.archive.files("run/checkpoint-2") == again


@pytest.mark.root
def test_a_save_is_not_trusted_after_its_filesystem_was_mounted_anew(thin_disk, thin_node):
    node = thin_node.mount(settle=60)
    with thin_disk.refusing_writes():
        save_trainer(node / "run", 2, 50 * MIB)
        node.kill()
        write_back(thin_disk)
    thin_disk.remount()
    node.remount(settle=0.2).wait()
    assert node.row("run/checkpoint-2")["state"] == "torn"
    assert node.archive.names("run") == set()


@pytest.mark.root
@pytest.mark.both_data_paths
@pytest.mark.parametrize("share", [1, 0.3], ids=["all of it", "a part"])
def test_blocks_that_the_device_refused_are_fetched_again(thin_disk, thin_node, new_node, share):
    files = save_steps(new_node().mount(), [2], 100 * MIB)[2]
    node = thin_node.mount()
    node.ls("run")
    with thin_disk.refusing_writes():
        with open(node / WEIGHTS, "rb") as file, suppress(OSError):
            data = file.read(int(share * len(files["model.safetensors"])))
            assert files["model.safetensors"].startswith(data)
        eventually(lambda: "the disk failed to store what was fetched" in node.log())
    node.unmount()
    thin_disk.remount()
    assert read_files(node.remount() / "run/checkpoint-2") == files


def test_the_writers_own_fsync_fails_every_time(node):
    faults = Faults(node)
    node.mount(settle=1)
    with open(node / "weights.bin", "wb", buffering=0) as file:
        file.write(noise(MIB))
        faults.fail(SYNCS, lasting=True)
        assert_eio(lambda: os.fsync(file.fileno()))
        faults.heal()
        assert_eio(lambda: os.fsync(file.fileno()))
    node.wait()
    assert node.archive.keys() == []


def test_a_failure_is_counted_though_it_cannot_be_marked(node):
    faults = Faults(node)
    node.mount()
    with open(node / "notes.txt", "wb", buffering=0) as file:
        file.write(b"lost")
        faults.fail(SYNCS, lasting=True)
        assert_eio(lambda: os.fsync(file.fileno()))
        assert "the disk failed to store a file" in node.log()
        assert int(metrics(node)["ckptfs_disk_errors_total"]) > 0
        faults.heal()


def test_a_lost_loose_file_gives_way_to_its_archived_version(node):
    faults = Faults(node)
    log = node.mount() / "train.log"
    log.write_bytes(first := noise(99 * KIB, 1))
    node.wait()
    faults.fail(SYNCS, lasting=True)
    log.write_bytes(noise(99 * KIB, 2))
    eventually(lambda: node.status()["disk"]["errors"] and faults.failures)
    node.await_state("train.log", "torn")
    faults.heal()
    assert_eio(log.read_bytes)
    node.wait()
    assert node.archive.read("train.log") == first
    assert (node.remount() / "train.log").read_bytes() == first


def test_a_sealed_file_is_not_written_in_place_until_its_mark_is_gone_for_good(node):
    faults = Faults(node)
    files = save_steps(node.mount(), [2])[2]
    faults.fail(SYNCS, lasting=True)
    assert_eio(lambda: open(node / WEIGHTS, "r+b"))  # noqa: SIM115
    faults.heal()
    node.wait()
    assert node.row("run/checkpoint-2")["tier"] == "both"
    assert read_files(node / "run/checkpoint-2") == files


def test_the_index_recovers_from_a_failed_write_of_its_meta_page(node):
    faults = Faults(node)
    node.mount(mirror_every=100)
    faults.fail(META_PAGE)
    save_steps(node, [1, 2])
    assert faults.failures == 1
    node.do("pin", "run/checkpoint-1")
    assert node.status()["disk"]["index_error"] is None
    node.kill()
    assert node.remount().row("run/checkpoint-1")["pinned"]


@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC])
def test_nothing_is_dropped_and_nothing_succeeds_over_a_failing_index(node, error):
    faults = Faults(node)
    node.mount(keep=1, mirror_every=100, archive_timeout=1)
    save_steps(node, [1], LARGE)
    faults.fail(META_PAGE, error=error, lasting=True)
    save_trainer(node / "run", 2)
    for command in ("wait", "unmount"):
        result = node.do(command, check=False)
        assert result.returncode == 1 and "cannot write the index" in result.stderr
    assert metrics(node)["ckptfs_index_failing"] == "1"
    assert listing(node / "run") == checkpoints(1, 2)
    faults.heal()
    node.wait()
    assert listing(node / "run") == checkpoints(2)


def test_a_directory_archive_that_failed_a_sync_is_not_believed_until_it_syncs(node):
    faults = Faults(node, node.archive.root)
    node.mount(keep=1, archive_timeout=1)
    faults.fail(SYNCS, lasting=True)
    files = save_trainer(node / "run", 1, 40 * MIB)
    assert node.do("wait", "run", check=False).returncode == 1
    assert node.row("run/checkpoint-1")["tier"] == "local"
    faults.heal()
    node.wait()
    assert node.archive.files("run/checkpoint-1") == files
