"""A run of many checkpoints costs a new node a few requests, whatever has become of its bundles."""

import shutil

import pytest

from harness.checkpoints import read_files, safetensors_bytes, write_files
from harness.clock import Clock
from harness.scale import requests_of
from harness.scenes import checkpoints, listing
from harness.system import KIB, eventually

LENGTH = 48
# Mounting, the listings, the bundles, and the newest records, which are in none yet.
FEW = 40


def save(node, steps, size=KIB):
    saved = {}
    for step in steps:
        files = {"model.safetensors": safetensors_bytes(size, step), "trainer_state.json": b"{}"}
        saved[step] = write_files(node / f"run/checkpoint-{step}", files)
        if step % 12 == 11:
            node.wait()
    node.wait()
    return saved


def bundles(archive):
    return [key for key in archive.record_keys() if "/bundles/" in key and "/store/" not in key]


def bundled(archive):
    try:
        return len(
            {line.split(b"\t")[1] for key in bundles(archive) for line in lines(archive, key)}
        )
    except Exception:  # a merge has just deleted one
        return 0


def lines(archive, key):
    return archive.read(key).splitlines()


def long_run(node, size=KIB):
    saved = save(node.mount(), range(LENGTH), size)
    eventually(lambda: bundled(node.archive) > LENGTH - 8, "the records are bundled")
    return saved


@pytest.mark.both_archives
def test_a_new_node_finds_the_latest_of_an_old_run_in_a_few_requests(node):
    clock = Clock(node)
    saved = long_run(node)
    clock.advance(days=30)
    assert node.replace().latest("run").name == f"checkpoint-{LENGTH - 1}"
    assert requests_of(node) <= FEW
    assert listing(node / "run") == checkpoints(*saved)
    assert read_files(node / "run/checkpoint-3") == saved[3]


def test_a_record_that_changed_after_it_was_bundled_is_read_itself(node, new_node):
    saved = long_run(node)
    node.do("pin", "run/checkpoint-1")
    shutil.rmtree(node / "run/checkpoint-2")
    saved[3] |= write_files(node / "run/checkpoint-3", {"scores.json": b"[]"})
    node.wait()
    other = new_node().mount(read_only=True)
    assert listing(other / "run") == checkpoints(*saved) - checkpoints(2)
    assert other.row("run/checkpoint-1")["pinned"]
    assert read_files(other / "run/checkpoint-3") == saved[3]


def test_damaged_bundles_cost_only_requests_and_the_next_writer_mends_them(node, archive):
    saved = long_run(node)
    node.lose()
    for key in bundles(archive):
        data = archive.read(key).replace(b'"mode":420', b'"mode":421')
        archive.write(key, b"\0\n\t\t\t\n" + data[:-9])
    newer = bundles(archive)[0].replace(".v1", ".v2")
    archive.write(newer, b"of a later release")

    assert listing(node.remount() / "run") == checkpoints(*saved)
    assert {path.stat().st_mode & 0o777 for path in node.path.glob("run/*/*")} == {0o644}
    assert requests_of(node) > LENGTH
    save(node, [LENGTH])
    eventually(
        lambda: any(b'"checkpoint-48"' in archive.read(key) for key in bundles(archive)),
        "the records are bundled again",
    )
    assert node.replace().latest("run").name == f"checkpoint-{LENGTH}"
    assert requests_of(node) <= FEW
    assert archive.read(newer) == b"of a later release"


def test_a_removed_run_leaves_no_bundle(node, archive):
    long_run(node)
    shutil.rmtree(node / "run")
    node.wait()
    eventually(lambda: not bundles(archive), "the bundles are gone")


def test_once_the_oldest_has_expired_every_old_checkpoint_is_examined(node, archive):
    clock = Clock(node)
    saved = long_run(node, 128 * KIB)
    node.do("pin", "run/checkpoint-0")
    node.do("pin", "run/checkpoint-1")
    node.lose()
    expired = range(2, 20)
    for step in expired:
        archive.delete(f"run/checkpoint-{step}/model.safetensors")
    clock.advance(days=30)
    assert listing(node.remount() / "run") == checkpoints(*saved) - checkpoints(*expired)
