"""`ckptfs gc`, and a mount collecting its own."""

import json
import os
import time

import pytest

from harness.checkpoints import read_files, save_trainer, total_size
from harness.clock import DAY, Clock
from harness.node import flags
from harness.scenes import TRICKLE, checkpoints, listing, save_steps
from harness.system import MIB, eventually

MULTIPART = 17 * MIB


def gc(node, *args, check=True):
    archive = node.archive
    return node.run("gc", archive.url, *flags(archive.options), *args, check=check)


def verdicts(result):
    items = json.loads(result.stdout)["items"]
    return {item["path"]: (item["kind"], item["purge"]) for item in items}


def spare_keys(archive):
    return [key for key in archive.all_keys() if key.startswith(".ckptfs/data/")]


def open_uploads(archive, key):
    if not archive.options:
        return list(archive.root.glob(".ckptfs/store/uploads/*/data"))
    reply = archive.client.list_multipart_uploads(
        Bucket=archive.bucket, Prefix=archive.prefix + key
    )
    return reply.get("Uploads", [])


@pytest.mark.both_archives
def test_trash_is_purged_only_once_it_has_expired_and_only_with_apply(node, archive):
    clock = Clock(node)
    archive.write("run/notes-of-another-tool", b"keep")
    saved = save_steps(node.mount(trash="3d"), [1, 2])
    node.do("rm", "run/checkpoint-1")
    node.unmount()
    before = archive.sizes()

    clock.advance(days=2)
    assert verdicts(gc(node, "--apply", "--json")) == {"run/checkpoint-1": ("trash", False)}
    clock.advance(days=2)
    assert "--apply would purge 1 item" in gc(node).stdout
    assert archive.sizes() == before

    assert json.loads(gc(node, "--apply", "--json").stdout)["purge_bytes"] == total_size(saved[1])
    assert not spare_keys(archive)
    assert archive.names("run") == {"checkpoint-2", "notes-of-another-tool"}
    assert gc(node, "--apply").stdout == "purged 0 items (0 B)\n"
    assert read_files(node.remount() / "run/checkpoint-2") == saved[2]
    assert node.do("undelete", "run/checkpoint-1", check=False).returncode == 1


def test_a_running_mount_purges_its_own_trash(node, archive):
    clock = Clock(node)
    save_steps(node.mount(), [1, 2])
    node.do("rm", "run/checkpoint-1")
    node.remount()
    assert spare_keys(archive)
    clock.advance(days=2)
    eventually(lambda: not spare_keys(archive), "the trash is purged")


@pytest.mark.s3
def test_a_path_in_a_mount_narrows_gc_to_it(new_node, archive):
    writer, reader = new_node(), new_node()
    clock = Clock(reader)
    writer.mount()
    files = {run: save_trainer(writer / run, 1) for run in ("a", "ab")}
    writer.wait()
    for run in files:
        writer.do("rm", f"{run}/checkpoint-1")
    writer.unmount()
    clock.advance(days=2)
    result = reader.mount(read_only=True).do("gc", "a", "--apply", "--json")
    assert verdicts(result) == {"a/checkpoint-1": ("trash", True)}
    assert len(spare_keys(archive)) == len(files["ab"])


@pytest.mark.both_archives
def test_a_lost_nodes_upload_is_purged_only_after_a_week_of_silence(node, archive):
    clock = Clock(node)
    saved = save_steps(node.mount(), [1])
    key = "run/checkpoint-2/model.safetensors"
    save_trainer(node.remount(max_bandwidth=TRICKLE) / "run", 2, MULTIPART)
    eventually(lambda: open_uploads(archive, key) and archive.keys("run/checkpoint-2"), timeout=90)
    live = {"run/checkpoint-2": ("unfinished", False)}
    if not archive.options:  # MinIO would keep gc waiting for the slow part
        assert verdicts(gc(node, "--apply", "--json")) == live
    node.lose()

    clock.advance(days=6)
    assert verdicts(gc(node, "--apply", "--json")) == live
    assert open_uploads(archive, key)
    clock.advance(days=2)
    assert verdicts(gc(node, "--apply", "--json")) == {"run/checkpoint-2": ("unfinished", True)}
    assert not open_uploads(archive, key)
    assert archive.names("run") == checkpoints(1)
    assert read_files(node.remount() / "run/checkpoint-1") == saved[1]


def test_a_recent_part_keeps_an_old_intent_and_a_purged_one_is_sent_again(node, archive):
    files = save_trainer(node.mount(max_bandwidth=TRICKLE) / "run", 1, MULTIPART)
    eventually(lambda: open_uploads(archive, ""))
    node.kill()
    later = time.time() + 7 * DAY
    os.utime(open_uploads(archive, "")[0], (later, later))
    clock = Clock(node)
    clock.advance(days=8)
    assert verdicts(gc(node, "--apply", "--json")) == {"run/checkpoint-1": ("unfinished", False)}
    purged = gc(node, "--apply", "--json", "--abandoned-after", "12h")
    assert verdicts(purged) == {"run/checkpoint-1": ("unfinished", True)}
    node.remount(max_bandwidth=None).wait()
    assert archive.files("run/checkpoint-1") == files


def test_another_tools_uploads_and_unclaimed_objects_stay(new_node, moto_archive):
    node = new_node(moto_archive)
    clock = Clock(node)
    node.mount().unmount()
    moto_archive.write(".ckptfs/data/unclaimed", b"perhaps the only copy")
    for key in "run/theirs", ".ckptfs/data/ours":
        where = {"Bucket": moto_archive.bucket, "Key": moto_archive.prefix + key}
        upload = moto_archive.client.create_multipart_upload(**where)["UploadId"]
        moto_archive.client.upload_part(**where, UploadId=upload, PartNumber=1, Body=b"part")

    assert json.loads(gc(node, "--apply", "--json").stdout)["purge_bytes"] == 0
    clock.advance(days=8)
    assert verdicts(gc(node, "--apply", "--json")) == {
        "run/theirs": ("upload", False),
        ".ckptfs/data/ours": ("upload", True),
    }
    assert [upload["Key"] for upload in open_uploads(moto_archive, "")] == [
        moto_archive.prefix + "run/theirs"
    ]
    assert spare_keys(moto_archive) == [".ckptfs/data/unclaimed"]


def test_trash_outside_standard_storage_stays_in_place(new_node, moto_archive):
    node = new_node(moto_archive)
    clock = Clock(node)
    saved = save_steps(node.mount(), [1, 2])
    moto_archive.set_class("run/checkpoint-1/model.safetensors", "GLACIER_IR")
    moto_archive.set_class("run/checkpoint-1/optimizer.pt", "DEEP_ARCHIVE")
    node.do("rm", "run/checkpoint-1")
    assert moto_archive.names("run/checkpoint-1") == {"model.safetensors", "optimizer.pt"}
    assert listing(node.replace() / "run") == checkpoints(2)

    node.do("undelete", "run/checkpoint-1")
    weights = (node / "run/checkpoint-1/model.safetensors").read_bytes()
    assert weights == saved[1]["model.safetensors"]
    node.do("rm", "run/checkpoint-1")
    again = save_trainer(node / "run", 1, seed=1)
    node.wait()
    assert node.status()["last_error"] is None

    clock.advance(days=2)
    eventually(lambda: not spare_keys(moto_archive), "the new save takes over the paths")
    assert moto_archive.files("run/checkpoint-1") == again


def test_an_unreadable_record_is_left_alone_and_the_rest_is_collected(node, archive):
    clock = Clock(node)
    saved = save_steps(node.mount(), [1, 2, 3])
    for step in 1, 2:
        node.do("rm", f"run/checkpoint-{step}")
    node.unmount()
    for key in archive.record_keys():
        if key.startswith(".ckptfs/records/") and b'"checkpoint-1"' in archive.read(key):
            archive.write(key, json.dumps(json.loads(archive.read(key)) | {"version": 99}).encode())
    clock.advance(days=2)
    result = gc(node, "--apply", check=False)
    assert result.returncode == 1 and "upgrade ckptfs" in result.stderr
    assert len(spare_keys(archive)) == len(saved[1])


def test_gc_refuses_what_is_no_archive_and_an_age_that_could_be_live(node, archive):
    archive.write("data", b"x")
    assert "is not a ckptfs archive" in gc(node, "--apply", check=False).stderr
    assert "give 1h or more" in gc(node, "--abandoned-after", "7", check=False).stderr
    assert archive.all_keys() == ["data"]
