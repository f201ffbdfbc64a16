"""timm and Ignite save, lose their node, resume from `ckptfs latest`, and finish."""

import pytest

from harness.scenes import listing
from harness.workloads import paced, require

pytestmark = [pytest.mark.framework, pytest.mark.timeout(300)]


def assert_finishes_as(node, train, workload, expected, *options):
    """`expected` has the digest of the outputs for "final" and "best"."""
    node.do("finish", "run", *options)
    node.wait("run", archived=True)
    node.replace()
    for role, outputs in expected.items():
        weights = node / f"run/weights/{role}/model.safetensors"
        assert train(workload, "outputs", node / "run", "--source", weights) == outputs, role


def test_timm(node, train, scratch):
    require("timm", "torchvision")
    expected = {
        "final": train("timm_saver", "save", scratch),
        "best": train("timm_saver", "outputs", scratch, "--source", scratch / "model_best.pth.tar"),
    }
    run = node.mount(keep=2, mirror_every=3) / "run"
    run.mkdir()
    train("timm_saver", "save", run, "--epochs", 5, *paced(node))

    node.replace()
    assert listing(run) == {"checkpoint-2.pth.tar", "last.pth.tar", "model_best.pth.tar"}
    source = node.latest("run")
    assert source == run / "last.pth.tar"
    said = train("timm_saver", "resume", run, "--source", source, *paced(node), whole=True)
    assert "first epoch 5" in said and expected["final"] in said
    assert_finishes_as(node, train, "timm_saver", expected)


def test_ignite(node, train, scratch):
    require("ignite")
    workload = "ignite_checkpoint"
    expected = {
        "final": train(workload, "save", scratch / "final"),
        "best": train(workload, "save", scratch / "best", "--epochs", 2),
    }
    run = node.mount(keep=2, mirror_every=3) / "run"
    # Ignite goes on to remove checkpoints that ckptfs has dropped.
    options = ["--keep", 4, "--keep-best", 3, *paced(node)]
    train(workload, "save", run, "--epochs", 7, *options)

    node.replace()
    best = run / "best_checkpoint_2_acc=0.9000.pt"
    assert best.name in listing(run)
    source = node.latest("run")
    assert source == run / "checkpoint_6.pt"
    said = train(workload, "resume", run, "--source", source, *options, whole=True)
    assert "epochs done 6" in said and expected["final"] in said
    # Several names say "best", and none says whether a high score is good.
    assert_finishes_as(node, train, workload, expected, "--best", best)
