"""An archive with so many runs that a mount reads about each only when it is asked for."""

import os
import shutil
import stat

import pytest

from harness.checkpoints import read_files, save_trainer
from harness.s3_proxy import Proxy, s3_error
from harness.scale import clone_run, requests_to_list
from harness.scenes import assert_eio, checkpoints, listing, seen_by_a_new_node
from harness.system import KIB

OTHERS = [f"other-{i}x" for i in range(40)]
MTIME = 1_700_000_000


@pytest.fixture
def saved(node):
    files = save_trainer(node.mount(archive_timeout=1) / "run", 1, KIB)
    node.wait()
    (node / "run").chmod(0o750)
    os.utime(node / "run", (MTIME, MTIME))
    node.unmount()
    node.lose()
    return files


@pytest.fixture
def crowded(node, archive, saved):
    clone_run(archive, "run", OTHERS)
    return node.remount()


def assert_as_saved(run):
    found = run.stat()
    assert (stat.S_IMODE(found.st_mode), found.st_mtime) == (0o750, MTIME)
    assert listing(run) == checkpoints(1)


def test_listing_one_run_costs_the_same_among_many(node, archive, saved):
    alone = requests_to_list(node, "run", 1)
    clone_run(archive, "run", OTHERS)
    assert requests_to_list(node, "run", 1) == requests_to_list(node, OTHERS[7], 1) == alone


def test_every_run_is_there(crowded, saved):
    assert crowded.path.stat().st_nlink == 1
    assert_as_saved(crowded / OTHERS[0])
    assert read_files(crowded.latest(OTHERS[1])) == saved
    with pytest.raises(FileExistsError):
        (crowded / OTHERS[2]).mkdir()
    assert listing(crowded.path) == {"run", *OTHERS}
    assert_as_saved(crowded / OTHERS[3])
    assert len(crowded.replace().ls()) == 1 + len(OTHERS)
    assert listing(crowded.replace() / ".tiers/archive") == {"run", *OTHERS}


@pytest.mark.s3
def test_an_outage_after_a_restart_hides_no_run(crowded, archive):
    down = True

    def answer(request):
        return s3_error(503, "SlowDown") if down else request.forward()

    with Proxy(archive.server.port, answer) as proxy:
        crowded.remount(endpoint=proxy.endpoint)
        assert_eio((crowded / OTHERS[0]).stat)
        (crowded / "new").mkdir()
        down = False
        assert_as_saved(crowded / OTHERS[0])
        assert listing(crowded.path) == {"new", "run", *OTHERS}
        crowded.unmount()


@pytest.mark.parametrize("index_lost", [False, True])
def test_a_crash_after_a_lookup_changes_no_run(crowded, new_node, index_lost):
    (crowded / OTHERS[0]).stat()
    crowded.kill()
    if index_lost:
        shutil.rmtree(crowded.cache / "index")
    crowded.remount()
    assert_as_saved(crowded / OTHERS[0])
    assert_as_saved(crowded / OTHERS[1])
    crowded.unmount()
    assert_as_saved(new_node().mount() / OTHERS[0])


def test_a_run_that_another_node_removed_is_gone(crowded, new_node):
    other = new_node().mount()
    shutil.rmtree(other / OTHERS[0])
    other.unmount()
    assert not (crowded / OTHERS[0]).exists()
    assert listing(crowded.path) == {"run", *OTHERS[1:]}


def test_a_rename_takes_unseen_directories_along(node, new_node):
    node.mount()
    for name in OTHERS:
        (node / "team" / name).mkdir(parents=True)
        (node / "team" / name / "notes.txt").write_text(name)
    node.unmount()
    node.replace()
    assert (node / "team" / OTHERS[0]).is_dir()
    with pytest.raises(OSError, match="not empty"):
        (node.replace() / "team").rmdir()

    (node.replace() / "team" / OTHERS[0]).stat()
    (node / "team").rename(node / "group")
    node.unmount()
    assert seen_by_a_new_node(new_node, "") == {"group"}
    assert read_files(node.replace() / "group") == {f"{n}/notes.txt": n.encode() for n in OTHERS}
