"""Layouts whose frameworks are not run here: their order of calls is replayed on a real mount.

Each writer is a generator that yields once, just before the call that ends its save.
"""

import json
import pickle
from pathlib import Path

import pytest

from harness.checkpoints import (
    noise,
    read_files,
    safetensors_bytes,
    torch_bytes,
    trainer_files,
    write_files,
)
from harness.scenes import listing
from harness.system import KIB, eventually

SIZE = 96 * KIB


class _StorageInfo:
    """Pickles under the name that DCP gives to an entry of its list of files."""

    def __init__(self, relative_path):
        self.relative_path, self.offset, self.length = relative_path, 0, SIZE


def write_dcp_metadata(directory, name, shards):
    write_files(directory, {f"{name}.tmp": pickle.dumps([*map(_StorageInfo, shards)])})
    (directory / f"{name}.tmp").rename(directory / name)


def dcp(directory, step):
    shards = {f"__{rank}_0.distcp": noise(SIZE, (step, rank)) for rank in range(2)}
    write_files(directory, shards)
    yield
    write_dcp_metadata(directory, ".metadata", shards)


def finish(writer):
    for _ in writer:
        pass


def torchtitan(run, name, step):
    yield from dcp(run / name, step)


def dcp_without_collectives(run, name, step):
    write_files(run / name, {f"__{rank}_0.distcp": noise(SIZE, (step, rank)) for rank in range(2)})
    write_dcp_metadata(run / name, "__0.metadata", ["__0_0.distcp"])
    yield
    write_dcp_metadata(run / name, "__1.metadata", ["__1_0.distcp"])


def zero_states(directory, step):
    """DeepSpeed updates `latest` before its last rank has written."""
    last = torch_bytes(SIZE, (step, 1))
    files = {
        "mp_rank_00_model_states.pt": torch_bytes(SIZE, step),
        "zero_pp_rank_0_mp_rank_00_optim_states.pt": torch_bytes(SIZE, (step, 0)),
        "zero_pp_rank_1_mp_rank_00_optim_states.pt": last[:KIB],
    }
    write_files(directory, files)
    write_files(directory.parent, {"zero_to_fp32.py": b"#", "latest": directory.name.encode()})
    yield
    write_files(directory, {"zero_pp_rank_1_mp_rank_00_optim_states.pt": last})


def deepspeed(run, name, step):
    yield from zero_states(run / name, step)


def megatron(run, name, step):
    write_files(run / name, {"common.pt": torch_bytes(KIB, step)})
    finish(dcp(run / name, step))
    write_files(run / name, {"metadata.json": b"{}", "run_config.yaml": b"model: {}\n"})
    yield
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))


def megatron_legacy(run, name, step):
    for file in ("distrib_optim.pt", "model_optim_rng.pt"):
        write_files(run / name, {f"mp_rank_00/{file}": torch_bytes(SIZE, (step, file))})
    yield
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))


def nemo(run, name, step):
    marker = name.removesuffix(".ckpt") + "-unfinished"
    write_files(run, {marker: b""})
    if name.endswith(".ckpt"):
        write_files(run, {name: torch_bytes(SIZE, step)})
    else:
        write_files(run / name, {"weights/common.pt": torch_bytes(KIB), "context/io.json": b"{}"})
        finish(dcp(run / name / "weights", step))
    yield
    (run / marker).unlink()


def ray(run, name, step):
    write_files(run, {".validate_storage_marker": b"", f"{name}/model.pt": torch_bytes(SIZE, step)})
    yield
    latest = {"checkpoint_dir_name": name, "metrics": {"loss": float("nan")}}
    snapshot = {"checkpoint_results": [latest], "latest_checkpoint_result": latest}
    (run / "checkpoint_manager_snapshot.json").write_text(json.dumps(snapshot))


def tensorflow(run, name, step):
    prefix = name.split(".")[0]
    parts = run / f"{prefix}_temp"
    data = "part-00000-of-00001.data-00000-of-00001"
    write_files(parts, {data: noise(SIZE, step), "part-00000-of-00001.index": b"part"})
    (parts / data).rename(run / name)
    yield
    (run / f"{prefix}.index").write_bytes(noise(KIB, step))
    (parts / "part-00000-of-00001.index").unlink()
    parts.rmdir()
    (run / "checkpoint.tmp0a1b").write_text(f'model_checkpoint_path: "{prefix}"\n')
    (run / "checkpoint.tmp0a1b").rename(run / "checkpoint")


def end_trainer_save(directory, step):
    files = trainer_files(step)
    write_files(directory, {name: files[name] for name in ("scheduler.pt", "rng_state.pth")})
    yield
    write_files(directory, {"trainer_state.json": files["trainer_state.json"]})


def trainer_fsdp(run, name, step):
    finish(dcp(run / name / "pytorch_model_fsdp_0", step))
    finish(dcp(run / name / "optimizer_0", -step))
    yield from end_trainer_save(run / name, step)


def trainer_deepspeed(run, name, step):
    weights = {"config.json": b"{}", "model.safetensors": safetensors_bytes(SIZE, step)}
    write_files(run / name, weights | {"training_args.bin": torch_bytes(KIB)})
    finish(zero_states(run / name / f"global_step{step - 1}", step))
    yield from end_trainer_save(run / name, step)


def lightning_sharded(run, name, step):
    finish(dcp(run / name, step))
    yield
    write_files(run / name, {"meta.pt": torch_bytes(KIB, step)})


def own_format(run, name, step):
    write_files(run, {name: torch_bytes(SIZE, step)[:KIB]})
    yield
    write_files(run, {name: torch_bytes(SIZE, step)})


# The writer, the name of a save, and the pointer file with what it says of that save.
LAYOUTS = {
    "torchtitan": (torchtitan, "step-{}", None),
    "dcp-no-collectives": (dcp_without_collectives, "step-{}", None),
    "deepspeed": (deepspeed, "global_step{}", ("latest", "global_step{}")),
    "megatron": (megatron, "iter_{:07}", ("latest_checkpointed_iteration.txt", "{}")),
    "megatron-legacy": (megatron_legacy, "iter_{:07}", ("latest_checkpointed_iteration.txt", "{}")),
    "nemo": (nemo, "gpt--val_loss=0.{0}-step={0}-consumed_samples={0}.0-last", None),
    "nemo-file": (nemo, "gpt--val_loss=0.{0}-step={0}-last.ckpt", None),
    "ray": (
        ray,
        "checkpoint_2025-01-02_03-{}-05.000001",
        ("checkpoint_manager_snapshot.json", "03-{}-05"),
    ),
    "tensorflow": (tensorflow, "ckpt-{}.data-00000-of-00001", ("checkpoint", "ckpt-{}")),
    "trainer-fsdp": (trainer_fsdp, "checkpoint-{}", None),
    "trainer-deepspeed": (trainer_deepspeed, "checkpoint-{}", None),
    "lightning-sharded": (lightning_sharded, "epoch=0-step={}.ckpt", None),
    "pattern": (own_format, "snapshot{}.dat", None),
}
PATTERN = r"snapshot(\d+)\.dat"


def contents(path: Path):
    return read_files(path) if path.is_dir() else {"": path.read_bytes()}


def assert_points_at(run, pointer, step):
    if pointer:
        assert pointer[1].format(step) in (run / pointer[0]).read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_policy_counts_whole_saves_and_recovery_shows_the_due_one(node, layout):
    write, name, pointer = LAYOUTS[layout]
    node.mount(keep=1, mirror_every=2, pattern=PATTERN)
    run = node / "run"
    names = {step: name.format(step) for step in (10, 20, 30)}
    saved = {}
    for step in names:
        finish(write(run, names[step], step))
        saved[step] = contents(run / names[step])
        node.wait("run")
    assert [row["tier"] for row in node.ls("run")] == ["archive", "local"]
    assert listing(run) & {*names.values()} == {names[20], names[30]}

    node.replace()
    assert listing(run) & {*names.values()} == {names[20]}
    assert contents(run / names[20]) == saved[20]
    assert_points_at(run, pointer, 20)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_save_without_its_last_call_is_set_aside(node, archive, layout):
    write, name, pointer = LAYOUTS[layout]
    node.mount(keep=1, pattern=PATTERN)
    run = node / "run"
    good, torn = name.format(10), name.format(20)
    finish(write(run, good, 10))
    saved = contents(run / good)
    node.wait("run")

    next(write(run, torn, 20))
    eventually(lambda: "torn" in [row["state"] for row in node.ls("run")], f"{torn} is torn")
    assert [row["tier"] for row in node.ls("run") if row["state"] == "sealed"] == ["both"]

    node.remount()
    assert torn not in listing(run) | archive.names("run")
    assert contents(run / good) == saved
    assert_points_at(run, pointer, 10)


@pytest.mark.parametrize("layout", ["megatron", "nemo"])
def test_a_late_call_beside_the_save_still_completes_it(mount, archive, layout):
    write, name, _ = LAYOUTS[layout]
    finish(write(mount / "run", name.format(10), 10))
    mount.wait("run")
    late = write(mount / "run", name.format(20), 20)
    next(late)
    mount.await_state(f"run/{name.format(20)}", "torn")
    finish(late)
    mount.await_state(f"run/{name.format(20)}")
    mount.wait("run")
    assert archive.files(f"run/{name.format(20)}") == read_files(mount / "run" / name.format(20))


def test_files_of_one_step_are_kept_or_dropped_together(node):
    node.mount(keep=1, mirror_every=2)
    for step in (1, 2, 3):
        ranks = {f"step{step}_rank{rank}.pt": torch_bytes(SIZE, (step, rank)) for rank in range(2)}
        write_files(node / "run", ranks)
        node.wait("run")
    assert listing(node / "run") == {f"step{s}_rank{r}.pt" for s in (2, 3) for r in (0, 1)}
    assert listing(node.replace() / "run") == {"step2_rank0.pt", "step2_rank1.pt"}


def test_numbered_things_that_are_no_checkpoints_are_never_dropped(node):
    node.mount(keep=1, mirror_every=10)
    files = {}
    for n in range(3):
        files |= {
            f"layer_{n}.pt": torch_bytes(KIB, n),
            f"seed-{n}/model.pt": torch_bytes(KIB, n),
            f"preds_step{n}.npz": noise(KIB, n),
            f"step-{n}/samples.png": noise(KIB, n),
            f"epoch-{n}/step-1/model.pt": torch_bytes(KIB, n),
        }
    write_files(node / "run", files)
    node.wait("run", archived=True)
    assert read_files(node.replace() / "run") == files
