"""Two nodes that write the same path of one archive."""

import shutil

import pytest

from harness.checkpoints import read_files, save_trainer, trainer_files, write_files
from harness.scenes import LARGE, TRICKLE, await_upload_start, save_sealed, save_steps
from harness.system import eventually

PATH = "run/checkpoint-1"
pytestmark = pytest.mark.both_archives


def test_of_two_racing_commits_one_wins_whole_and_the_loser_is_kept(new_node, archive):
    nodes = [new_node().mount(), new_node().mount()]
    saves = [trainer_files(1, seed=i) for i in range(2)]
    # An open file holds each save back, so that neither node can see the other's first.
    open_files = []
    for node, files in zip(nodes, saves, strict=True):
        (node / PATH).mkdir(parents=True)
        open_files.append((node / PATH / "config.json").open("ab"))
        write_files(node / PATH, files)
    for file in open_files:
        file.close()
    for node in nodes:
        node.do("wait", "run", "--timeout", 20, check=False)

    winner = [node.row(PATH)["tier"] for node in nodes].index("both")
    assert nodes[1 - winner].row(PATH)["tier"] == "local"
    assert nodes[1 - winner].status()["conflicts"] == [PATH]
    assert read_files(new_node().mount() / PATH) == saves[winner]
    assert archive.files(PATH) == saves[winner]
    assert read_files(nodes[1 - winner] / PATH) == saves[1 - winner]


def test_a_node_that_comes_back_does_not_overwrite_newer_work(node, new_node, archive):
    stale = save_sealed(node.mount(max_bandwidth=TRICKLE), 1, LARGE)
    await_upload_start(node, PATH)
    node.kill()
    replacement = new_node().mount()
    newer = save_steps(replacement, [1])[1]

    node.remount(max_bandwidth=None)
    assert eventually(lambda: node.status()["conflicts"]) == [PATH]
    assert archive.files(PATH) == newer
    assert read_files(node / PATH) == stale
    replacement.do("verify", "run")


def test_a_stale_removal_does_not_delete_newer_work(node, new_node, archive):
    # Being the newest, it stays in the archive until this node commits another.
    save_steps(node.mount(trash=0), [1])
    shutil.rmtree(node / PATH)
    node.unmount()
    other = new_node().mount()
    newer = save_trainer(other / "run", 1, seed="newer")
    other.wait("run")

    save_steps(node.remount(), [2])
    assert archive.files(PATH) == newer
    assert read_files(new_node().mount() / PATH) == newer
