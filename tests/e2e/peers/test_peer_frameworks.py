"""Real frameworks on two peers, each rank with its own node's mount at one common path."""

import re
import threading

import pytest

from harness.jobs import join, peers_of, replicate, settle
from harness.s3_proxy import Proxy, s3_error
from harness.system import eventually
from harness.workloads import EXTRAS, require, run_workload

pytestmark = [pytest.mark.framework, pytest.mark.root, pytest.mark.s3, pytest.mark.timeout(400)]

LONG = [pytest.mark.long, pytest.mark.only_long]


def case(name, words, newest, marks=()):
    return pytest.param(words.split(), newest, id=name, marks=marks)


CASES = [
    case("by-hand", "rename_by_hand", "step-6"),
    case("dcp-hf-writer", "dcp_hf_writer", "step-6"),
    case("trainer-best", "hf_trainer --ranks 2 --steps 6 --best", "checkpoint-6"),
    case("orbax", "orbax_processes --keep 2", "6"),
    case("zero-2", "deepspeed_zero --stage 2", "global_step6", LONG),
    case("orbax-keeping-all", "orbax_processes", "6", LONG),
    case("dcp", "torch_dcp --keep 2", "step-12", LONG),
    case("zero-1", "deepspeed_zero --stage 1", "global_step6", LONG),
    case("zero-3", "deepspeed_zero --stage 3", "global_step6", LONG),
    case("megatron", "megatron_distckpt", "iter_0000006", LONG),
]
REPLICATED = [
    case(
        one.id, " ".join(one.values[0]), one.values[1], () if one.id in ("dcp", "zero-2") else LONG
    )
    for one in CASES
]


@pytest.fixture
def train_peers(train, scratch):
    """Returns the digest of the weights, which must be the same on both ranks."""
    (scratch / "ckpt").mkdir()

    def run(nodes, words, mode):
        workload, *options = words
        arguments = [mode, scratch / "ckpt/run", *options, "--mounts", *(n.path for n in nodes)]
        framework = workload.split("_")[0]
        if framework == "orbax":
            require("orbax")
            output = "\n".join(run_workload(workload, *arguments))
        elif framework in ("deepspeed", "megatron"):
            if framework not in EXTRAS:
                pytest.skip(f"no {framework}: ./run test installs it")
            output = "\n".join(run_workload(workload, *arguments, env={"PYTHONPATH": EXTRAS}))
        else:
            output = train(workload, *arguments, whole=True)
        digests = dict(re.findall(r"rank (\d) has ([0-9a-f]{64})", output))
        assert digests.keys() == {"0", "1"} and digests["0"] == digests["1"], output
        return digests["0"]

    return run


@pytest.mark.parametrize(("words", "newest"), CASES)
def test_two_peers_save_lose_one_and_then_both(new_job, train_peers, words, newest):
    nodes = new_job(2, peers=True)
    trained = train_peers(nodes, words, "save")
    settle(nodes)
    assert {row["state"] for row in nodes[0].ls("run")} == {"sealed"}

    for job, lost in (("one", nodes[1:]), ("both", nodes)):
        for node in lost:
            node.replace()
        assert join(nodes, job, peers=True) == newest
        assert train_peers(nodes, words, "resume") == trained


@pytest.mark.parametrize(("words", "newest"), REPLICATED)
def test_each_node_is_lost_in_turn_with_nothing_archived(
    s3_server, archive, new_job, train_peers, words, newest
):
    accepting = threading.Event()

    def refuse_saves(request):
        if (
            request.command == "PUT"
            and f"/run/{newest}/" in request.path
            and not accepting.is_set()
        ):
            return s3_error(503, "SlowDown")
        return request.forward()

    with Proxy(s3_server.port, refuse_saves) as proxy:
        nodes = new_job(2, peers=True, mirror_every=100, endpoint=proxy.endpoint)
        trained = train_peers(nodes, words, "save")
        for lost in nodes:
            replicate(nodes[0])
            eventually(lambda: all(one["safe"] for one in peers_of(nodes[0])["replicas"]["saves"]))
            lost.replace()
            assert join(nodes, lost.directory.name, peers=True) == newest
            assert train_peers(nodes, words, "resume") == trained
        assert not archive.keys(f"run/{newest}/")

        accepting.set()
        settle(nodes)
        assert nodes[0].row(f"run/{newest}")["safety"] == "archived"
        nodes[0].do("verify", f"run/{newest}")
        for node in nodes:
            node.unmount()
