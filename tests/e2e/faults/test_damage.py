"""The cache's disk gives back something other than what was written, or a daemon leaves a mess."""

import os
import shutil

import pytest

from harness.checkpoints import noise, read_files, torch_bytes
from harness.node import LONG_SETTLE
from harness.scenes import (
    TRICKLE,
    assert_eio,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    tiers_by_step,
)
from harness.system import KIB, MIB, eventually, throughout


def flip_a_value(index):
    data = index.read_bytes()
    assert b'"evicted":true' in data
    index.write_bytes(data.replace(b'"evicted":true', b'"removed":true'))


INDEX_DAMAGE = {
    "deleted": lambda index: shutil.rmtree(index.parent),
    "cut short": lambda index: os.truncate(index, 12 * KIB),
    "overwritten": lambda index: index.write_bytes(noise(64 * KIB)),
    "bad pages": lambda index: index.write_bytes(index.read_bytes()[: 8 * KIB] + noise(MIB)),
    "one value": flip_a_value,
}


@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_a_damaged_index_is_rebuilt_with_no_transfer_of_what_is_archived(node, archive, damage):
    saved = save_steps(node.mount(keep=2, mirror_every=2), range(1, 6))
    node.kill()
    INDEX_DAMAGE[damage](node.cache / "index/data.mdb")
    node.remount().wait()
    assert tiers_by_step(node) == {2: "archive", 4: "both", 5: "local"}
    assert node.transferred("uploaded") < 64 * KIB
    assert node.status()["conflicts"] == []
    for step in (2, 4, 5):
        assert read_files(node / f"run/checkpoint-{step}") == saved[step]
    node.unmount()
    assert archive.names("run") == checkpoints(2, 4, 5)


@pytest.mark.parametrize("step", [1, 2], ids=["stub", "local"])
def test_an_archived_file_of_the_wrong_size_gives_eio_and_is_then_fetched_again(
    node, archive, step
):
    saved = save_steps(node.mount(keep=1), [1, 2])[step]
    path = f"run/checkpoint-{step}"
    os.truncate(node.cache / "tree" / path / "optimizer.pt", 99)
    assert_eio((node / path / "optimizer.pt").read_bytes)
    node.remount().wait()
    assert read_files(node / path) == saved == archive.files(path)


def test_a_damaged_checkpoint_that_was_never_archived_is_set_aside(node, archive):
    save_steps(node.mount(mirror_every=2), [1, 2, 3])
    node.kill()
    os.truncate(node.cache / "tree/run/checkpoint-3/optimizer.pt", 99)
    assert node.remount().latest("run") == node / "run/checkpoint-2"
    node.unmount()
    assert archive.names("run") == checkpoints(2)


def test_a_lost_tree_is_no_order_to_empty_the_archive(node, archive):
    saved = save_steps(node.mount(), [1, 2])
    node.kill()
    shutil.rmtree(node.cache / "tree")
    node.remount().wait()
    for step, files in saved.items():
        path = f"run/checkpoint-{step}"
        assert read_files(node / path) == files == archive.files(path)


def test_a_cache_refuses_an_archive_that_has_gone(node, archive):
    save_steps(node.mount(), [1])
    node.unmount()
    shutil.rmtree(archive.root)
    result = node.run(*node.mount_arguments(), check=False)
    assert result.returncode == 1
    assert "no longer holds this cache's archive" in result.stderr


@pytest.mark.parametrize("data_path", ["passthrough"], indirect=True)
def test_a_writer_that_outlives_the_daemon_is_waited_for(mount, archive):
    data = torch_bytes()
    (mount / "run").mkdir()
    writer = os.open(mount / "run/ckpt_1.pt", os.O_WRONLY | os.O_CREAT)
    try:
        os.write(writer, data[:1000])
        mount.kill()
        mount.remount()
        throughout(lambda: mount.row("run/ckpt_1.pt")["state"] == "writing", 1.2 * LONG_SETTLE)
        os.write(writer, data[1000:])
    finally:
        with pytest.raises(OSError, match="not connected"):
            os.close(writer)
    mount.wait()
    assert archive.read("run/ckpt_1.pt") == data


@pytest.mark.s3
@pytest.mark.minio
@pytest.mark.parametrize("name", ["checkpoint-1", "dataset.tar"])
def test_an_upload_that_is_given_up_leaves_nothing_in_the_bucket(node, archive, name):
    def open_uploads():
        # MinIO also lists what other tests have left in other buckets.
        uploads = archive.client.list_multipart_uploads(Bucket=archive.bucket).get("Uploads", [])
        return [upload for upload in uploads if "/doctor/" not in upload["Key"]]

    node.mount(max_bandwidth=TRICKLE)
    if name == "checkpoint-1":
        save_sealed(node, 1, 17 * MIB)
    else:
        (node / "run").mkdir()
        (node / "run" / name).write_bytes(noise(17 * MIB))
    eventually(open_uploads, "the upload begins")
    node.kill()
    if name == "checkpoint-1":
        (node.cache / "tree/run" / name).rename(node.cache / "tree/run/checkpoint-2")
    else:
        (node.cache / "tree/run" / name).unlink()
    node.remount(max_bandwidth=None).wait()
    assert not open_uploads()
    assert archive.names("run") == listing(node / "run") <= {"checkpoint-2"}


def test_what_a_power_cut_leaves_of_an_unarchived_loose_file_is_kept(node, archive):
    data = noise(MIB)
    (node.mount(max_bandwidth=TRICKLE) / "train.log").write_bytes(data)
    eventually(lambda: node.status()["backlog"]["uploading"] == "train.log", "it is sealed")
    (node / "idle").mkdir()
    node.wait("idle")  # which writes the index
    node.kill()
    os.truncate(node.cache / "tree/train.log", KIB)
    node.remount(max_bandwidth=None).wait()
    assert (node / "train.log").read_bytes() == data[:KIB] == archive.read("train.log")
