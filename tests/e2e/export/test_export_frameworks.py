"""ckptfs export against the real frameworks. The workloads make the comparisons."""

import os
from pathlib import Path

import pytest

from harness.system import BINARY
from harness.workloads import require, run_workload

pytestmark = [pytest.mark.framework, pytest.mark.timeout(600)]

# Where scripts/models.sh puts it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DISTILGPT2 = CACHE / "ckptfs/models/distilgpt2"


def compared(lines):
    return [line.split()[-1] for line in lines if line.startswith("same logits:")]


@pytest.mark.long
def test_random_checkpoints_match_pytorch_bit_for_bit(scratch, long_run):
    require("torch", "safetensors")
    seeds, flags = (1500, ["--zip64"]) if long_run else (60, [])
    assert run_workload("export_random", BINARY, scratch, seeds, *flags)[-1] == f"seed {seeds - 1}"


def test_what_each_framework_saves_loads_with_from_pretrained(scratch):
    require("torch", "transformers", "accelerate", "pytorch_lightning")
    assert compared(run_workload("export_trained", BINARY, scratch)) == [
        *["fsdp", "no-collectives", "per-rank", "nested", "checkpoint-1", "accelerate"],
        *["lightning.ckpt"] * 2,
    ]


def test_distilgpt2_trained_by_two_fsdp_ranks_gives_the_same_logits(scratch):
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
