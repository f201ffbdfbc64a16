"""Starting and stopping the daemon."""

import json
import os
import signal
import subprocess

import pytest

from harness.checkpoints import read_files, save_trainer
from harness.namespaces import in_mount_namespace
from harness.system import BINARY, MIB, eventually


def start_slow_upload(node, **options):
    node.mount(max_bandwidth="16K", **options)
    files = save_trainer(node / "run", 1, size=4 * MIB)
    node.await_state("run/checkpoint-1")
    return files


def test_a_background_mount_is_usable_at_once_and_again_after_unmount(node):
    for step in (1, 2):
        node.mount(foreground=False, mirror_every=10)
        files = save_trainer(node / "run", step)
        result = node.run("unmount", node.path)
        node.pid = None
        assert (result.stdout, result.stderr) == ("", "")
        assert node.archive.files(f"run/checkpoint-{step}") == files
    assert (node.cache / "ckptfs.log").read_text().count("data path: ") == 2
    assert not node.is_mounted() and not (node.cache / "control.sock").exists()


@pytest.mark.parametrize("how", ["fusermount3", "SIGTERM", "SIGINT"])
def test_other_ways_of_stopping_drain_too(node, how):
    node.mount(mirror_every=10)
    files = save_trainer(node / "run", 1)
    if how == "fusermount3":
        subprocess.run(["fusermount3", "-u", node.path], check=True)
    else:
        os.kill(node.pid, getattr(signal, how))
    node.await_exit()
    assert node.archive.files("run/checkpoint-1") == files


def test_a_reader_does_not_keep_a_signalled_daemon_alive(mount):
    (mount / "notes").write_text("text")
    reader = os.open(mount / "notes", os.O_RDONLY)
    os.kill(mount.pid, signal.SIGTERM)
    mount.await_exit()
    with pytest.raises(OSError, match="not connected"):
        os.close(reader)


def test_a_second_signal_gives_up_and_the_next_mount_resumes(node):
    files = start_slow_upload(node)
    os.kill(node.pid, signal.SIGTERM)
    eventually(lambda: "a second signal" in node.log(), "the drain starts")
    assert read_files(node / "run/checkpoint-1") == files
    os.kill(node.pid, signal.SIGTERM)
    with pytest.raises(AssertionError, match="exited with 1"):
        node.await_exit()
    assert "not archived: run/checkpoint-1" in node.log() and not node.is_mounted()
    node.mount().wait()
    assert node.archive.files("run/checkpoint-1") == files


@pytest.mark.s3
def test_a_drain_gives_up_on_a_dead_archive(node):
    node.mount(archive_timeout=1)
    (node / "run").mkdir()
    node.remount(endpoint="http://127.0.0.1:1")
    save_trainer(node / "run", 1)
    os.kill(node.pid, signal.SIGTERM)
    with pytest.raises(AssertionError, match="exited with 1"):
        node.await_exit()
    assert "not archived: run/checkpoint-1" in node.log()


def test_a_failed_unmount_lists_what_is_left_and_stays_mounted(node):
    files = start_slow_upload(node)
    result = node.unmount("--timeout", "0.3", check=False)
    assert result.returncode == 1
    assert "not archived: run/checkpoint-1: " in result.stderr and "stays mounted" in result.stderr
    assert read_files(node / "run/checkpoint-1") == files
    node.kill()


def test_unmount_names_a_busy_mount_and_a_wrong_path(mount):
    (mount / "run").mkdir()
    assert "is not a mountpoint" in mount.do("unmount", "run", check=False).stderr
    directory = os.open(mount / "run", os.O_DIRECTORY)
    result = mount.unmount(check=False)
    os.close(directory)
    assert result.returncode == 1 and "is busy" in result.stderr and mount.is_mounted()
    mount.run("unmount", ".", cwd=mount.path)
    mount.await_exit()


def test_a_dead_mount_is_explained_and_cleared(node):
    def crash():
        node.abort()
        eventually(lambda: "has died" in node.do("ls", "run", check=False).stderr, "it is dead")
        node.pid = None

    node.mount(foreground=False)
    files = save_trainer(node / "run", 1)
    crash()
    node.mount(foreground=False)
    assert read_files(node / "run/checkpoint-1") == files
    crash()
    result = node.unmount(check=False)
    assert result.returncode == 1 and "nothing was drained" in result.stderr
    assert not node.is_mounted()


def test_the_reason_for_the_ordinary_path_is_given(node):
    status = node.mount(no_passthrough=True).status()
    assert status["data_path"] == "ordinary" and "--no-passthrough" in status["data_path_reason"]


def run_in_namespace(node, setup, *unshare):
    """Mounts, copies a file in and out, and unmounts, all in a private mount namespace."""
    script = f"""
        set -e; {setup}
        "$@"; trap '"$1" unmount "$0"' EXIT
        cp "$1" "$0/copy"; cmp "$1" "$0/copy"; "$1" status "$0" --json
    """
    arguments = node.mount_arguments(no_passthrough=None, cache=None if setup else node.cache)
    command = [*in_mount_namespace(*unshare), "sh", "-c", script, node.path, BINARY, *arguments]
    return json.loads(subprocess.check_output(command, cwd=node.directory, timeout=60))


def test_without_cap_sys_admin_the_ordinary_path_takes_over(node, why_no_passthrough):
    if why_no_passthrough:
        pytest.skip(f"no passthrough to fall back from: {why_no_passthrough}")
    status = run_in_namespace(node, "", "--map-root-user")
    assert status["data_path"] == "ordinary" and "CAP_SYS_ADMIN" in status["data_path_reason"]


@pytest.mark.root
def test_a_default_cache_on_overlayfs_gets_the_ordinary_path(node, why_no_passthrough):
    if why_no_passthrough:
        pytest.skip(f"no passthrough to fall back from: {why_no_passthrough}")
    overlay = "mkdir l u w; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none /var/cache"
    status = run_in_namespace(node, overlay)
    assert status["cache"].startswith("/var/cache/ckptfs/mnt-")
    assert status["data_path"] == "ordinary" and "overlayfs" in status["data_path_reason"]
