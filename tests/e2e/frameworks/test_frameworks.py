"""The real frameworks save, lose their node and resume."""

import zipfile

import pytest

from harness.jobs import join, settle
from harness.scenes import checkpoints, listing, tiers_by_step
from harness.workloads import paced

pytestmark = [pytest.mark.framework, pytest.mark.timeout(300)]

# The workload and its arguments, and what its own rotation is told to keep.
FRAMEWORKS = {
    "trainer": (["hf_trainer"], 1),
    "save_pretrained": (["hf_pretrained"], 2),
    "accelerate": (["accelerate_state"], 1),
    "lightning-copy": (["lightning_ckpt"], 2),
    "lightning-link": (["lightning_ckpt", "--link"], 2),
    "dcp": (["torch_dcp"], 1),
    "dcp-async": (["torch_dcp", "--async-save"], 1),
    "dcp-no-collectives": (["torch_dcp", "--no-collectives"], 1),
    "orbax": (["orbax_manager"], 1),
    "torch.save": (["torch_save"], 1),
    "torch.save-renamed-mmap": (["torch_save", "--atomic", "--mmap"], 2),
}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


def series_tiers(node):
    """Of the numbered checkpoints, oldest first."""
    rows = [row for row in node.ls() if isinstance(row["step"], int) and row["step"] >= 0]
    assert {row["state"] for row in rows} == {"sealed"}
    return [row["tier"] for row in rows]


def test_resumes_on_a_new_node_with_rotation_left_to_ckptfs(node, train, framework):
    (workload, *options), _ = framework
    node.mount(keep=3, mirror_every=2)
    trained = train(workload, "save", node / "run", *options, *paced(node))
    node.wait()
    # Of six saves, the first and third were dropped, and the fifth was not due.
    assert series_tiers(node) == ["archive", "both", "local", "both"]

    node.replace()
    assert train(workload, "resume", node / "run", *options) == trained


def test_resumes_on_a_new_node_after_its_own_rotation(mount, train, framework):
    (workload, *options), keep = framework
    trained = train(workload, "save", mount / "run", *options, "--keep", keep)
    mount.wait(archived=True)
    left = listing(mount / "run")
    assert set(series_tiers(mount)) == {"both"}

    mount.replace()
    assert left <= listing(mount / "run")
    assert train(workload, "resume", mount / "run", *options) == trained


def test_trainer_loads_a_best_model_that_left_the_disk(node, train, scratch):
    expected = train("hf_trainer", "save", scratch / "plain", "--best")
    node.mount(keep=3, mirror_every=10)
    assert train("hf_trainer", "save", node / "run", "--best", *paced(node)) == expected
    node.wait()
    assert listing(node / "run") == checkpoints(4, 8, 10, 12)
    assert listing(node.replace() / "run") == checkpoints(4)


def test_lightning_keeps_its_top_five(node, train):
    node.mount(keep=3, mirror_every=10)
    train("lightning_ckpt", "save", node / "run", "--keep", 5, "--steps", 16, *paced(node))
    node.wait()
    steps = [4, 10, 12, 14, 16]
    names = [f"epoch=0-step={step}.ckpt" for step in steps]
    assert listing(node / "run") == {*names, "last.ckpt", "lightning_logs"}
    assert [tiers_by_step(node)[step] for step in steps[:2]] == ["archive", "archive"]

    node.replace()
    for name in names[:2]:
        with zipfile.ZipFile(node / "run" / name) as checkpoint:
            assert checkpoint.testzip() is None


def test_what_save_model_writes_into_the_run_is_recovered(mount, train):
    train("hf_trainer", "save", mount / "run", "--steps", 2, "--save-model")
    mount.wait()
    files = {path.name: path.read_bytes() for path in (mount / "run").iterdir() if path.is_file()}
    assert {"config.json", "model.safetensors", "training_args.bin"} <= files.keys()
    mount.replace()
    assert {name: (mount / "run" / name).read_bytes() for name in files} == files


def test_a_loop_stopped_by_sigint_resumes_from_the_save_before(node, archive, train, scratch):
    stopped = train("torch_save", "save", scratch / "plain", "--interrupt", 6, fails=True)
    assert "KeyboardInterrupt" in stopped
    (scratch / "plain/ckpt_6.pt").unlink()
    expected = train("torch_save", "resume", scratch / "plain")

    node.mount(keep=1)
    train("torch_save", "save", node / "run", "--interrupt", 6, *paced(node), fails=True)
    with zipfile.ZipFile(node / "run/ckpt_6.pt") as well_formed:
        assert well_formed.testzip() is None
    node.await_state("run/ckpt_6.pt", "torn")
    assert node.row("run/ckpt_4.pt")["tier"] == "both"

    node.remount()
    assert "ckpt_6.pt" not in archive.names("run")
    assert train("torch_save", "resume", node / "run") == expected


# The workload, and the newest checkpoint that it saves.
DISTRIBUTED = {
    "dcp": (["torch_dcp", "--keep", 2], "step-12"),
    "dcp-no-collectives": (["torch_dcp", "--no-collectives"], "step-12"),
    "trainer-ddp": (["hf_trainer", "--ranks", 2, "--keep", 2], "checkpoint-12"),
    "only-rank-0": (["ddp_rank0"], "ckpt_12.pt"),
}


def train_on(train, nodes, name, mode, *arguments):
    workload, *options = DISTRIBUTED[name][0]
    second = ["--rank1-dir", nodes[1] / "run"] if len(nodes) > 1 else []
    return train(workload, mode, nodes[0] / "run", *second, *options, *arguments)


@pytest.mark.s3
@pytest.mark.parametrize("name", DISTRIBUTED)
def test_two_nodes_save_and_two_new_ones_resume(new_job, new_node, train, name):
    nodes = new_job(2, mirror_every=4)
    trained = train_on(train, nodes, name, "save", *paced(nodes[0]))
    newest = DISTRIBUTED[name][1]
    # The sixth save is not an Nth, so only these nodes can offer it.
    assert join(nodes, job="restart") == newest
    settle(nodes)
    for node in nodes:
        node.lose()

    fresh = [new_node().mount() for _ in range(2)]
    assert join(fresh, job="replacement") == newest
    assert train_on(train, fresh, name, "resume") == trained


@pytest.mark.s3
def test_nodes_fetch_their_own_shards_and_one_can_reshard(new_job, new_node, train):
    large = ["--width", 2048, "--steps", 2]
    nodes = new_job(2)
    trained = train_on(train, nodes, "dcp", "save", *large)
    settle(nodes)

    fresh = [new_node().mount() for _ in range(2)]
    assert join(fresh) == "step-2"
    assert train_on(train, fresh, "dcp", "resume", *large) == trained
    whole = fresh[0].row("run/step-2")["bytes"]
    assert all(0.45 < node.transferred("downloaded") / whole < 0.75 for node in fresh)

    alone = new_node().mount()
    assert join([alone]) == "step-2"
    assert train_on(train, [alone], "dcp", "resume", *large, "--ranks", 1) == trained
