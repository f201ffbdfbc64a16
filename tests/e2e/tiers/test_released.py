"""Archives and caches that released versions wrote, which every later version must open.

A fixture in released/ is never changed. To add one for a new format version, run
`CKPTFS_NEW_FIXTURE=NAME ./run test --plain -k test_make_a_fixture`.
"""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.checkpoints import read_files, safetensors_bytes, write_files
from harness.jobs import dcp_metadata, join, save_parts, settle, union
from harness.scenes import listing, tool
from harness.system import KIB

RELEASED = Path(__file__).parents[1] / "released"
FIXTURES = sorted(path.name.removesuffix(".tar.gz") for path in RELEASED.glob("*.tar.gz"))
TAR = ["tar", "--xattrs", "--xattrs-include=user.*", "--sparse", "--format=posix"]
SIZE = 80 * KIB


def digests(directory):
    return {name: hashlib.sha256(data).hexdigest() for name, data in read_files(directory).items()}


def compressible(label):
    return label.encode().ljust(64, b".") * (SIZE // 64)


def save(node, step):
    weights = safetensors_bytes(SIZE)[:-SIZE] + compressible(f"step {step}")
    files = {"config.json": b"{}", "model.safetensors": weights, "trainer_state.json": b"{}"}
    write_files(node / f"alone/checkpoint-{step}", files)
    (node / "alone/last").unlink(missing_ok=True)
    (node / "alone/last").symlink_to(f"checkpoint-{step}")
    node.wait()


def save_shards(nodes, step):
    parts = [{f"__{rank}_0.distcp": compressible(f"{step} {rank}")} for rank in (0, 1)]
    parts[0][".metadata"] = dcp_metadata(union(parts))
    save_parts(nodes, f"step-{step}", parts)
    settle(nodes)


@pytest.mark.skipif("CKPTFS_NEW_FIXTURE" not in os.environ, reason="no new fixture was asked for")
def test_make_a_fixture(new_job, archive, scratch):
    nodes = new_job(2, keep=2, mirror_every=2, trash="3000d")
    node = nodes[0]
    for step in 1, 2, 3:
        save_shards(nodes, step)
    for step in range(1, 8):
        save(node, step)
    (node / "alone/notes.txt").write_text("a loose file\n")
    (node / "alone/empty").mkdir()
    node.do("pin", "alone/checkpoint-4")
    expected = {"trashed": digests(node / "alone/checkpoint-2")}
    node.do("rm", "alone/checkpoint-2")
    node.wait()
    expected |= {"alone": digests(node / "alone"), "run": digests(node / "run")}
    expected["tiers"] = node.tiers()
    for each in nodes:
        each.kill()

    contents = scratch / "contents"
    contents.mkdir()
    archive.root.rename(contents / "archive")
    for rank, each in enumerate(nodes):
        (each.cache / "control.sock").unlink()
        (each.cache / "ballast").unlink()
        state = json.loads((each.cache / "cache.json").read_text())
        (each.cache / "cache.json").write_text(json.dumps(state | {"archive": ""}))
        each.cache.rename(contents / f"cache{rank}")
    (contents / "expected.json").write_text(json.dumps(expected, indent=1))
    target = RELEASED / f"{os.environ['CKPTFS_NEW_FIXTURE']}.tar.gz"
    assert not target.exists()
    tool(*TAR, "--numeric-owner", "-czf", target, "-C", contents, ".")


@pytest.fixture(params=FIXTURES)
def released(request, scratch, archive):
    """Unpacks the archive in place of the test's own."""
    contents = scratch / "contents"
    contents.mkdir()
    subprocess.run([*TAR, "-xzf", RELEASED / f"{request.param}.tar.gz"], cwd=contents, check=True)
    shutil.rmtree(archive.root)
    (contents / "archive").rename(archive.root)
    return contents


def expectations(released):
    return json.loads((released / "expected.json").read_text())


def archived_only(files, tiers, run):
    local = tuple(os.path.basename(path) + "/" for path, tier in tiers.items() if tier == "local")
    return {name: digest for name, digest in files[run].items() if not name.startswith(local)}


def test_a_released_archive_opens_whole(released, node):
    expected = expectations(released)
    node.mount()
    for run in "alone", "run":
        assert digests(node / run) == archived_only(expected, expected["tiers"], run)
    assert os.readlink(node / "alone/last") == "checkpoint-6"
    assert "empty" in listing(node / "alone") and node.row("alone/checkpoint-4")["pinned"]
    node.do("verify")
    node.do("undelete", "alone/checkpoint-2")
    assert digests(node / "alone/checkpoint-2") == expected["trashed"]


def test_released_caches_open_whole_and_carry_on(released, new_node, archive):
    expected = expectations(released)
    nodes = [new_node(), new_node()]
    for rank, node in enumerate(nodes):
        (released / f"cache{rank}").rename(node.cache)
        state = json.loads((node.cache / "cache.json").read_text())
        (node.cache / "cache.json").write_text(json.dumps(state | {"archive": archive.url}))
        node.mount(keep=2, mirror_every=2)
        assert "index" not in node.log()
    assert list(nodes[0].tiers()) == list(expected["tiers"])
    assert digests(nodes[0] / "alone") == expected["alone"]

    # Only these caches have the newest checkpoints.
    assert join(nodes) == "step-3"
    assert expected["run"].items() <= digests(nodes[1] / "run").items()
    nodes[0].wait(archived=True)
    assert digests(new_node().mount() / "alone") == expected["alone"]
