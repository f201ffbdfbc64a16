"""A save is whole, dropped or resumed from only on evidence, whatever framework wrote it."""

import os
import re
import shutil
import subprocess
import time

import pytest

from harness.checkpoints import (
    noise,
    read_files,
    safetensors_bytes,
    save_trainer,
    torch_bytes,
    write_files,
)
from harness.scenes import in_new_process, listing, save_steps, save_torn
from harness.system import KIB, MIB, REPOSITORY, eventually

REAL = REPOSITORY / "tests/unit/formats/real"
HOUR = 3600


def unlisted(step, parts=("policy", "value")):
    """A layout that is in no table, and has no marker."""
    return {f"{part}/net.pt": torch_bytes(seed=(step, part)) for part in parts}


def train(node, steps, cut=None):
    """One trainer saves these steps, and is then killed halfway through the step `cut`."""

    def run():
        for step in steps:
            write_files(node / f"run/step_{step}", unlisted(step))
            node.wait("run")
        if cut:
            write_files(node / f"run/step_{cut}", unlisted(cut, ["policy"]))

    in_new_process(run)
    node.wait("run")


def names(*steps):
    return {f"step_{step}" for step in steps}


def test_a_save_with_fewer_files_is_doubtful_and_displaces_nothing(node):
    train(node.mount(keep=1, mirror_every=100), [1, 2, 3], cut=4)
    row = node.row("run/step_4")
    assert row["state"] == "doubtful" and "lacks value/net.pt" in row["why"]
    assert listing(node / "run") == names(3, 4)
    assert node.status()["doubtful"] == 1
    assert "step_4 is doubtful" in node.do("wait", "run", "--archived").stderr

    node.replace()
    result = node.do("latest", "run")
    assert result.stdout.strip().endswith("step_3")
    assert "step_4 is doubtful" in result.stderr and "value/net.pt" in result.stderr
    assert read_files(node / "run/step_4") == unlisted(4, ["policy"])


def test_a_trainer_that_is_killed_at_the_same_file_each_time_clears_no_doubt(node):
    train(node.mount(keep=1, mirror_every=100), [1])
    for step in (2, 3):
        train(node, [], cut=step)
    assert node.latest("run").name == "step_1"
    train(node, [4])
    assert node.latest("run").name == "step_4"
    assert node.row("run/step_3")["state"] == "doubtful"


def test_the_archive_is_evidence_for_the_first_save_on_a_new_node(node):
    train(node.mount(), [1])
    train(node.replace(), [], cut=2)
    assert node.latest("run").name == "step_1"


def test_a_later_save_by_the_same_writer_clears_the_doubt(node):
    train(node.mount(), [1])
    for step in (2, 3):
        write_files(node / f"run/step_{step}", unlisted(step, ["policy"]))
        node.wait("run")
        assert node.latest("run").name == ("step_1" if step == 2 else "step_3")
    node.replace()
    assert [row["state"] for row in node.ls("run")] == ["sealed"] * 3


@pytest.mark.parametrize("proof", ["the rest", "a pointer", "a pin"])
def test_proof_that_comes_later_clears_the_doubt(node, proof):
    train(node.mount(), [1], cut=2)
    if proof == "the rest":
        write_files(node / "run/step_2", unlisted(2, ["value"]))
    elif proof == "a pointer":
        (node / "run/latest").write_text("step_2")
    else:
        node.do("pin", "run/step_2")
    node.wait("run")
    assert node.replace().latest("run").name == "step_2"


def test_a_file_with_no_check_that_is_shorter_than_before_is_doubtful(node):
    node.mount()
    for step, size in ((1, 900 * KIB), (2, 600 * KIB)):
        write_files(node / "run", {f"ckpt_{step}.msgpack": noise(size, step)})
        node.wait("run")
    assert "had 900.0 KiB in ckpt_1.msgpack" in node.row("run/ckpt_2.msgpack")["why"]
    assert node.latest("run").name == "ckpt_1.msgpack"


def test_a_doubtful_save_does_not_let_rotation_empty_the_archive(node, new_node):
    train(node.mount(), [1], cut=2)
    shutil.rmtree(node / "run/step_1")
    node.wait("run")
    assert new_node().mount().latest("run").name == "step_1"


def test_finish_passes_over_a_doubtful_save_and_leaves_it(node):
    def save(step, *files):
        write_files(node / f"run/step_{step}", {name: torch_bytes(seed=step) for name in files})

    node.mount()
    in_new_process(lambda: save(1, "model.pt", "optimizer.pt"))
    node.wait("run")
    in_new_process(lambda: save(2, "model.pt"))
    node.wait("run")
    assert "step_2 is doubtful" in node.do("finish", "run", "--force").stderr
    assert '"step_1"' in (node / "run/weights/finish.json").read_text()
    assert listing(node / "run") == {"step_2", "weights"}


def test_wait_archived_warns_if_the_newest_save_is_torn(node):
    save_steps(node.mount(), [1])
    assert node.do("wait", "run", "--archived").stderr == ""
    save_torn(node, 2)
    assert "checkpoint-2 is torn" in node.do("wait", "run", "--archived").stderr


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("global_step5", [f"zero_pp_rank_{r}_mp_rank_00_optim_states.pt" for r in (2, 3)]),
        ("iter_0000005", [f"mp_rank_0{rank}/model_optim_rng.pt" for rank in (2, 3)]),
        ("step-5", [f"model_world_size_4_rank_{rank}.pt" for rank in (0, 1)]),
        ("step-5", ["shard-00002-model-00001-of-00001.safetensors"]),
    ],
    ids=["deepspeed", "megatron", "stated size", "hugging face writer"],
)
def test_wait_archived_names_join_for_one_part_of_several(node, name, files):
    data = {".pt": torch_bytes(), ".safetensors": safetensors_bytes()}
    write_files(
        node.mount() / "run" / name, {file: data[os.path.splitext(file)[1]] for file in files}
    )
    result = node.do("wait", "run", "--archived", check=False)
    assert result.returncode == 1 and "`ckptfs join`" in result.stderr
    assert node.do("latest", "run", check=False).returncode == 1


@pytest.mark.parametrize("best", ["best_checkpoint_{}_acc=0.{}.pt", "checkpoint_{}_loss=0.{}5.pt"])
def test_names_that_someone_else_ranks_are_never_dropped(node, best):
    node.mount(keep=1, mirror_every=100)
    for step in (1, 2, 3):
        write_files(node / "run", {best.format(step, 10 - step): torch_bytes(seed=step)})
        node.wait("run")
    assert best.format(1, 9) in listing(node.replace() / "run")


def remove_known_files(path):
    for name in unlisted(0):
        (path / name).unlink()
        (path / name).parent.rmdir()
    path.rmdir()


def exists_for_a_stranger(path):
    """Asks a process that is no child of this one."""
    command = ["setsid", "--fork", "sh", "-c", 'read go; test -e "$0"; echo $?', path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.wait()
        return int(process.communicate(b"go\n")[0]) == 0


@pytest.mark.both_data_paths
@pytest.mark.parametrize("remove", [shutil.rmtree, remove_known_files, os.remove])
def test_a_trainer_can_remove_a_save_that_was_dropped(node, remove):
    run = node.mount(keep=1, mirror_every=100) / "run"
    run.mkdir()
    paths = [run / (f"ckpt_{n}.pt" if remove is os.remove else f"step_{n}") for n in (1, 2)]
    for path in paths:
        if remove is os.remove:
            path.write_bytes(torch_bytes())
        else:
            write_files(path, unlisted(0))
        node.wait("run")
    assert listing(run) == {paths[1].name}
    assert paths[0].exists()
    assert not exists_for_a_stranger(paths[0])
    with pytest.raises(FileNotFoundError):
        (paths[0] if remove is os.remove else paths[0] / "policy/net.pt").read_bytes()

    remove(paths[0])
    assert not paths[0].exists()
    with pytest.raises(FileNotFoundError):
        remove(paths[0])


def test_a_trainer_can_save_again_under_a_name_that_was_dropped(node):
    node.mount(keep=1, mirror_every=100)
    for step in (1, 2, 1):
        files = {f"step_{step}/{name}": data for name, data in unlisted(step).items()}
        write_files(node / "run", files)
        write_files(node / "flat", {f"ckpt_{step}.pt": torch_bytes(seed=step)})
        node.wait()
    assert read_files(node.latest("run")) == unlisted(1)
    assert node.latest("flat").read_bytes() == torch_bytes(seed=1)


def test_checkpoints_that_are_moved_in_are_all_kept_and_keep_their_order(node, scratch):
    steps = range(500, 4001, 500)
    for step in steps:
        save_trainer(scratch / "old", step)
        for path in (scratch / f"old/checkpoint-{step}").iterdir():
            os.utime(path, (0, time.time() - 5 * HOUR + step))
    (node.mount(keep=2, mirror_every=5) / "run").mkdir()
    subprocess.run(["mv", *sorted((scratch / "old").iterdir()), node / "run"], check=True)
    node.wait("run")
    assert [row["step"] for row in node.replace().ls("run")] == list(steps)
    assert node.latest("run").name == "checkpoint-4000"


@pytest.mark.parametrize("together", [True, False], ids=["in a batch", "by the trainer"])
def test_fresh_saves_that_are_moved_in_are_kept_only_if_they_come_together(node, scratch, together):
    (node.mount(keep=1, mirror_every=10) / "run").mkdir()
    for batch in [(1, 2, 3)] if together else [(1,), (2,), (3,)]:
        files = write_files(scratch, {f"ckpt_{step}.pt": torch_bytes(seed=step) for step in batch})
        time.sleep(0.05)  # File times are coarse.
        for name in files:
            shutil.move(scratch / name, node / "run")
            node.wait("run")
    assert [row["step"] for row in node.ls("run")] == ([1, 2, 3] if together else [3])


def test_directories_of_metrics_between_saves_are_no_checkpoints(node):
    whole = {"metrics.json": b"{}", "net.pt": torch_bytes()}
    write_files(node.mount(keep=1, mirror_every=10) / "run/step_1", whole)
    node.wait("run")
    for step in (2, 3, 4):
        write_files(node / f"run/step_{step}", {"metrics.json": b"{}"})
        node.wait("run")
    assert [row["step"] for row in node.ls("run")] == [1]
    assert node.latest("run").name == "step_1"
    assert node.archive.files("run/step_4") == {"metrics.json": b"{}"}


def test_ranks_that_never_write_need_only_one_pin(node):
    def save(step):
        files = {f"net_rank{rank}.pt": torch_bytes(seed=step) for rank in (0, 4)}
        write_files(node / f"run/step_{step}", files)
        node.wait("run")
        return node.row(f"run/step_{step}")["state"]

    node.mount()
    assert save(1) == "doubtful"
    node.do("pin", "run/step_1")
    assert save(2) == "sealed"


def test_a_lone_file_that_is_overwritten_is_the_latest(node):
    for seed in (1, 2):
        write_files(node.remount() / "run", {"ckpt.pt": torch_bytes(seed=seed)})
        write_files(node / "run", {"best.pt": torch_bytes(seed=0)})
    node.wait("run")
    assert node.replace().latest("run") == node / "run/ckpt.pt"


@pytest.mark.parametrize(("seed", "latest"), [(1, "checkpoint-1.pth.tar"), (2, "last.pth.tar")])
def test_last_is_the_latest_only_if_it_is_further_on(node, seed, latest):
    write_files(node.mount() / "run", {"checkpoint-1.pth.tar": torch_bytes(seed=1)})
    node.wait("run")
    write_files(node / "run", {"last.pth.tar": torch_bytes(seed=seed)})
    node.wait("run")
    assert node.latest("run").name == node.replace().latest("run").name == latest


def test_a_copy_of_an_older_step_is_not_the_latest(node):
    run = node.mount() / "run"
    for step in (100, 200, 300):
        write_files(run, {f"ckpt_{step}.pt": torch_bytes(seed=step)})
    node.wait("run")
    shutil.copy(run / "ckpt_100.pt", run / "best_ckpt_100.pt")
    node.wait("run")
    assert node.latest("run").name == node.replace().latest("run").name == "ckpt_300.pt"


@pytest.mark.parametrize("name", ["ckpt_3.pt", "export_step3.pt", "last.pt"])
def test_weights_alone_are_not_the_latest_in_a_run_that_saves_its_optimizer(node, name):
    for step in (1, 2):
        write_files(
            node.remount() / "run", {f"ckpt_{step}.pt": (REAL / "resumable.pt").read_bytes()}
        )
    write_files(node.remount() / "run", {name: (REAL / "stripped.pt").read_bytes()})
    node.wait("run")
    result = node.replace().do("latest", "run")
    assert result.stdout.strip().endswith("ckpt_2.pt")
    assert f"{name} is newer, but has no optimizer state" in result.stderr


def test_the_model_is_the_latest_where_its_optimizer_has_a_file_of_its_own(node):
    node.mount()
    for name in ("model_step5.pt", "optim_step5.pt"):
        write_files(node / "run", {name: torch_bytes(seed=name)})
        node.wait("run")
    assert node.latest("run").name == "model_step5.pt"


@pytest.mark.parametrize(("pointer", "latest"), [("latest", 1), ("best", 2), ("for-eval", 2)])
def test_only_a_pointer_to_the_latest_outranks_times(node, pointer, latest):
    save_steps(node.mount(), [1, 2])
    (node / "run" / pointer).symlink_to("checkpoint-1")
    node.wait("run")
    assert node.replace().latest("run").name == f"checkpoint-{latest}"


@pytest.mark.parametrize("pause", [0, 0.3])
def test_the_temporary_name_of_a_pointer_is_not_archived(node, pause):
    for step in (1, 2):
        save_steps(node.remount(settle=0.5), [step])
        (node / "run/LATEST.tmp").symlink_to(f"checkpoint-{step}")
        time.sleep(pause)
        (node / "run/LATEST.tmp").rename(node / "run/LATEST")
        node.wait("run", archived=True)
        node.replace()
        assert {name for name in listing(node / "run") if "LATEST" in name} == {"LATEST"}
        assert os.readlink(node / "run/LATEST") == f"checkpoint-{step}"


def test_latest_leaves_no_directory_of_a_cut_save_behind(node):
    whole = {"config.json": b"{}", "net.pt": torch_bytes()}
    write_files(node.mount() / "run/step_1", whole)
    node.wait("run")
    write_files(node / "run/step_2", {"config.json": b"{}"})
    write_files(node / "run/step_3", {"samples.png": b"not of a save"})
    write_files(node / "run/last", {"model.safetensors": safetensors_bytes()[:999]})
    assert node.latest("run").name == "step_1"
    assert listing(node / "run") == names(1, 3)


@pytest.mark.parametrize("name", ["model_{}.pt", "round-{}/net.pt", "state-{}.dat"])
def test_a_series_that_is_not_recognised_gets_a_pattern_that_works(node, name):
    node.mount()
    for step in (100, 200, 300):
        write_files(node / "run", {name.format(step): torch_bytes(2 * MIB, step)})
    node.wait("run")
    pattern = re.search(r"--pattern '(.*)'", node.do("ls", "run").stderr)[1]
    eventually(lambda: node.log().count("--pattern") == 1)

    write_files(node.remount(pattern=pattern) / "again", {name.format(400): torch_bytes()})
    node.wait("again")
    assert [row["step"] for row in node.ls("again")] == [400]


def test_recognised_runs_get_no_suggestion(node):
    node.mount()
    for seed in (1, 2, 3):
        save_trainer(node / f"sweep/seed-{seed}00", 1)
        write_files(node / f"sweep/seed-{seed}00", {"last.pt": torch_bytes()})
    node.wait()
    assert node.do("ls").stderr == ""
