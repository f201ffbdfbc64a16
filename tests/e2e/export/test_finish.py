"""`ckptfs finish`, on checkpoints made without a framework."""

import fcntl
import json
import os
import pwd
import shutil
import struct
import subprocess
import time
from contextlib import contextmanager

import pytest
from test_export import rank_files

from harness.checkpoints import (
    noise,
    read_files,
    safetensors_bytes,
    torch_bytes,
    total_size,
    trainer_files,
    write_files,
)
from harness.clock import Clock
from harness.jobs import save_parts, settle
from harness.s3_proxy import Proxy
from harness.scenes import (
    LARGE,
    TRICKLE,
    await_upload_start,
    checkpoints,
    listing,
    save_sealed,
    save_torn,
    seen_by_a_new_node,
)
from harness.system import BINARY, KIB, eventually

LOSSES = {1: 2.5, 2: 1.25, 3: 1.5, 4: 1.75}
BEST = 2
DAY = 24 * 3600


@pytest.fixture(autouse=True)
def short_settle(node):
    """Exported weights have no marker, and so take ten times this to seal."""
    node.fixed_options["settle"] = 0.05


def checkpoint_files(step):
    history = [{"step": at, "eval_loss": LOSSES[at], "epoch": 1.25} for at in range(1, step + 1)]
    best = min(step, BEST)
    state = {
        "global_step": step,
        "best_global_step": best,
        "best_metric": LOSSES[best],
        "best_model_checkpoint": f"/elsewhere/checkpoint-{best}",
        "log_history": [{"step": 0, "loss": float("nan")}, *history],
    }
    return trainer_files(step) | {"trainer_state.json": json.dumps(state).encode()}


def train(node, steps=(1, 2, 3)):
    saved = {}
    for step in steps:
        saved[step] = write_files(node / f"run/checkpoint-{step}", checkpoint_files(step))
        node.await_state(f"run/checkpoint-{step}")
    return saved


def finish(node, *options):
    return json.loads(node.do("finish", "run", "--json", *options).stdout)


def refusal(node, *options, path="run"):
    result = node.do("finish", path, *options, check=False)
    assert result.returncode == 1, result.stdout
    return result.stderr


def tensor_data(safetensors):
    return safetensors[8 + struct.unpack("<Q", safetensors[:8])[0] :]


def assert_weights(node, role, files):
    archived = node.archive.files(f"run/weights/{role}")
    assert set(archived) == {"config.json", "model.safetensors"}
    assert tensor_data(archived["model.safetensors"]) == tensor_data(files["model.safetensors"])


def trash_expiries(archive):
    records = (json.loads(archive.read(key)) for key in archive.record_keys() if "/records/" in key)
    manifests = (manifest for record in records for manifest in record["manifests"])
    return [manifest["expires"] / 1e9 for manifest in manifests if manifest["state"] == "trash"]


@pytest.mark.both_archives
def test_weights_stay_and_checkpoints_go_to_the_trash_for_a_week(node, archive, new_node):
    node.mount(mirror_every=2, keep=4, trash="1h")
    saved = train(node, [1, 2, 3, 4])
    small = write_files(
        node / "run", {"train.yaml": b"lr: 1", "logs/events": b"", "latest": b"checkpoint-4"}
    )
    node.do("pin", "run/checkpoint-1")
    save_torn(node, 5)

    began = time.time()
    report = finish(node)
    assert report["trash"]["paths"] == [f"run/checkpoint-{step}" for step in (2, 3, 4)]
    assert report["kept"] == [{"path": "run/checkpoint-1", "why": "pinned"}]
    left = {"weights", "checkpoint-1", "train.yaml", "logs"}
    assert listing(node / "run") == archive.names("run") == seen_by_a_new_node(new_node) == left
    assert listing(node / "run/weights") == {"best", "final", "finish.json"}
    assert_weights(node, "best", saved[2])
    assert_weights(node, "final", saved[4])
    expiries = trash_expiries(archive)
    assert len(expiries) == 3 and all(began <= at - 7 * DAY <= time.time() for at in expiries)

    receipt = json.loads(archive.read("run/weights/finish.json"))
    for role, step in ("best", 2), ("final", 4):
        assert receipt[role] == report[role]
        assert receipt[role]["checkpoint"] == f"checkpoint-{step}"
        assert receipt[role]["step"] == step
        assert receipt[role]["metric"] == {"name": "eval_loss", "value": LOSSES[step]}
        assert receipt[role]["owner"] == pwd.getpwuid(os.geteuid()).pw_name
        assert receipt[role]["saved_at"] <= receipt[role]["finished_at"]

    # The pinned checkpoint is now the newest, and must not be taken for the final one.
    again = finish(node.replace())
    assert again["final"] == report["final"] and again["trash"]["paths"] == []

    node.do("undelete", "run")
    for step in saved:  # step 3 was not an Nth
        assert read_files(node / f"run/checkpoint-{step}") == saved[step]
    assert (node / "run/latest").read_bytes() == small["latest"]
    assert finish(node)["trash"]["paths"] == report["trash"]["paths"]


def test_a_dry_run_changes_nothing_and_foretells_the_bytes(node, archive):
    saved = train(node.mount())
    node.wait()
    keys = archive.all_keys()
    plan = finish(node, "--dry-run")
    said = node.do("finish", "run", "--dry-run").stdout
    assert "best: checkpoint-2 (eval_loss 1.25) -> weights/best" in said
    assert "would put 3 checkpoints" in said and "for 7 days" in said and "a month" in said
    node.wait()
    assert archive.all_keys() == keys and listing(node / "run") == checkpoints(1, 2, 3)

    before = sum(map(total_size, saved.values()))
    assert plan["before"]["bytes"] == plan["trash"]["bytes"] == before
    assert plan["before"]["dollars_per_month"] == pytest.approx(0.023 * before / 2**30)
    assert finish(node)["after"] == plan["after"]
    weights = archive.files("run/weights")
    assert plan["after"]["bytes"] == total_size(weights) - len(weights["finish.json"])


def test_keep_optimizer_and_a_chosen_best(node):
    saved = train(node.mount(keep=1))
    assert "not a whole save of this run" in refusal(node, "--best", "checkpoint-9")
    report = finish(node, "--keep-optimizer", "--best", "checkpoint-1")
    assert report["best"]["metric"]["value"] == LOSSES[1]
    assert listing(node.replace() / "run") == checkpoints(1, 3) | {"weights"}
    assert read_files(node.latest("run")) == saved[3]
    assert_weights(node, "best", saved[1])

    assert "weights/best exists" in refusal(node, "--best", node / "run/checkpoint-3")
    assert finish(node)["best"] == report["best"]
    assert listing(node / "run") == {"weights"}
    assert node.do("latest", "run", check=False).returncode == 1


def test_what_cannot_be_exported_stays_whole(node):
    node.mount()
    for step in 1, 2, 3:
        files = {"_CHECKPOINT_METADATA": b"{}", "default/d/0a1b": noise(256 * KIB, step)}
        write_files(node / f"run/{step}.orbax-checkpoint-tmp-0", files)
        (node / f"run/{step}.orbax-checkpoint-tmp-0").rename(node / f"run/{step}")
    (node / "run/best").symlink_to("1")
    for _ in range(2):
        said = node.do("finish", "run").stdout
        assert "best: 1 stays whole" in said and "final: 3 stays whole" in said
        assert listing(node / "run") == {"1", "3", "best", "weights"}
    assert node.archive.files("run/3") == files


def test_the_newest_of_another_series_stays_unless_it_is_an_optimizer(node):
    (node.mount() / "run").mkdir()
    for step in 1, 2:
        (node / f"run/ema_step{step}.safetensors").write_bytes(safetensors_bytes(seed=-step))
        (node / f"run/model_step{step}.safetensors").write_bytes(safetensors_bytes(seed=step))
        (node / f"run/optim_step{step}.pt").write_bytes(torch_bytes(seed=step))
    (node / "run/teacher.pt").write_bytes(torch_bytes())
    for _ in range(2):
        report = finish(node)
        assert report["best"] is None and report["final"]["checkpoint"] == "model_step2.safetensors"
        assert listing(node / "run") == {"ema_step2.safetensors", "teacher.pt", "weights"}


def test_a_run_that_is_being_written_is_refused(node):
    train(node.mount())
    for name in "events.log", "checkpoint-4/model.safetensors":
        (node / "run" / name).parent.mkdir(exist_ok=True)
        with open(node / "run" / name, "wb"):
            assert "the run is being written" in refusal(node)
    assert listing(node / "run") == checkpoints(1, 2, 3, 4) | {"events.log"}

    with open(node / "run/job.out", "w") as own_output:
        command = [BINARY, "finish", node / "run"]
        subprocess.run(command, stdout=own_output, stderr=own_output, check=True)
    assert listing(node / "run") == {"weights", "events.log", "job.out"}


def test_a_trainer_with_steps_to_go_is_taken_to_be_running(node):
    clock = Clock(node)
    state = {"global_step": 1, "max_steps": 100}
    files = trainer_files(1) | {"trainer_state.json": json.dumps(state).encode()}
    write_files(node.mount() / "run/checkpoint-1", files)
    assert "99 steps to go" in refusal(node)
    with open(node / "run/events.log", "wb"):
        assert finish(node, "--force", "--dry-run")["final"]["step"] == 1
    clock.advance(days=0.01)
    assert finish(node)["final"]["step"] == 1


def test_a_run_that_another_node_is_uploading_is_refused(node, new_node, archive):
    train(node.mount())
    node.wait()
    other = new_node().mount(max_bandwidth=TRICKLE)
    save_sealed(other, 4, LARGE)
    await_upload_start(other, "run/checkpoint-4")
    eventually(
        lambda: any(
            b'"intent"' in archive.read(k) for k in archive.record_keys() if "/records/" in k
        ),
        "its intent is written",
    )
    assert "node1 is uploading checkpoint-4" in refusal(node)
    assert listing(node / "run") == checkpoints(1, 2, 3)
    other.kill()
    assert finish(node, "--force")["final"]["step"] == 3


def test_a_job_of_many_nodes_is_finished_from_one(new_job, new_node):
    nodes = new_job(2, mirror_every=2)
    saved = {}
    for step in 1, 2, 3:
        parts = [checkpoint_files(step), {"rng_state_1.pth": torch_bytes(4 * KIB, -step)}]
        saved[step] = save_parts(nodes, f"checkpoint-{step}", parts)
        settle(nodes)
    assert "on its rank 0" in refusal(nodes[1])
    assert "only its part of" in refusal(nodes[0], "--dry-run")

    assert finish(nodes[0])["final"]["step"] == 3
    assert_weights(nodes[0], "final", saved[3])
    assert seen_by_a_new_node(new_node) == {"weights"}
    eventually(lambda: listing(nodes[1] / "run") == {"weights"}, "the other node has followed")
    nodes[0].do("undelete", "run")
    assert read_files(nodes[0] / "run/checkpoint-3") == saved[3]


@pytest.mark.parametrize("loss", ["command", "node"])
def test_it_can_be_repeated_after_an_interruption(node, new_node, loss):
    saved = train(node.mount())
    node.wait()
    node.remount(max_bandwidth=TRICKLE)
    with subprocess.Popen([BINARY, "finish", node / "run"]) as process:
        receipt = "run/weights/finish.json"
        eventually(lambda: receipt in node.archive.keys("run"), "the receipt is archived")
        process.kill()
    if loss == "node":
        node.lose()
    else:
        node.kill()
    node.mount()
    write_files(node / "run/weights/.finishing/best", {"config.json": b"{}"})
    finish(node)
    assert seen_by_a_new_node(new_node) == {"weights"}
    assert listing(node / "run/weights") == {"best", "final", "finish.json"}
    assert_weights(node, "best", saved[2])
    assert_weights(node, "final", saved[3])


def test_nothing_is_trashed_unless_the_archive_has_the_weights_intact(node, archive):
    saved = train(node.mount())
    finish(node)
    node.do("undelete", "run")
    archive.flip_bit("run/weights/final/model.safetensors", 100 * KIB)
    message = refusal(node)
    assert "nothing was trashed" in message and "weights/final/model.safetensors" in message
    assert listing(node / "run") == checkpoints(1, 2, 3) | {"weights"}
    finish(node)  # verifying had the local copy sent again
    assert_weights(node, "final", saved[3])


def test_a_damaged_checkpoint_stops_it(node, archive):
    train(node.mount())
    node.wait()
    archive.flip_bit("run/checkpoint-3/model.safetensors", 100 * KIB)
    assert "cannot export the final checkpoint" in refusal(node.replace())
    assert listing(node / "run") - {"weights"} == checkpoints(1, 2, 3)
    assert listing(node / "run/weights") == set()


@contextmanager
def on_request(node, wanted, action):
    """Mounts through a proxy, which acts when the server has answered the first such request."""
    pending = [action]

    def rule(request):
        reply = request.forward()
        if wanted(request) and pending:
            pending.pop()()
        return reply

    with Proxy(node.archive.server.port, rule) as proxy:
        node.mount(endpoint=proxy.endpoint)
        yield
        assert not pending
        node.kill(expect_running=False)


@pytest.mark.s3
def test_a_save_after_the_export_stops_it(node):
    def is_verifying(request):
        return request.command == "GET" and request.path.endswith("final/model.safetensors")

    def save():
        write_files(node / "run/checkpoint-4", checkpoint_files(4))

    with on_request(node, is_verifying, save):
        train(node)
        assert "nothing was trashed: the run is being written" in refusal(node)
        assert listing(node / "run") == checkpoints(1, 2, 3, 4) | {"weights"}


@pytest.mark.s3
@pytest.mark.parametrize("step", [2, 3])
def test_the_daemon_dies_as_a_checkpoint_goes_to_the_trash(node, archive, step):
    def is_trashing(request):
        return b'"trash"' in request.body and b'"name":"checkpoint-%d"' % step in request.body

    with on_request(node, is_trashing, node.abort):
        saved = train(node)
        refusal(node)
    report = finish(node.mount())
    assert (report["best"]["step"], report["final"]["step"]) == (2, 3)
    assert listing(node / "run") == {"weights"}
    assert len(trash_expiries(archive)) == 3
    assert_weights(node, "best", saved[2])


def test_refusals_name_the_cause(node):
    train(node.mount())
    assert "is not a run" in refusal(node, path="run/checkpoint-1")
    assert "such as run" in refusal(node, path="")
    assert "No such file" in refusal(node, path="nothing")

    descriptor = os.open(node / "run", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert "another finish is at work" in refusal(node)
    os.close(descriptor)

    own = write_files(node / "run/weights", {"final/notes.txt": b"mine"})
    assert "weights/final exists" in refusal(node)
    assert read_files(node / "run/weights") == own
    for text, cause in ('{"version": 2}', "newer than"), ('{"vers', "damaged"), ("[]", "damaged"):
        (node / "run/weights/finish.json").write_text(text)
        assert cause in refusal(node)
    shutil.rmtree(node / "run/weights")

    node.do("rm", "run/checkpoint-2")
    assert "checkpoint-2 as its best, which is gone" in refusal(node)
    assert "read-only" in refusal(node.remount(read_only=True))
    assert listing(node / "run") == checkpoints(1, 3)


def test_dollars_follow_the_storage_class(request, new_node):
    node = new_node(request.getfixturevalue("moto_archive")).mount(settle=0.05)
    saved = train(node)
    node.wait()
    node.archive.set_class("run/checkpoint-1/optimizer.pt", "GLACIER_IR")
    node.archive.set_class("run/checkpoint-3/model.safetensors", "DEEP_ARCHIVE")
    assert "`ckptfs restore` it first" in refusal(node.replace())
    node.do("restore", "run", "--wait")

    instant, deep = len(saved[1]["optimizer.pt"]), len(saved[3]["model.safetensors"])
    standard = sum(map(total_size, saved.values())) - instant - deep
    report = finish(node)
    dollars = (0.023 * standard + 0.004 * instant + 0.00099 * deep) / 2**30
    assert report["before"]["dollars_per_month"] == pytest.approx(dollars)
    assert report["trash"]["early_removal_dollars"] > 0
    assert listing(node / "run") == {"weights"}
    assert_weights(node, "final", saved[3])


def test_shards_whose_number_is_unproven_are_kept_whole(mount):
    saved = write_files(mount / "run/step-1", rank_files())
    mount.await_state("run/step-1")
    assert "how many ranks" in mount.do("finish", "run").stdout
    assert read_files(mount / "run/step-1") == saved
