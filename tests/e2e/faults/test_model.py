"""Seeded random saves, renames, deletions, reads and crashes, compared with a model."""

import random
from collections import Counter

import pytest

from harness.model import World
from harness.s3_proxy import Proxy, Reply, s3_error

# The seeds past the first run only with --long.
SEEDS = [pytest.param(seed, marks=[pytest.mark.only_long] if seed else []) for seed in range(32)]

pytestmark = [pytest.mark.long, pytest.mark.parametrize("seed", SEEDS)]


def play(world, kills, tally, enough=lambda: True):
    try:
        while world.counts["kills"] < kills or not enough():
            world.step(kill_chance=0.4)
        world.finish()
    except BaseException:
        print("\n".join(world.history[-30:]))
        raise
    tally["random operations"] += world.counts["steps"]
    tally["random kills"] += world.counts["kills"]


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1]) if data else data


class Saboteur:
    """Spoils one request in four, each in one of the ways that S3 or a network can."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.counts = Counter()

    def __call__(self, request):
        if self.dice.random() >= 0.25:
            return request.forward()
        faults = ["500", "503", "reset", "lost reply"]
        if request.command == "GET":
            faults += ["short body"] + ["flipped bit"] * ("range" in request.headers)
        if request.command == "PUT" and request.body:
            faults += ["damaged upload"]
        if "x-amz-copy-source" in request.headers or request.command == "POST":
            faults += ["error inside 200"]
        fault = self.dice.choice(faults)
        self.counts[fault] += 1
        return self.inject(fault, request)

    def inject(self, fault, request):
        if fault in ("500", "503"):
            return s3_error(int(fault), "InternalError" if fault == "500" else "SlowDown")
        if fault == "error inside 200":
            return s3_error(200, "InternalError")
        if fault == "reset":
            return None
        if fault == "damaged upload":
            request.body = flipped(request.body)
        reply = request.forward()
        if fault == "flipped bit":
            return Reply(reply.status, flipped(reply.body), reply.headers)
        reply.cut = fault == "short body"
        return None if fault == "lost reply" else reply


def test_the_mount_follows_the_model(node, new_node, scratch, seed, long_run, tally):
    play(World(node, new_node, scratch / "plain", seed), 16 if long_run else 12, tally)


@pytest.mark.s3
@pytest.mark.minio
def test_it_does_so_while_the_archive_misbehaves(node, new_node, scratch, seed, long_run, tally):
    saboteur = Saboteur(seed)
    kills, faults = (16, 315) if long_run else (3, 50)
    with Proxy(node.archive.server.port, saboteur) as proxy:
        node.fixed_options = {"endpoint": proxy.endpoint}
        world = World(node, new_node, scratch / "plain", 100 + seed)
        play(world, kills, tally, lambda: saboteur.counts.total() >= faults)
        node.unmount()
    tally["injected faults"] += saboteur.counts.total()
