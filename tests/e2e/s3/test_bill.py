"""What a bucket bills for: old versions, and objects that have left standard storage."""

import json
import shutil
from collections import Counter

import pytest

from harness.checkpoints import noise, read_files, save_trainer, trainer_files, write_files
from harness.clock import Clock
from harness.moto import MotoArchive
from harness.providers import Imitation
from harness.s3_proxy import s3_error
from harness.scenes import checkpoints, listing, save_steps
from harness.system import KIB

LARGE_FILES = ["model.safetensors", "optimizer.pt"]
LARGE = 200 * KIB


def versions(archive):
    """Of all that is billed."""
    pages = archive.client.get_paginator("list_object_versions").paginate(Bucket=archive.bucket)
    return [version for page in pages for version in page.get("Versions", [])]


def size_of(save):
    """Each save has a size of its own, so that its copies can be counted."""
    return 1024 * KIB + save * 4 * KIB


def week_of_rotation(node, clock):
    """Two saves a day, of which the framework keeps two, and a `last` that it overwrites."""
    written = []
    for save in range(1, 15):
        written.append(save_trainer(node / "run", save, size_of(save)))
        written.append(write_files(node / "run/last", trainer_files(save, size_of(100 + save))))
        node.wait()
        if save > 2:
            shutil.rmtree(node / f"run/checkpoint-{save - 2}")
        node.wait()
        clock.advance(days=0.5)
    node.unmount()
    return written


@pytest.mark.s3
@pytest.mark.minio
def test_a_weeks_rotation_on_a_versioned_bucket_stores_each_save_once(node, archive):
    archive.keep_versions()
    clock = Clock(node)
    written = week_of_rotation(node.mount(), clock)

    billed = [version["Size"] for version in versions(archive)]
    saved = [len(data) for files in written for data in files.values()]
    assert Counter(s for s in billed if s > LARGE) == Counter(s for s in saved if s > LARGE)
    assert sum(billed) < 1.02 * sum(saved)
    assert archive.files("run/last") == written[-1]
    assert archive.names("run") == checkpoints(13, 14) | {"last"}


@pytest.mark.s3
@pytest.mark.minio
def test_a_bucket_that_keeps_every_version_gets_no_copy_for_the_trash(node, archive):
    def keep(request):
        return s3_error(403, "AccessDenied") if "versionId" in request.path else None

    archive.keep_versions()
    with Imitation(archive.server, keep) as proxy:
        saved = save_steps(node.mount(endpoint=proxy.endpoint), [1, 2], size_of(0))
        shutil.rmtree(node / "run/checkpoint-1")
        node.wait()
        assert listing(node.replace() / "run") == checkpoints(2)
        node.do("undelete", "run/checkpoint-1")
        assert read_files(node / "run/checkpoint-1") == saved[1]
        node.unmount()
    assert sum(version["Size"] > LARGE for version in versions(archive)) == 4
    assert "s3:DeleteObjectVersion" in node.log()


@pytest.mark.s3
@pytest.mark.minio
def test_a_rename_on_a_versioned_bucket_leaves_one_copy(node, archive):
    archive.keep_versions()
    saved = save_steps(node.mount(), [1], size_of(0))
    (node / "run").rename(node / "renamed")
    node.unmount()
    assert archive.files("renamed/checkpoint-1") == saved[1]
    assert sum(version["Size"] > LARGE for version in versions(archive)) == 2


@pytest.fixture
def aged(moto_server, new_node):
    """A node with nothing local, on two saves and a loose file that have left standard storage."""
    archive = MotoArchive(moto_server)
    node = new_node(archive).mount()
    node.saved = save_steps(node, [1, 2], size_of(0))
    node.corpus = write_files(node / "run", {"corpus.txt": noise(2 * LARGE)})["corpus.txt"]
    node.unmount()
    for name in LARGE_FILES:
        archive.set_class(f"run/checkpoint-1/{name}", "DEEP_ARCHIVE")
        archive.set_class(f"run/checkpoint-2/{name}", "GLACIER_IR")
    archive.set_class("run/corpus.txt", "GLACIER_IR")
    return node.replace()


def large_objects(archive):
    listed = archive.client.list_objects_v2(Bucket=archive.bucket)["Contents"]
    return {
        entry["Key"].removeprefix(archive.prefix): (entry["StorageClass"], entry["LastModified"])
        for entry in listed
        if entry["Size"] > LARGE
    }


def rename(node, old, new):
    (node / old).rename(node / new)
    node.wait()


def test_a_rename_leaves_aged_objects_where_they_are(aged):
    node, archive = aged, aged.archive
    before = large_objects(archive)
    rename(node, "run", "second")
    rename(node, "second/checkpoint-2", "second/checkpoint-5")
    rename(node.replace(), "second", "third")
    assert node.transferred("downloaded") < LARGE
    node.unmount()
    assert large_objects(archive) == before

    assert listing(node.replace().path) - {".tiers"} == {"third"}
    assert listing(node / "third") == checkpoints(1, 5) | {"corpus.txt"}
    assert read_files(node / "third/checkpoint-5") == node.saved[2]
    assert (node / "third/corpus.txt").read_bytes() == node.corpus
    node.do("restore", "third", "--wait")
    assert read_files(node / "third/checkpoint-1") == node.saved[1]
    node.do("verify", "third")


def test_aged_objects_go_when_the_last_name_for_them_does(aged):
    node, archive = aged, aged.archive
    rename(node.remount(trash=0), "run", "renamed")
    node.do("gc", "", "--apply")
    assert len(large_objects(archive)) == 5
    for step in 1, 2:
        node.do("rm", f"renamed/checkpoint-{step}")
    (node / "renamed/corpus.txt").unlink()
    (node / "renamed").rmdir()
    node.unmount()
    assert [key for key in archive.all_keys() if "/moved/" not in key] == [".ckptfs/format.json"]


def test_the_old_name_can_be_used_again_and_renamed_back_to(aged):
    node, archive = aged, aged.archive
    before = large_objects(archive)
    rename(node, "run", "renamed")
    again = save_trainer(node / "run", 2, size_of(1), seed="again")
    (node / "run/corpus.txt").write_text("new")
    node.unmount()
    assert large_objects(archive).items() >= before.items()

    assert listing(node.replace() / "run") == checkpoints(2) | {"corpus.txt"}
    assert read_files(node / "run/checkpoint-2") == again
    assert (node / "run/corpus.txt").read_text() == "new"
    assert read_files(node / "renamed/checkpoint-2") == node.saved[2]
    assert (node / "renamed/corpus.txt").read_bytes() == node.corpus

    rename(node, "renamed/checkpoint-1", "run/checkpoint-1")
    node.replace().do("restore", "run/checkpoint-1", "--wait")
    assert read_files(node / "run/checkpoint-1") == node.saved[1]
    assert large_objects(archive).items() >= before.items()


def test_cost_counts_aged_objects_under_their_new_name(aged):
    rename(aged, "run", "renamed")
    report = json.loads(aged.do("cost", "", "--json").stdout)
    runs = {row["name"]: row["bytes"] for row in report["runs"]}
    assert runs["renamed"] >= sum(len(d) for files in aged.saved.values() for d in files.values())


def test_a_plain_client_finds_the_current_objects_in_the_records(aged):
    """As docs/formats.md tells it to."""
    archive = aged.archive
    rename(aged, "run", "renamed")
    current = {}
    for key in archive.record_keys():
        if key.startswith(".ckptfs/records/") and key.endswith(".json"):
            record = json.loads(archive.read(key))
            for manifest in record["manifests"]:
                for entry in manifest["entries"]:
                    if manifest["state"] == "current" and "key" in entry:
                        current[f"{record['directory']}/{entry['path']}"] = entry["key"]
    assert {path.split("/")[0] for path in current} == {"renamed"}
    for name, data in aged.saved[2].items():
        assert archive.read(current[f"renamed/checkpoint-2/{name}"]) == data
    assert archive.read(current["renamed/corpus.txt"]) == aged.corpus
