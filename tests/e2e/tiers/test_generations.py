"""Torn saves, and saves over a name that is already taken."""

import shutil

import pytest

from harness.checkpoints import read_files, save_trainer, torch_bytes, trainer_files, write_files
from harness.scenes import (
    LARGE,
    TRICKLE,
    await_upload_start,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    save_torn,
    tiers_by_step,
)
from harness.system import KIB, eventually


@pytest.mark.parametrize("trigger", ["latest", "remount", "crash"])
def test_a_torn_save_is_set_aside_and_undelete_brings_it_back(mount, archive, trigger):
    save_steps(mount, [1])
    torn = save_torn(mount, 2)
    assert listing(mount / "run") == checkpoints(1, 2)
    if trigger == "latest":
        assert mount.latest("run") == mount / "run/checkpoint-1"
    else:
        if trigger == "crash":
            mount.kill()
        mount.remount()
    assert listing(mount / "run") == checkpoints(1)
    assert mount.row("run/checkpoint-2")["state"] == "torn"
    assert archive.names("run") == checkpoints(1)
    mount.do("undelete", "run/checkpoint-2")
    assert read_files(mount / "run/checkpoint-2") == torn


def test_a_step_that_was_set_aside_can_be_saved_again(mount, archive):
    save_steps(mount, [1])
    save_torn(mount, 2)
    saved = save_steps(mount.remount(), [2])
    assert mount.latest("run") == mount / "run/checkpoint-2"
    assert archive.files("run/checkpoint-2") == saved[2]


def test_a_writer_that_was_only_slow_completes_its_save(mount, archive):
    written = save_torn(mount, 1)
    files = trainer_files(1)
    write_files(mount / "run/checkpoint-1", {n: d for n, d in files.items() if n not in written})
    mount.wait("run")
    assert archive.files("run/checkpoint-1") == files


def test_latest_leaves_a_save_in_progress_alone(mount):
    save_steps(mount, [1])
    (mount / "run/checkpoint-2").mkdir()
    with open(mount / "run/checkpoint-2/model.safetensors", "wb"):
        assert mount.latest("run") == mount / "run/checkpoint-1"
        assert listing(mount / "run") == checkpoints(1, 2)
        assert mount.row("run/checkpoint-2")["state"] == "writing"


def test_latest_fails_for_a_run_with_only_a_torn_save(mount):
    save_torn(mount, 1)
    result = mount.do("latest", "run", check=False)
    assert (result.returncode, result.stdout) == (1, "")


@pytest.mark.both_archives
@pytest.mark.both_data_paths
def test_a_fixed_name_holds_its_newest_generation_at_its_own_path(mount, archive):
    for generation in range(3):
        files = write_files(mount / "run", {"last.ckpt": torch_bytes(seed=generation)})
        mount.wait("run")
        assert archive.files("run") == files
    assert read_files(mount.replace() / "run") == files


@pytest.mark.both_archives
def test_a_step_saved_again_keeps_its_place_and_loses_its_stale_files(mount, archive):
    write_files(mount / "run/checkpoint-1", {"stale.txt": b"stale"} | trainer_files(1))
    save_steps(mount, [2])
    (mount / "run/checkpoint-1/stale.txt").unlink()
    files = save_trainer(mount / "run", 1, seed="again")
    mount.wait("run")
    assert list(tiers_by_step(mount)) == [1, 2]
    assert archive.files("run/checkpoint-1") == files
    assert read_files(mount.replace() / "run/checkpoint-1") == files


@pytest.mark.both_data_paths
@pytest.mark.parametrize("tier", ["local", "both", "archive"])
def test_a_torn_overwrite_gives_way_to_the_previous_generation(node, tier):
    saved = save_steps(node.mount(mirror_every=10 if tier == "local" else 1), [1])
    if tier == "archive":
        node.do("evict", "run")
    cut = trainer_files(1, seed="again")["model.safetensors"][: 100 * KIB]
    write_files(node / "run/checkpoint-1", {"config.json": b"{}", "model.safetensors": cut})
    node.kill()
    assert read_files(node.remount() / "run/checkpoint-1") == saved[1]
    assert node.latest("run") == node / "run/checkpoint-1"


def test_an_overwrite_stopped_between_two_files_is_never_archived_as_a_mix(mount, new_node):
    saved = save_steps(mount, [1])
    started = dict(list(trainer_files(1, seed="again").items())[:2])
    write_files(mount / "run/checkpoint-1", started)
    mount.wait("run")
    assert read_files(new_node().mount() / "run/checkpoint-1") == saved[1]


@pytest.mark.both_archives
def test_other_nodes_see_the_old_generation_until_the_new_one_commits(node, new_node):
    saved = save_steps(node.mount(), [1])
    save_trainer(node.remount(max_bandwidth=TRICKLE) / "run", 1, LARGE, seed="again")
    await_upload_start(node, "run/checkpoint-1")
    eventually(lambda: node.transferred("uploaded") > 16 * KIB)
    node.lose()
    assert node.archive.files("run/checkpoint-1") == saved[1]
    assert read_files(new_node().mount() / "run/checkpoint-1") == saved[1]


def test_overwriting_during_an_upload_archives_the_new_generation(node, archive):
    save_sealed(node.mount(max_bandwidth="4M"), 1, LARGE)
    await_upload_start(node, "run/checkpoint-1")
    files = save_trainer(node / "run", 1, seed="again")
    node.wait("run")
    assert archive.files("run/checkpoint-1") == files
    node.do("verify", "run")


def test_removing_a_step_and_saving_it_again_at_once(mount, archive):
    save_steps(mount, [1])
    shutil.rmtree(mount / "run/checkpoint-1")
    files = save_trainer(mount / "run", 1, seed="again")
    mount.wait("run")
    assert archive.files("run/checkpoint-1") == files
    assert read_files(mount.replace() / "run/checkpoint-1") == files


def test_a_save_with_no_marker_stopped_halfway_over_an_old_one_is_torn(mount, archive):
    old = {name: torch_bytes(seed=name) for name in ("model.pt", "optim.pt")}
    write_files(mount / "run/step-5", old)
    mount.wait("run")
    write_files(mount / "run/step-5", {"model.pt": torch_bytes(seed="again")})
    mount.await_state("run/step-5", "torn")
    assert read_files(mount.latest("run")) == old == archive.files("run/step-5")
