"""Making room ahead of time, under --cache-size and on a small real disk."""

import errno
import shutil
from contextlib import closing

import pytest

from harness.checkpoints import read_files, save_trainer
from harness.crashes import LoopDisk
from harness.faults import fill
from harness.scenes import (
    LARGE,
    TRICKLE,
    checkpoints,
    du,
    listing,
    save_sealed,
    save_steps,
    save_torn,
    tiers_by_step,
)
from harness.system import MIB, eventually


@pytest.fixture
def small_disk(scratch):
    """An ext4 filesystem with room for five LARGE checkpoints."""
    with closing(LoopDisk(scratch, "52M", "-N", 2048)) as disk:
        yield disk.path


@pytest.fixture
def small_node(small_disk, new_node):
    node = new_node()
    node.cache = small_disk / "cache"
    return node


def await_usage_under(node, limit):
    eventually(lambda: du(node.cache / "tree") <= limit, f"usage is under {limit}")


def test_cache_size_evicts_the_oldest_before_keep_would(node):
    saved = save_steps(node.mount(keep=10, cache_size="30M"), range(1, 7), LARGE)
    await_usage_under(node, 30 * MIB)
    tiers = tiers_by_step(node)
    assert (tiers[1], tiers[6]) == ("archive", "both")
    assert node.status()["space"]["limit_bytes"] >= 30 * 10**6
    for step, files in saved.items():
        assert read_files(node / f"run/checkpoint-{step}") == files
    await_usage_under(node, 30 * MIB)


def test_a_kept_checkpoint_is_mirrored_before_it_gives_way(node):
    saved = save_steps(node.mount(keep=10, mirror_every=100, cache_size="30M"), range(1, 6), LARGE)
    await_usage_under(node, 30 * MIB)
    assert listing(node / "run") == checkpoints(*saved)
    assert node.archive.files("run/checkpoint-1") == saved[1]


def test_fetched_data_gives_way_before_kept_checkpoints(node):
    save_steps(node.mount(keep=2, cache_size="40M"), range(1, 7), LARGE)
    for step in range(1, 5):
        read_files(node / f"run/checkpoint-{step}")
    await_usage_under(node, 40 * MIB)
    tiers = tiers_by_step(node)
    assert (tiers[5], tiers[6]) == ("both", "both")


def test_a_superseded_torn_save_gives_way_before_a_good_one(node):
    node.mount(keep=10, cache_size="30M")
    save_torn(node, 1)
    save_steps(node, range(2, 6), LARGE)
    await_usage_under(node, 30 * MIB)
    assert tiers_by_step(node)[2] == "archive"
    assert node.row("run/checkpoint-1") == {}


@pytest.mark.root
@pytest.mark.both_data_paths
def test_a_small_disk_takes_any_number_of_saves(small_node):
    saved = save_steps(small_node.mount(keep=20), range(1, 10), LARGE)
    assert shutil.disk_usage(small_node.path).total < 64 * MIB
    for step, files in saved.items():
        assert small_node.archive.files(f"run/checkpoint-{step}") == files


@pytest.mark.root
@pytest.mark.both_data_paths
def test_a_full_disk_fails_the_save_and_loses_no_checkpoint(small_node):
    node = small_node.mount(keep=1, max_bandwidth=TRICKLE)
    saved = {}
    with pytest.raises(OSError) as failure:
        for step in range(1, 10):
            saved[step] = save_sealed(node, step, LARGE)
    assert failure.value.errno == errno.ENOSPC
    assert len(saved) >= 3
    for step, files in saved.items():
        assert read_files(node / f"run/checkpoint-{step}") == files

    node.kill()
    fill(node.cache.parent)
    node.remount(max_bandwidth=None).wait("run")
    for step, files in saved.items():
        assert node.archive.files(f"run/checkpoint-{step}") == files
    assert save_trainer(node / "run", 20, LARGE) == read_files(node / "run/checkpoint-20")


@pytest.mark.root
def test_when_full_skip_drops_waiting_checkpoints_so_that_saves_go_on(small_node):
    node = small_node.mount(keep=1, max_bandwidth=TRICKLE, when_full="skip")
    for step in range(1, 10):
        files = save_sealed(node, step, LARGE)
        eventually(lambda: shutil.disk_usage(node.path).free > 1.2 * LARGE, "room is made")
    assert read_files(node / "run/checkpoint-9") == files
    assert len(listing(node / "run")) < 6
    node.kill()
