"""Commands on many runs at once, and a machine that watches a run."""

import json
import os
import select
import subprocess
import time

import pytest

from harness.checkpoints import save_trainer, torch_bytes, total_size, write_files
from harness.clock import Clock
from harness.scenes import checkpoints, listing, save_steps, save_torn
from harness.system import BINARY, MIB, eventually


@pytest.fixture
def sweep(node):
    """Three runs of two checkpoints, and a base model."""
    node.clock = Clock(node)
    node.mount(settle=0.05)
    for run in "a", "b", "deep/c":
        for step in 1, 2:
            node.saved = save_trainer(node / "sweep" / run, step)
    write_files(node / "sweep/base", {"model.safetensors": node.saved["model.safetensors"]})
    node.wait()
    return node


def report(node, *words, status=0):
    result = node.run(*words, "--json", check=False)
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)


def test_a_path_that_fails_does_not_stop_the_others(sweep):
    paths = [sweep / "sweep/a", sweep / "absent", sweep / "sweep/b"]
    tally = {"items": 4, "bytes": 4 * total_size(sweep.saved)}
    assert report(sweep, "pin", *paths, status=1) == tally
    assert sum(row["pinned"] for row in sweep.ls()) == 4
    assert "absent" in sweep.run("unpin", *paths, check=False).stderr
    del paths[1]
    sweep.run("mirror", *paths)
    for command in "evict", "fetch", "verify", "rm", "undelete":
        assert report(sweep, command, *paths)["items"] == 4


def test_ls_gives_a_row_for_each_run(sweep):
    sweep.do("finish", "sweep/b")
    save_trainer(sweep.remount(mirror_every=100) / "sweep/a", 3)
    write_files(sweep / "sweep/a", {"best.pt": torch_bytes()})
    sweep.wait()
    runs = report(sweep, "ls", sweep.path, "--runs")
    assert [(run["run"], run["checkpoints"], run["step"], run["safety"]) for run in runs] == [
        ("sweep", 0, None, "archived"),
        ("sweep/a", 3, 3, "disk"),
        ("sweep/b", 0, None, "archived"),
        ("sweep/deep/c", 2, 2, "archived"),
    ]
    assert sum(run["bytes"] for run in runs) == sum(row["bytes"] for row in sweep.ls())
    assert "sweep/deep/c" in sweep.do("ls", "", "--runs").stdout
    assert "of 2 runs" in sweep.do("latest", "sweep").stderr
    assert not sweep.do("latest", "sweep/deep").stderr


def test_finish_goes_on_after_a_run_that_it_refuses(sweep):
    with open(sweep / "sweep/a/log.txt", "w"):
        planned = sweep.do("finish", "sweep", "--recursive", "--dry-run", check=False)
        summary = report(sweep, "finish", sweep / "sweep", "--recursive", status=1)
    assert "refused: the run is being written" in planned.stdout and "total" in planned.stdout
    refused, *done = summary["runs"]
    assert refused["run"] == "sweep/a" and "log.txt is open" in refused["refused"]
    assert [run["run"] for run in done] == ["sweep/b", "sweep/deep/c"]
    for side in "before", "after":
        assert summary[side]["bytes"] == sum(run[side]["bytes"] for run in done) > 0
    assert listing(sweep / "sweep/b") == {"weights"}
    assert listing(sweep / "sweep/base") == {"model.safetensors"}
    assert sweep.tiers("sweep/b") == {"weights/final": "archive"}
    assert [run["run"] for run in report(sweep, "finish", sweep.path, "--recursive")["runs"]] == [
        "sweep/a"
    ]


def test_finish_spares_the_runs_that_are_not_idle(sweep):
    paths = [sweep / "sweep/a", sweep / "sweep/b"]
    assert sweep.run("finish", *paths, "--best", "checkpoint-1", check=False).returncode == 2
    sweep.clock.advance(days=31)
    save_trainer(sweep.remount() / "sweep/a", 3)
    sweep.wait()
    runs = report(sweep, "finish", *paths, "--idle-for", "30d")["runs"]
    assert ["skipped" in run for run in runs] == [True, False]
    assert listing(sweep / "sweep/a") == checkpoints(1, 2, 3)


def test_one_runs_trash_is_emptied_on_request(sweep):
    sweep.run("rm", sweep / "sweep/a", sweep / "sweep/b")
    assert report(sweep, "gc", sweep / "sweep/a")["purge_bytes"] == 0
    purged = report(sweep, "gc", sweep / "sweep/a", "--empty-trash", "--apply")["purge_bytes"]
    assert purged == 2 * total_size(sweep.saved)
    assert sweep.do("undelete", "sweep/a", check=False).returncode == 1
    sweep.do("undelete", "sweep/b")


def test_follow_prints_each_checkpoint_that_becomes_readable(mount, new_node):
    def next_line():
        assert select.select([follower.stdout], [], [], 60)[0]
        return os.path.basename(follower.stdout.readline().decode().strip())

    save_steps(mount, [1, 2])
    box = new_node().mount(read_only=True)
    words = [BINARY, "latest", box / "run", "--follow"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, bufsize=0) as follower:
        try:
            assert next_line() == "checkpoint-2"
            save_torn(mount, 3)
            save_steps(mount, [4, 5])
            assert [next_line(), next_line()] == ["checkpoint-4", "checkpoint-5"]
            box.unmount()
            assert follower.wait(60) == 1 and not follower.stdout.read()
        finally:
            follower.kill()


def test_follow_waits_for_a_run_and_sets_nothing_aside(mount):
    assert (
        "timed out" in mount.do("latest", "run", "--follow", "--timeout", 0.1, check=False).stderr
    )
    save_torn(mount, 1)
    assert not mount.do("latest", "run", "--follow", "--timeout", 0.5, check=False).stdout
    assert listing(mount / "run") == checkpoints(1)


@pytest.mark.both_archives
@pytest.mark.parametrize("name", ["best.pt", "scores.bin.txt"])
def test_a_read_only_mount_notices_an_overwritten_file(mount, new_node, name):
    def overwrite(seed):
        write_files(mount / "run", {name: (data := torch_bytes(MIB + 4 * seed, seed))})
        mount.wait()
        return data

    overwrite(0)
    path = new_node().mount(read_only=True) / "run" / name
    assert path.exists()
    unread = overwrite(1)
    time.sleep(1.1)  # the age of a listing that an open accepts
    assert path.read_bytes() == unread
    newest = overwrite(2)
    eventually(lambda: path.read_bytes() == newest)
