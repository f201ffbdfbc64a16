"""Real runs go through finish, undelete and gc."""

import json
import shlex

import pytest

from harness.checkpoints import read_files, write_files
from harness.clock import Clock
from harness.node import flags
from harness.scenes import checkpoints, listing
from harness.system import BINARY
from harness.workloads import require

pytestmark = [pytest.mark.framework, pytest.mark.timeout(300)]


@pytest.fixture
def workload(request):
    return request.getfixturevalue("train")


@pytest.mark.s3
def test_a_trainer_run_ends_as_its_best_and_final_weights(node, archive, workload, scratch):
    def collect_garbage():
        node.run("gc", archive.url, "--apply", *flags(archive.options))

    clock = Clock(node)
    run = node.mount(mirror_every=2) / "run"
    best = workload("hf_trainer", "save", run, "--best", "--steps", 8)
    small = write_files(run, {"train.yaml": b"steps: 8\n", "logs/out.txt": b"done\n"})
    final = workload("load_pretrained", run / "checkpoint-8")
    newest = read_files(run / "checkpoint-8")
    assert best != final

    report = json.loads(node.do("finish", "run", "--json").stdout)
    assert report["best"]["step"] == 4 and report["final"]["step"] == 8
    assert report["final"]["metric"] == {"name": "eval_score", "value": -4}
    assert listing(run) == {"weights", "train.yaml", "logs"}
    for parent in run, run / "weights":
        said = workload("hf_trainer", "resume", parent, fails=True)
        assert "No valid checkpoint found" in said
    assert listing(run / "weights/final") == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }

    node.lose()
    clock.advance(days=6)
    collect_garbage()
    node.remount().do("undelete", "run")
    assert listing(run) >= checkpoints(4, 6, 8)
    assert read_files(node.latest("run")) == newest
    assert workload("hf_trainer", "resume", run, "--best", "--steps", 8) == final

    node.do("finish", "run")
    node.lose()
    clock.advance(days=8)
    collect_garbage()
    weights = {
        f"weights/{role}/{name}" for role in ("best", "final") for name in report[role]["files"]
    }
    left = {f"run/{name}" for name in [*weights, *small, "weights/finish.json"]}
    assert set(archive.keys()) == left
    assert not any(key.startswith(".ckptfs/data/") for key in archive.all_keys())

    assert node.remount().do("undelete", "run", check=False).returncode == 1
    assert workload("load_pretrained", run / "weights/best") == best
    # No mount is needed to read them.
    write_files(scratch / "download", archive.files("run/weights/final"))
    assert workload("load_pretrained", scratch / "download") == final


def test_lightning_names_its_best_and_last_is_the_final_one(mount, workload):
    workload("lightning_ckpt", "save", mount / "run", "--keep", 2, "--steps", 8)
    report = json.loads(mount.do("finish", "run", "--json").stdout)
    assert report["best"]["checkpoint"] == "epoch=0-step=4.ckpt"
    assert report["best"]["metric"] == {"name": "score", "value": 1e6}
    assert (report["final"]["checkpoint"], report["final"]["step"]) == ("last.ckpt", 8)
    assert listing(mount / "run") == {"weights", "lightning_logs"}
    assert listing(mount / "run/weights/best") == {"model.safetensors"}


def test_a_sentence_transformers_run_resumes_and_ends_with_the_same_embeddings(node, workload):
    require("sentence_transformers", "datasets")
    run = node.mount(keep=2, mirror_every=3, settle=0.1) / "run"
    paced = ["--after-save", shlex.join([str(BINARY), "wait", str(run), "--timeout", "60"])]
    first = workload("sentence_trainer", "save", run, "--steps", 8, *paced)
    node.wait()
    assert listing(run) == checkpoints(6, 8)

    node.replace()
    said = workload("sentence_trainer", "resume", run, *paced, whole=True)
    assert "starting from step 6" in said
    trained = said.split()[-1]
    assert trained != first

    report = json.loads(node.do("finish", "run", "--json").stdout)
    assert report["final"]["checkpoint"] == "checkpoint-12"
    assert listing(node.replace() / "run") == {"weights"}
    assert listing(run / "weights/final") >= {"1_Pooling", "2_Dense"}
    assert not listing(run / "weights/final") & {"optimizer.pt", "scheduler.pt", "rng_state.pth"}
    assert workload("sentence_trainer", "embed", run / "weights/final") == trained
