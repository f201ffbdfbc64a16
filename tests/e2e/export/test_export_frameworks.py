"""ckptfs export against the real frameworks. The workloads make the comparisons."""

import os
import shutil
from pathlib import Path

import pytest

from harness.checkpoints import read_files
from harness.node import ckptfs
from harness.scenes import listing
from harness.system import BINARY
from harness.tensors import assert_exported, load_export
from harness.workloads import EXTRAS, require, run_workload

pytestmark = [pytest.mark.framework, pytest.mark.timeout(600)]

# Where scripts/models.sh puts it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DISTILGPT2 = CACHE / "ckptfs/models/distilgpt2"


def compared(lines):
    return [line.split()[-1] for line in lines if line.startswith("same logits:")]


@pytest.mark.long
def test_random_checkpoints_match_pytorch_bit_for_bit_and_the_view_matches_export(node, long_run):
    require("torch", "safetensors")
    seeds, flags = (1500, ["--zip64"]) if long_run else (60, [])
    lines = run_workload("export_random", BINARY, node.mount().path, seeds, *flags)
    assert lines[-1] == f"seed {seeds - 1}"


@pytest.mark.root
def test_partitions_of_three_ranks_match_the_live_model(node, scratch):
    require("torch", "transformers", "accelerate", "pytorch_lightning")
    if "deepspeed" not in EXTRAS:
        pytest.skip("no deepspeed: ./run test installs it")
    (scratch / "ckpt").mkdir()
    places = ["save", scratch / "ckpt/all", "--ranks", 3, "--mounts", *[node.mount().path] * 3]
    run_workload("export_partitions", *places, env={"PYTHONPATH": EXTRAS})
    node.wait(archived=True)
    node.replace()
    runs = listing(node / "all/live")
    assert len(runs) == 12
    for run in runs:
        dtype = "bf16" if "bf16" in run else "keep"
        live = load_export(node / "all/live" / run)
        inner = "actor" if run == "verl" else ""
        save = node.latest(f"all/{run}").relative_to(node.path) / inner
        result = ckptfs("export", node / save, scratch / run, "--dtype", dtype)
        assert "warning" not in result.stderr
        assert_exported(scratch / run, live)
        assert read_files(node / ".weights" / dtype / save) == read_files(scratch / run)
        node.do("finish", f"all/{run}", "--dtype", dtype, "--force")
        assert_exported(node / "all" / run / "weights/final", live)
        assert not (node / save).exists(), run
    check_flawed(node, scratch)


def check_flawed(node, scratch):
    mixed = shutil.copytree(node / "all/no-frozen/global_step2", node / "all/mixed/global_step2")
    shutil.copy(next(node.path.glob("all/no-frozen/global_step1/*pp_rank_1_*")), mixed)
    for save, status, words in [
        ("tensor-parallel/step-2", 1, "parallelism"),
        ("experts/step-2", 1, "expert parallelism"),
        ("two-steps/step-2", 1, "different steps"),
        ("mixed/global_step2", 1, "different steps"),
        ("statistics/step-2", 0, "norm.running_mean (differs between ranks"),
        ("no-frozen/global_step2", 0, "exclude_frozen_parameters"),
    ]:
        result = ckptfs("export", node / "all" / save, scratch / "flawed" / save, check=False)
        assert result.returncode == status and words in result.stderr, result
    for save in "edited/global_step2", "statistics/step-2":
        assert "differs between" in node.do("finish", Path("all", save).parent, "--force").stdout
        assert (node / "all" / save).exists()


def test_what_each_framework_saves_loads_with_from_pretrained(scratch):
    require("torch", "transformers", "accelerate", "pytorch_lightning")
    assert compared(run_workload("export_trained", BINARY, scratch)) == [
        *["fsdp", "no-collectives", "per-rank", "nested", "checkpoint-1", "accelerate"],
        *["lightning.ckpt"] * 2,
    ]


def test_distilgpt2_trained_by_two_fsdp_ranks_gives_the_same_logits(node, scratch):
    require("torch", "transformers")
    if not (DISTILGPT2 / ".complete").exists():
        pytest.skip(
            f"{DISTILGPT2} is missing: ./run test downloads it where the hub can be reached"
        )
    lines = run_workload("export_trained", BINARY, scratch, "--pretrained", DISTILGPT2)
    assert compared(lines) == ["fsdp"]
    saved = sum(path.stat().st_size for path in (scratch / "fsdp").iterdir())
    exported = sum(path.stat().st_size for path in (scratch / "fsdp-exported").iterdir())
    assert exported < saved / 2

    shutil.copytree(scratch / "fsdp", node.mount() / "run/step-1")
    shutil.copy(DISTILGPT2 / "config.json", node / "run")
    node.wait(archived=True)
    view = node.replace() / ".weights/keep/run/step-1"
    assert compared(run_workload("export_trained", BINARY, scratch, "--load", view)) == ["step-1"]
    assert node.transferred("downloaded") < saved / 2
