"""Files and links that name a checkpoint."""

import os

import pytest

from harness.checkpoints import read_files, torch_bytes, write_files
from harness.scenes import checkpoints, listing, save_steps


def save_deepspeed(run, step):
    write_files(
        run,
        {
            f"global_step{step}/mp_rank_00_model_states.pt": torch_bytes(seed=step),
            f"global_step{step}/zero_pp_rank_0_mp_rank_00_optim_states.pt": torch_bytes(seed=-step),
            "latest": f"global_step{step}".encode(),
        },
    )


@pytest.mark.both_archives
def test_a_recovered_pointer_names_the_newest_visible_checkpoint(node):
    node.mount(mirror_every=2)
    for step in (1, 2, 3):
        save_deepspeed(node / "run", step)
        node.wait("run")
    assert (node / "run/latest").read_text() == "global_step3"
    assert listing(node.replace() / "run") == {"global_step2", "latest"}
    assert (node / "run/latest").read_text() == "global_step2"


def test_a_recovered_link_names_the_newest_visible_checkpoint(node):
    node.mount(mirror_every=2)
    link = node / "run/last.ckpt"
    for step in (1, 2, 3):
        write_files(node / "run", {f"epoch=0-step={step}.ckpt": torch_bytes(seed=step)})
        link.unlink(missing_ok=True)
        link.symlink_to(f"epoch=0-step={step}.ckpt")
        node.wait("run")
    node.replace()
    assert os.readlink(link) == "epoch=0-step=2.ckpt"
    assert link.read_bytes() == torch_bytes(seed=2)


@pytest.mark.both_archives
def test_a_pointer_written_after_the_commit_is_recovered(mount):
    save_steps(mount, [1])
    (mount / "run/latest").write_text("checkpoint-1\n")
    mount.wait("run")
    assert (mount.replace() / "run/latest").read_text() == "checkpoint-1\n"


@pytest.mark.parametrize("style", ["relative", "absolute"])
def test_the_target_of_a_link_is_mirrored_instead_of_dropped(node, style):
    saved = save_steps(node.mount(keep=1, mirror_every=10), [1])
    target = "checkpoint-1" if style == "relative" else node / "run/checkpoint-1"
    (node / "run/best").symlink_to(target)
    save_steps(node, [2, 3])
    assert listing(node / "run") == checkpoints(1, 3) | {"best"}
    assert read_files((node.replace() / "run/best").resolve()) == saved[1]


def test_setting_a_torn_save_aside_turns_the_pointer_back(mount):
    save_deepspeed(mount / "run", 1)
    mount.wait("run")
    cut = torch_bytes()[:1000]
    write_files(
        mount / "run", {"global_step2/mp_rank_00_model_states.pt": cut, "latest": b"global_step2"}
    )
    mount.kill()
    assert listing(mount.remount() / "run") == {"global_step1", "latest"}
    assert (mount / "run/latest").read_text() == "global_step1"
