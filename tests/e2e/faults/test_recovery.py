"""A new node with an empty cache, and the same node after a crash."""

import errno
import json
import os
import shutil

import pytest

from harness.checkpoints import read_files, save_trainer, trainer_files, write_files
from harness.scenes import (
    LARGE,
    OVERHEAD,
    TRICKLE,
    assert_eio,
    await_upload_start,
    checkpoints,
    du,
    listing,
    save_sealed,
    save_steps,
    seen_by_a_new_node,
    tiers_by_step,
)
from harness.system import KIB, MIB, eventually


def attributes(top, *fields):
    paths = [top, *top.rglob("*")]
    return {path: [getattr(path.lstat(), f"st_{field}") for field in fields] for path in paths}


@pytest.mark.both_archives
def test_a_new_node_shows_every_commit_and_downloads_no_weights(node):
    saved = save_steps(node.mount(mirror_every=2), range(1, 6), 2 * MIB)
    node.replace()
    assert tiers_by_step(node) == {2: "archive", 4: "archive"}
    assert node.latest("run") == node / "run/checkpoint-4"
    assert du(node / "run") < 2 * OVERHEAD
    assert node.transferred("downloaded") < 2 * OVERHEAD
    assert read_files(node / "run/checkpoint-4") == saved[4]
    node.wait()
    assert node.transferred("uploaded") < KIB


@pytest.mark.both_archives
def test_modes_times_links_and_empty_directories_are_recovered(node):
    node.mount(settle=1)
    checkpoint = node / "run/checkpoint-1"
    write_files(checkpoint, {"sub/tool.sh": b"#!/bin/sh\n"} | trainer_files(1))
    (checkpoint / "empty").mkdir(0o710)
    (checkpoint / "link").symlink_to("model.safetensors")
    (node / "run/notes.txt").write_text("loose")
    (checkpoint / "sub/tool.sh").chmod(0o755)
    (checkpoint / "model.safetensors").chmod(0o400)
    (node / "run/notes.txt").chmod(0o640)
    checkpoint.chmod(0o750)
    for i, path in enumerate((node / "run").rglob("*")):
        os.utime(path, ns=(0, 1_600_000_000_123_456_789 + i), follow_symlinks=False)
    node.wait()

    def snapshot():
        return attributes(checkpoint, "mode", "mtime_ns") | attributes(
            node / "run/notes.txt", "mode", "mtime_ns"
        )

    before = snapshot()
    node.replace()
    assert snapshot() == before
    assert os.readlink(checkpoint / "link") == "model.safetensors"
    read_files(checkpoint)
    assert snapshot() == before


@pytest.mark.root
@pytest.mark.both_archives
def test_owners_are_recovered(node):
    save_trainer(node.mount(settle=1) / "run", 1)
    (node / "run/notes.txt").write_text("loose")
    for i, path in enumerate([node / "run", *(node / "run").rglob("*")]):
        os.chown(path, 1000 + i, 2000 + i)
    node.wait()
    before = attributes(node / "run", "uid", "gid")
    assert attributes(node.replace() / "run", "uid", "gid") == before


def test_a_change_of_mode_reaches_the_archive_with_no_new_upload(mount):
    save_steps(mount, [1], LARGE)
    before = mount.transferred("uploaded")
    (mount / "run/checkpoint-1/model.safetensors").chmod(0o444)
    mount.wait()
    assert mount.transferred("uploaded") - before < OVERHEAD
    assert (mount.replace() / "run/checkpoint-1/model.safetensors").stat().st_mode == 0o100444


def test_a_deep_path_opens_before_any_listing(mount):
    files = save_trainer(mount / "a/b/c", 1)
    mount.wait()
    path = mount.replace() / "a/b/c/checkpoint-1/optimizer.pt"
    assert path.read_bytes() == files["optimizer.pt"]


def test_small_files_are_fetched_ahead_after_recovery(mount):
    files = save_steps(mount, [1])[1]
    small = sum(len(data) for data in files.values() if len(data) < 64 * KIB)
    (mount.replace() / "run/checkpoint-1/config.json").read_bytes()
    eventually(lambda: mount.row("run/checkpoint-1")["local_bytes"] >= small)


def test_training_goes_on_after_recovery(node, archive):
    save_steps(node.mount(keep=1, mirror_every=2), [1, 2, 3])
    save_steps(node.replace(), [3, 4, 5])
    assert tiers_by_step(node) == {2: "archive", 4: "archive", 5: "local"}
    assert archive.names("run") == checkpoints(2, 4)


@pytest.mark.both_data_paths
def test_a_crash_keeps_every_tier(node):
    saved = save_steps(node.mount(keep=2, mirror_every=2), range(1, 6))
    node.kill()
    node.remount()
    assert tiers_by_step(node) == {2: "archive", 4: "both", 5: "local"}
    for step in (2, 4, 5):
        assert read_files(node / f"run/checkpoint-{step}") == saved[step]


def test_a_save_that_had_not_sealed_is_archived_after_a_crash(node, archive):
    files = save_trainer(node.mount(settle=60) / "run", 1)
    node.kill()
    node.remount(settle=0.2).wait("run")
    assert archive.files("run/checkpoint-1") == files


def test_a_lost_index_turns_no_stub_into_zeros(node):
    saved = save_steps(node.mount(keep=1), [1, 2])
    node.unmount()
    shutil.rmtree(node.cache / "index")
    node.remount()
    for step, files in saved.items():
        assert read_files(node / f"run/checkpoint-{step}") == files


@pytest.mark.both_archives
def test_an_unfinished_upload_is_hidden_and_then_resumed(node, new_node):
    files = save_sealed(node.mount(max_bandwidth=TRICKLE), 1, LARGE)
    await_upload_start(node, "run/checkpoint-1")
    eventually(lambda: node.transferred("uploaded") > 16 * KIB)
    node.kill()
    assert seen_by_a_new_node(new_node) == set()
    node.remount(max_bandwidth=None).wait("run")
    assert node.archive.files("run/checkpoint-1") == files
    assert seen_by_a_new_node(new_node) == checkpoints(1)


@pytest.mark.s3
def test_a_multipart_upload_resumes_without_resending_finished_parts(node, archive):
    # More parts than are sent at once, so that some finish well before the others.
    size = 400 * MIB

    def open_uploads():
        # MinIO also lists what other tests have left in other buckets.
        uploads = archive.client.list_multipart_uploads(Bucket=archive.bucket).get("Uploads", [])
        return [upload for upload in uploads if "/doctor/" not in upload["Key"]]

    def is_half_done():
        """The backlog shrinks by a part once that is in the journal."""
        return open_uploads() and node.status()["backlog"]["bytes"] <= size // 2

    files = save_trainer(node.mount(max_bandwidth="60M") / "run", 1, size)
    eventually(is_half_done, timeout=60)
    node.kill()
    node.remount(max_bandwidth=None).wait("run")
    assert 0 < node.transferred("uploaded") < size // 2 + MIB
    assert archive.files("run/checkpoint-1") == files
    assert open_uploads() == []


@pytest.mark.both_archives
def test_a_read_only_mount_never_changes_the_archive(mount, archive):
    saved = save_steps(mount, [1, 2])
    mount.lose()
    before = archive.sizes()
    mount.mount(read_only=True, keep=1, trash=0)
    assert read_files(mount / "run/checkpoint-1") == saved[1]
    with pytest.raises(OSError) as failure:
        (mount / "run/new.txt").write_text("no")
    assert failure.value.errno == errno.EROFS
    assert mount.do("rm", "run/checkpoint-1", check=False).returncode == 1
    mount.unmount()
    assert archive.sizes() == before


def raise_version(archive, key):
    archive.write(key, json.dumps(json.loads(archive.read(key)) | {"version": 999}).encode())


@pytest.mark.both_archives
def test_an_archive_of_a_newer_format_is_refused(mount, archive):
    save_steps(mount, [1])
    mount.lose()
    raise_version(archive, ".ckptfs/format.json")
    result = mount.run(*mount.mount_arguments(), check=False)
    assert result.returncode == 1
    assert "version 999" in result.stderr
    assert not mount.is_mounted()


@pytest.mark.both_archives
def test_a_record_of_a_newer_format_gives_eio_and_is_left_alone(mount, archive):
    save_steps(mount, [1])
    mount.lose()
    (record,) = (key for key in archive.record_keys() if b"optimizer.pt" in archive.read(key))
    raise_version(archive, record)
    before = {key: archive.read(key) for key in archive.all_keys()}
    mount.mount(archive_timeout=2)
    assert_eio(lambda: listing(mount / "run/checkpoint-1"))
    assert "version 999" in mount.status()["last_error"]["message"]
    mount.unmount()
    assert {key: archive.read(key) for key in archive.all_keys()} == before
