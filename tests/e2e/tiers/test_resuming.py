"""The save that a job needs is kept and chosen, whatever the trainer writes around it."""

import os
import subprocess
import time

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, write_files
from harness.scenes import in_new_process
from harness.system import KIB


def save(node, step, *names):
    files = {name.format(step): torch_bytes(seed=(name, step)) for name in names}
    write_files(node / "run", files)
    node.wait("run")
    return files


def save_directory(node, step, full=True):
    return save(node, step, "step_{}/model.pt", *["step_{}/optimizer.pt"] * full)


@pytest.mark.parametrize("cut", [True, False])
def test_a_step_that_a_resumed_job_reaches_again_is_the_latest(node, cut):
    save_directory(node.mount(keep=2, mirror_every=2), 1)
    in_new_process(lambda: [save_directory(node, n, full=n < 4 or not cut) for n in (2, 3, 4)])
    node.replace()
    assert node.latest("run").name == ("step_2" if cut else "step_4")
    save_directory(node, 3)
    save_directory(node, 4)
    assert node.latest("run").name == "step_4"
    assert node.replace().latest("run").name == "step_4"


@pytest.mark.parametrize("full_steps", [(1, 5), (2, 7), (1, 4, 7)])
def test_saves_of_weights_alone_never_displace_the_last_full_one(node, full_steps):
    node.mount(keep=2, mirror_every=3, settle=0.05)
    for step in range(1, 10):
        save_directory(node, step, full=step in full_steps)
    node.wait("run", archived=True)
    result = node.replace().do("latest", "run")
    assert result.stdout.strip().endswith(f"step_{full_steps[-1]}")
    assert "no optimizer state" in result.stderr


def test_a_run_that_has_stopped_saving_its_optimizer_resumes_from_its_newest(node):
    node.mount(settle=0.05)
    for step in range(1, 6):
        save_directory(node, step, full=step == 1)
    result = node.do("latest", "run")
    assert result.stdout.strip().endswith("step_5")
    assert "the last that has is run/step_1" in result.stderr


@pytest.mark.parametrize(
    "names",
    [
        ("model_step{}.pt", "optim_step{}.pt"),
        ("G_step{}.pt", "D_step{}.pt"),
        ("rank0/step_{}.pt", "rank1/step_{}.pt"),
        ("model/step_{}.pt", "optimizer/step_{}.pt"),
    ],
    ids=lambda names: names[1],
)
def test_a_step_that_lacks_its_usual_sibling_displaces_nothing(node, names):
    node.mount(keep=1, mirror_every=10)
    for step in (1, 2, 3):
        whole = save(node, step, *names)
    assert read_files(node / "run") == whole
    cut = save(node, 4, names[0])
    assert read_files(node / "run") == whole | cut
    result = node.do("latest", "run")
    assert result.stdout.strip().endswith("3.pt") and names[1].format(3) in result.stderr


def test_a_sibling_that_is_saved_less_often_is_not_missed(node):
    node.mount()
    for step in (1, 2, 3):
        save(node, step, "model_step{}.pt", *["ema_step{}.pt"] * (step == 2))
    result = node.do("latest", "run")
    assert result.stdout.strip().endswith("model_step3.pt") and result.stderr == ""


def test_a_pointer_that_is_written_before_the_save_is_no_proof(node):
    def save_after_pointer(step, *names):
        write_files(node / "run", {"latest": f"step_{step}".encode()})
        time.sleep(0.05)  # File times are coarse.
        save(node, step, *names)

    node.mount()
    save_after_pointer(1, "step_{}/a.pt", "step_{}/b.pt")
    in_new_process(lambda: save_after_pointer(2, "step_{}/a.pt"))
    assert node.row("run/step_2")["state"] == "doubtful"
    assert node.latest("run").name == "step_1"


def test_a_file_that_was_opened_and_never_written_raises_a_doubt(node):
    files = {"model.pt": torch_bytes(), "state.json": b"{}", "errors.log": b"one"}
    write_files(node.mount() / "run/step_1", files)
    node.wait("run")
    write_files(node / "run/step_2", files | {"errors.log": b""})
    node.wait("run")
    in_new_process(lambda: write_files(node / "run/step_3", files | {"state.json": b""}))
    assert node.latest("run").name == "step_2"
    assert "state.json has 0 B" in node.row("run/step_3")["why"]


def test_a_file_that_shrinks_at_every_save_stops_raising_doubts(node):
    node.mount(settle=0.05)
    for step in range(1, 5):
        write_files(node / f"run/step_{step}", {"model.pkl": noise((200 - 10 * step) * KIB)})
        node.wait("run")
    assert [row["state"] for row in node.ls("run")] == ["sealed"] * 4


def test_a_trainer_can_remove_a_dropped_save_through_a_shell(node):
    node.mount(keep=1, mirror_every=10)
    for step in (1, 2):
        save_directory(node, step)
    assert os.listdir(node / "run") == ["step_2"]
    subprocess.run("rm -r step_1 && true", shell=True, cwd=node / "run", check=True)
    assert not (node / "run/step_1").exists()
