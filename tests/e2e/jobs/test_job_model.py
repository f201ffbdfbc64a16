"""Seeded random saves, rotations, kills, losses and restarts of a job."""

import random
import shutil
import time

import pytest

from harness.checkpoints import read_files, write_files
from harness.jobs import dcp_parts, join, replicate, save_parts, settle, together
from harness.scenes import listing
from harness.system import KIB, eventually

NODES = 3


class Job:
    def __init__(self, nodes, dice, peers):
        self.nodes = nodes
        self.peers = peers
        self.dice = dice
        self.saved = {}  # by step: what the latest attempt to get that far wrote
        self.step = 0  # of the last whole save
        self.safe = 0  # the newest that is known to be committed or replicated

    def save(self):
        self.step += 1
        parts = dcp_parts(NODES, self.dice.random(), 80 * KIB)
        self.saved[self.step] = save_parts(self.nodes, f"step-{self.step}", parts)

    def rotate(self):
        for step in range(1, self.step - 1):
            shutil.rmtree(self.nodes[0] / f"run/step-{step}", ignore_errors=True)

    def archive(self):
        self.dice.choice(self.nodes).wait("run", archived=True)
        self.safe = self.step

    def replicate(self):
        replicate(self.dice.choice(self.nodes))
        self.safe = self.step

    def kill(self):
        node = self.dice.choice(self.nodes)
        node.kill()
        node.remount()

    def restart(self, least=None):
        self.dice.shuffle(self.nodes)
        name = join(self.nodes, peers=self.peers)
        resumed = int(name.removeprefix("step-")) if name else 0
        assert (self.step if least is None else least) <= resumed <= self.step
        for node in self.nodes:
            steps = [int(name.removeprefix("step-")) for name in listing(node / "run")]
            assert max(steps, default=0) == resumed
            assert not name or read_files(node / "run" / name) == self.saved[resumed]
        self.step = resumed
        # A save that was carried over is safe again only once it has new replicas.
        if self.peers:
            replicate(self.nodes[0])
        self.safe = resumed

    def interrupt(self):
        for rank, part in enumerate(dcp_parts(NODES, "interrupted", 80 * KIB)):
            if rank != self.step % NODES:
                write_files(self.nodes[rank] / f"run/step-{self.step + 1}", part)
        self.restart()

    def lose(self):
        self.dice.choice(self.nodes).replace()
        self.restart(least=self.safe)


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.only_long) for seed in range(1, 24))]
)
@pytest.mark.parametrize("peers", [False, True], ids=["plain", "replicas"])
def test_random_lives_of_a_job(new_job, new_node, archive, long_run, tally, seed, peers):
    dice = random.Random(seed)
    every = (100, 1, 3)[seed % 3] if peers else 1 + seed % 3
    job = Job(new_job(NODES, peers, keep=2, mirror_every=every), dice, peers)
    weights = {job.save: 8, job.rotate: 2, job.archive: 1, job.kill: 2}
    weights |= {job.restart: 1, job.interrupt: 1, job.lose: 1}
    if peers:
        weights |= {job.replicate: 4, job.lose: 3}
    for action in dice.choices(list(weights), list(weights.values()), k=40 if long_run else 15):
        print(action.__name__, job.step)
        action()
        time.sleep(dice.choice([0, 0.1, 0.3, 0.6]))
        tally["random operations on a job"] += 1

    job.save()
    job.archive()
    settle(job.nodes)
    together(lambda node: node.unmount(), job.nodes)
    observer = new_node().mount()
    assert observer.latest("run").name == f"step-{job.step}"
    for name in listing(observer / "run"):
        assert read_files(observer / "run" / name) == job.saved[int(name.removeprefix("step-"))]
    eventually(lambda: archive.files(f"run/step-{job.step}") == job.saved[job.step])
