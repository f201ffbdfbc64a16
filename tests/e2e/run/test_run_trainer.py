"""A real Trainer job on two hosts, which an ordinary user starts with one line on each."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from harness.namespaces import USER, as_ordinary_user
from harness.network import Network
from harness.runs import Task
from harness.system import BINARY, eventually, remove_tree
from harness.workloads import WORKLOADS, require

pytestmark = [pytest.mark.framework, pytest.mark.root, pytest.mark.timeout(400)]


def processes_on(host):
    """All in the network namespace that the test made for it, but the one that holds that."""
    holder = host.launcher[2]
    namespace = os.readlink(f"/proc/{holder}/ns/net")
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if entry.name != holder and os.readlink(entry / "ns/net") == namespace:
                found.append(int(entry.name))
    return found


def signal_all(hosts, number):
    for pid in [pid for host in hosts for pid in processes_on(host)]:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.fixture
def hosts(new_node):
    with Network() as network:
        made = [network.add(new_node()) for _ in range(2)]
        yield made
        signal_all(made, signal.SIGKILL)


@pytest.fixture
def srun(hosts, archive, scratch):
    """The hosts share a home, and each has its own mount in it."""
    require("torch", "transformers", "accelerate")
    home = scratch / "home"
    home.mkdir()
    for path in home, archive.root, *(host.directory for host in hosts):
        os.chown(path, USER, USER)
    become = as_ordinary_user(home)

    def start(run, rank, host, words):
        line = [BINARY, "run", home / "ckpt" / run, "--archive", archive.url, "--mirror-every=100"]
        line += ["--mountpoint", home / "ckpt", "--cache", host.cache, "--"]
        line += [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={rank}"]
        line += [f"--master-addr={hosts[0].peer_address}", WORKLOADS / "hf_preemptible.py", *words]
        slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "2", "SLURM_NODEID": str(rank)}
        site = {"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
        return Task(host, [*become, *line], env=slurm | site)

    return lambda run, *words: [start(run, *placed, words) for placed in enumerate(hosts)]


def digest_of(tasks, first_step):
    outputs = [task.finish()[0] for task in tasks]
    assert all(f"starting from step {first_step}\n" in output for output in outputs)
    [digest] = {re.search(r"has (\w{64})", output)[1] for output in outputs}
    return digest


def test_it_is_preempted_and_resumes_on_new_disks(srun, hosts, archive):
    tasks = srun("run", "--linger-at=6")
    for task in tasks:
        while task.line() != "lingering":
            pass
    signal_all(hosts, signal.SIGTERM)
    for task in tasks:
        # torchrun's status after a signal.
        assert "ckptfs:" not in task.finish(1)[1]
    wanted = {"model.safetensors", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"}
    assert wanted <= archive.names("run/checkpoint-6")

    for host in hosts:
        eventually(lambda: not processes_on(host), "nothing is left on the host")  # noqa: B023
        remove_tree(host.cache)
    resumed = digest_of(srun("run"), first_step=6)
    assert wanted <= archive.names("run/checkpoint-10")
    assert resumed == digest_of(srun("undisturbed"), first_step=0)
