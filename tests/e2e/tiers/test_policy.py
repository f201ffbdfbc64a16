"""Which checkpoints are kept, mirrored, evicted and dropped, and the commands that change that."""

import os
import signal

import pytest

from harness.checkpoints import (
    read_files,
    safetensors_bytes,
    save_trainer,
    torch_bytes,
    total_size,
    trainer_files,
    write_files,
)
from harness.scenes import (
    LARGE,
    OVERHEAD,
    TRICKLE,
    await_upload_start,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    tiers_by_step,
    tool,
)
from harness.system import MIB, eventually


@pytest.mark.both_archives
def test_by_default_all_are_mirrored_and_three_stay_local(mount, archive):
    saved = save_steps(mount, range(1, 6))
    assert tiers_by_step(mount) == {1: "archive", 2: "archive", 3: "both", 4: "both", 5: "both"}
    for step, files in saved.items():
        assert archive.files(f"run/checkpoint-{step}") == files
        assert read_files(mount / f"run/checkpoint-{step}") == files


@pytest.mark.both_data_paths
def test_every_nth_is_mirrored_and_the_rest_are_dropped_with_a_log_line(node, archive):
    save_steps(node.mount(keep=2, mirror_every=3), range(1, 8))
    assert tiers_by_step(node) == {3: "archive", 6: "both", 7: "local"}
    assert listing(node / "run") == checkpoints(3, 6, 7)
    assert archive.names("run") == checkpoints(3, 6)
    for name in checkpoints(1, 2, 4, 5):
        assert f"run/{name}" in node.log()


def test_saves_faster_than_the_settle_time_are_counted_in_order(node):
    node.mount(keep=1, mirror_every=2, settle=1)
    for step in range(1, 7):
        save_trainer(node / "run", step)
    node.wait("run")
    assert tiers_by_step(node) == {2: "archive", 4: "archive", 6: "both"}


def test_a_series_is_ordered_by_saving_not_by_step(node):
    save_steps(node.mount(keep=1), [900, 1000, 5])
    assert list(tiers_by_step(node).items()) == [(900, "archive"), (1000, "archive"), (5, "both")]
    assert node.latest("run") == node / "run/checkpoint-5"
    assert node.replace().latest("run") == node / "run/checkpoint-5"


def test_each_run_has_its_own_count(node):
    node.mount(keep=1, mirror_every=2)
    for step in (1, 2, 3):
        save_trainer(node / "a", step)
        save_trainer(node / "b", step)
        node.wait()
    assert node.tiers("a") == {"checkpoint-2": "archive", "checkpoint-3": "local"}
    assert node.tiers("b") == node.tiers("a")


def test_sibling_series_are_due_together(node, archive):
    node.mount(keep=1, mirror_every=2)
    write_files(node / "run", {"model_step1.pt": torch_bytes()})
    node.wait("run")
    write_files(node / "run", {"model_step2.pt": torch_bytes(), "optim_step2.pt": torch_bytes()})
    node.wait("run")
    assert archive.names("run") == {"model_step2.pt", "optim_step2.pt"}


def test_the_count_survives_a_crash(node, archive):
    save_steps(node.mount(mirror_every=3), [1, 2])
    node.kill()
    save_steps(node.remount(), [3, 4])
    assert archive.names("run") == checkpoints(3)


def test_unnumbered_saves_are_always_mirrored_and_never_dropped(node, archive):
    node.mount(keep=1, mirror_every=10)
    files = {f"seed-{i}/model.pt": torch_bytes(seed=i) for i in range(3)}
    files |= {f"layer_{i}.pt": torch_bytes(seed=-i) for i in range(3)}
    files["final/model.safetensors"] = safetensors_bytes()
    write_files(node / "run", files)
    node.wait("run")
    assert archive.files("run") == files
    assert read_files(node / "run") == files


def test_a_due_checkpoint_stays_until_it_is_archived(node, archive):
    node.mount(keep=1, max_bandwidth=TRICKLE)
    saved = {step: save_sealed(node, step, LARGE) for step in (1, 2, 3)}
    assert tiers_by_step(node) == {1: "local", 2: "local", 3: "local"}
    assert node.status()["at_risk"]["checkpoints"] == 3
    node.kill()
    node.remount(max_bandwidth=None).wait("run")
    assert tiers_by_step(node) == {1: "archive", 2: "archive", 3: "both"}
    for step, files in saved.items():
        assert archive.files(f"run/checkpoint-{step}") == files


def test_a_started_upload_finishes_and_then_the_newest_goes_first(node):
    node.mount(max_bandwidth="2M")
    save_sealed(node, 1, 12 * MIB)
    await_upload_start(node, "run/checkpoint-1")
    save_sealed(node, 2, 6 * MIB)
    save_sealed(node, 3, 6 * MIB)
    eventually(lambda: tiers_by_step(node) == {1: "both", 2: "local", 3: "both"})
    node.kill()


def test_a_pinned_checkpoint_is_mirrored_instead_of_dropped(node, archive):
    saved = save_steps(node.mount(keep=1, mirror_every=10), [1])
    node.do("pin", "run/checkpoint-1")
    node.kill()
    save_steps(node.remount(), [2, 3])
    assert listing(node / "run") == checkpoints(1, 3)
    assert node.row("run/checkpoint-1")["pinned"]
    assert archive.files("run/checkpoint-1") == saved[1]


def test_unpin_returns_a_checkpoint_to_the_policy(node):
    save_steps(node.mount(keep=1), [1])
    node.do("pin", "run/checkpoint-1")
    node.do("unpin", "run/checkpoint-1")
    save_steps(node, [2])
    assert not node.row("run/checkpoint-1")["pinned"]
    assert tiers_by_step(node) == {1: "archive", 2: "both"}


def test_the_best_is_mirrored_instead_of_dropped(node, archive):
    node.mount(keep=1, mirror_every=10)
    for step in range(1, 5):
        save_trainer(node / "run", step, best=node / "run/checkpoint-1")
        node.wait("run")
    assert listing(node / "run") == checkpoints(1, 4)
    assert archive.names("run") == checkpoints(1)
    assert "best" in node.row("run/checkpoint-1")["why"]


def test_mirror_archives_all_that_is_named(node, archive):
    save_steps(node.mount(mirror_every=10), [1, 2, 3])
    node.do("mirror", "run/checkpoint-2")
    assert archive.names("run") == checkpoints(2)
    node.do("mirror", "run")
    assert archive.names("run") == checkpoints(1, 2, 3)


def test_wait_archived_makes_only_the_newest_due(node, archive):
    save_steps(node.mount(mirror_every=10), [1, 2])
    node.wait("run", archived=True)
    assert archive.names("run") == checkpoints(2)


def test_evict_mirrors_first_and_fetch_brings_back(node, archive):
    files = save_steps(node.mount(mirror_every=10), [1], LARGE)[1]
    node.do("evict", "run/checkpoint-1")
    assert tiers_by_step(node) == {1: "archive"}
    assert node.row("run/checkpoint-1")["local_bytes"] < OVERHEAD
    assert archive.files("run/checkpoint-1") == files

    node.do("fetch", "run/checkpoint-1")
    assert tiers_by_step(node) == {1: "both"}
    assert node.row("run/checkpoint-1")["local_bytes"] >= total_size(files)
    archive.delete("run/checkpoint-1/model.safetensors")
    assert read_files(node / "run/checkpoint-1") == files


@pytest.mark.both_archives
def test_eviction_never_discards_the_only_copy(mount, archive):
    files = save_steps(mount, [1])[1]
    archive.delete("run/checkpoint-1/model.safetensors")
    mount.do("evict", "run/checkpoint-1", check=False)
    assert read_files(mount / "run/checkpoint-1") == files


@pytest.mark.both_data_paths
def test_an_open_file_outlives_being_dropped_or_evicted(node):
    saved = save_steps(node.mount(keep=2, mirror_every=2), [1, 2])
    with (
        open(node / "run/checkpoint-1/model.safetensors", "rb") as dropped,
        open(node / "run/checkpoint-2/model.safetensors", "rb") as evicted,
    ):
        save_steps(node, [3, 4])
        assert tiers_by_step(node) == {2: "archive", 3: "local", 4: "both"}
        assert dropped.read() == saved[1]["model.safetensors"]
        assert evicted.read() == saved[2]["model.safetensors"]


def test_a_directory_with_no_tensor_data_is_never_dropped(node, archive):
    node.mount(keep=1, mirror_every=10)
    files = {f"step-{i}/samples.txt": b"text %d" % i for i in range(3)}
    write_files(node / "run", files)
    node.wait("run")
    assert read_files(node / "run") == files
    assert archive.files("run") == files


@pytest.mark.parametrize("how", ["fusermount3", "SIGTERM"])
def test_the_daemon_drains_however_it_is_stopped(node, archive, how):
    save_steps(node.mount(mirror_every=10), [1])
    save_trainer(node / "run", 2)
    if how == "SIGTERM":
        os.kill(node.pid, signal.SIGTERM)
    else:
        tool("fusermount3", "-u", node.path)
    node.await_exit()
    assert archive.names("run") == checkpoints(2)
    assert archive.files("run/checkpoint-2") == trainer_files(2)
