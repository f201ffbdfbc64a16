"""A checkpoint of many files stays at its paths in the trash, and is purged in batches."""

import json
import shutil

import pytest

from harness.checkpoints import noise, read_files, trainer_files, write_files
from harness.node import flags
from harness.providers import Imitation, refuses
from harness.scale import requests_of
from harness.scenes import checkpoints, listing, save_steps, seen_by_a_new_node
from harness.system import eventually

CROWDED = "run/checkpoint-1"
COUNT = 260


def save_crowded(node, seed=0):
    chunks = {f"chunks/{i} <&>é": noise(10, (seed, i)) for i in range(COUNT)}
    files = write_files(node / CROWDED, trainer_files(1, seed=seed) | chunks)
    node.wait()
    return files


def remove_crowded(node):
    """Gives its files, and the requests that the removal took."""
    files = save_crowded(node)
    save_steps(node, [2])
    before = requests_of(node)
    shutil.rmtree(node / CROWDED)
    node.wait()
    return files, requests_of(node) - before


def empty_trash(node):
    words = flags(node.archive.options | {"empty_trash": True, "apply": True, "json": True})
    return json.loads(node.run("gc", node.archive.url, *words).stdout)


@pytest.mark.both_archives
def test_the_trash_takes_a_few_requests_and_gives_every_file_back(mount, archive, new_node):
    files, requests = remove_crowded(mount)
    assert requests < 40
    assert seen_by_a_new_node(new_node) == checkpoints(2)
    mount.replace().do("undelete", CROWDED)
    assert read_files(mount / CROWDED) == files


@pytest.mark.s3
@pytest.mark.minio
@pytest.mark.parametrize("batches", ["taken", "refused"])
def test_a_purge_is_batched_and_spares_what_another_tool_has_replaced(mount, archive, batches):
    remove_crowded(mount)
    archive.write(f"{CROWDED}/chunks/7 <&>é", b"another tool's")
    asked = []
    traits = [lambda request: asked.append(request.command)]
    if batches == "refused":
        traits.append(refuses(lambda request: "?delete" in request.path))
    with Imitation(archive.server, *traits) as proxy:
        archive.options = {"endpoint": proxy.endpoint}
        empty_trash(mount)
    assert archive.files(CROWDED) == {"chunks/7 <&>é": b"another tool's"}
    assert len(asked) < (50 if batches == "taken" else 50 + COUNT)


def test_a_removed_run_stays_hidden_until_a_purge_leaves_nothing(mount, archive, new_node):
    save_crowded(mount)
    shutil.rmtree(mount / "run")
    mount.wait()
    assert len(archive.keys("run")) > COUNT
    assert seen_by_a_new_node(new_node, "") == set()
    empty_trash(mount)
    assert [key for key in archive.all_keys() if "/store/" not in key] == [".ckptfs/format.json"]


def test_a_save_under_the_same_name_gets_its_own_paths(mount, archive):
    remove_crowded(mount)
    files = save_crowded(mount, seed=1)
    assert archive.files(CROWDED) == files
    empty_trash(mount)
    assert read_files(mount.replace() / CROWDED) == files


def test_a_plain_directory_under_the_same_name_shows_none_of_the_trash(mount, archive):
    remove_crowded(mount)
    mine = write_files(mount / CROWDED, {"chunks/7 <&>é": b"mine", "notes.txt": b"also mine"})
    mount.wait()
    eventually(lambda: archive.files(CROWDED) == mine, "the trash has made way")
    assert listing(mount.replace() / CROWDED) == {"chunks", "notes.txt"}
    assert read_files(mount / CROWDED) == mine
