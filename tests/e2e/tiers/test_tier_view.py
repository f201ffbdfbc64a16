"""MOUNT/.tiers, with plain tools."""

import errno
import os

import pytest

from harness.checkpoints import read_files, total_size
from harness.scenes import checkpoints, du, listing, save_steps, tool
from harness.system import KIB


@pytest.fixture
def saved(node):
    """Step 2 is in the archive, 3 local and 4 in both, as are the log and a link."""
    files = save_steps(node.mount(keep=2, mirror_every=2), [1, 2, 3, 4])
    (node / "run/log.txt").write_text("step 4\n")
    (node / "run/last").symlink_to("checkpoint-4")
    node.wait()
    return files


def test_each_save_is_whole_in_one_tier(node, saved):
    view = node / ".tiers"
    assert listing(node.path) == {"run"}
    assert listing(view) == {"local", "both", "archive", "cold"}
    assert listing(view / "local/run") == checkpoints(3)
    assert listing(view / "both/run") == checkpoints(4) | {"log.txt", "last"}
    assert listing(view / "archive/run") == checkpoints(2)
    assert listing(view / "archive/run/checkpoint-2") == set(saved[2])
    assert listing(view / "cold") == listing(view / "cold/run") == set()
    for absent in ("local/run/checkpoint-2", "both/run/nothing", "tape", "localish"):
        assert not (view / absent).exists()
    assert os.readlink(view / "both/run/last") == "checkpoint-4"

    lines = tool("du", "-s", "--block-size=1", *view.iterdir()).splitlines()
    sizes = {os.path.basename(path): int(size) for size, path in map(str.split, lines)}
    for tier, step in ("archive", 2), ("local", 3), ("both", 4):
        assert 0 <= sizes[tier] - total_size(saved[step]) < 8 * KIB
    assert sizes["cold"] == 0

    assert (view / "both/run/checkpoint-4").exists()
    node.do("evict", "run/checkpoint-4")
    assert not (view / "both/run/checkpoint-4").exists()
    assert listing(view / "archive/run") == checkpoints(2, 4)
    (node / "run/new.txt").touch()
    assert "new.txt" in listing(view / "local/run") | listing(view / "both/run")


def test_a_new_node_shows_it_all_without_fetching(node, saved):
    node.replace()
    view = node / ".tiers"
    assert du(view / "archive") >= total_size(saved[2]) + total_size(saved[4])
    assert listing(view / "archive/run") == checkpoints(2, 4) | {"log.txt"}
    assert listing(view / "local") == set()
    assert all(row["local_bytes"] == 0 for row in node.ls())
    weights = view / "archive/run/checkpoint-2/model.safetensors"
    assert weights.read_bytes() == saved[2]["model.safetensors"]


def test_a_long_directory_is_listed_once_each(mount):
    names = [f"{'n' * 200}{i}" for i in range(300)]
    (mount / "model.ckpt").mkdir()
    (mount / "model.ckpt/weights.pt").write_bytes(b"not sealed")
    with open(mount / "model.ckpt/weights.pt", "ab"):
        for name in names:
            (mount / "model.ckpt" / name).touch()
        shown = os.listdir(mount / ".tiers/local/model.ckpt")
    assert sorted(shown) == sorted([*names, "weights.pt"])


@pytest.mark.root
def test_nothing_can_be_changed_through_it(node, saved):
    run = node / ".tiers/both/run"
    log = run / "log.txt"
    changes = [
        lambda: log.write_text(""),
        lambda: os.truncate(log, 1),
        lambda: log.chmod(0o600),
        lambda: os.chown(log, 1, 1),
        lambda: os.utime(log),
        lambda: os.setxattr(log, "user.note", b"x"),
        lambda: os.link(log, node / "run/copy"),
        lambda: log.rename(node / "run/moved"),
        lambda: (node / "run/log.txt").rename(run / "moved"),
        lambda: (run / "new").write_text(""),
        lambda: (run / "link").symlink_to("log.txt"),
        (run / "folder").mkdir,
        log.unlink,
        (node / ".tiers").rmdir,
    ]
    for change in changes:
        with pytest.raises(OSError) as failure:
            change()
        assert failure.value.errno == errno.EROFS

    refusal = node.do("rm", ".tiers/both/run", check=False)
    assert refusal.returncode == 1 and f"commands take {node / 'run'}" in refusal.stderr
    assert log.read_text() == "step 4\n"
    assert read_files(run / "checkpoint-4") == saved[4]
