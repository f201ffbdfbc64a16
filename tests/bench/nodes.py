"""The rows of several nodes, which are daemons on this machine that talk over loopback."""

import asyncio
import math
import os
import shutil
import socket
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import ranks
from harness.archives import S3Archive
from harness.jobs import dcp_parts, join, peers_of, save_parts, together
from harness.node import Node
from harness.server import S3Server
from harness.simulated_peers import SimulatedJob, simulate_save
from harness.system import MIB, eventually, remove_tree
from method import CKPTFS, GIB, Bench, Cost, cpu_seconds, peak_memory, race, size_text, timed, turns
from payload import CHECKPOINT, read_all, write_shards
from transfer import new_node

PLAIN = "plain directory"
steps = count(1)


@contextmanager
def new_nodes(
    bench: Bench, archive: S3Archive, size: int, **options: object
) -> Iterator[list[Node]]:
    directory = bench.directory / "job"
    with ExitStack() as cleanup:
        nodes = [
            cleanup.enter_context(closing(Node(directory / f"node{rank}", archive)))
            for rank in range(size)
        ]
        together(lambda node: node.mount(True, **options), nodes)
        yield nodes
    remove_tree(directory)


@contextmanager
def new_job(bench: Bench, archive: S3Archive, size: int, **options: object) -> Iterator[list[Node]]:
    with new_nodes(bench, archive, size, **options) as nodes:
        join(nodes, peers=True)
        yield nodes


def dcp_saves(bench: Bench, nodes: list[Node]) -> None:
    size = bench.scaled(256 * MIB)
    (bench.directory / "plain").mkdir()
    places = {PLAIN: [bench.directory / "plain"] * 2, CKPTFS: [node / "run" for node in nodes]}
    best: dict[str, float] = defaultdict(lambda: math.inf)
    with ranks.start(bench.directory, size) as pair:
        for name in turns(dict.fromkeys(places, bench.rounds(24))):
            os.sync()
            step = f"step-{next(steps)}"
            seconds, _ = pair.save_and_load(*(place / step for place in places[name]))
            best[name] = min(best[name], seconds)
            shutil.rmtree(places[name][0] / step)
    rows = [[name, f"{seconds * 1000:.0f} ms"] for name, seconds in best.items()]
    bench.report.table(f"Two-node DCP save of {size_text(size)}", ["On", "Time"], rows)
    bench.report.at_most(
        "Two-node DCP save, over a plain directory", best[CKPTFS] / best[PLAIN], 1.1
    )


def median_time(call: Callable[[int], object], times: int) -> float:
    return statistics.median(timed(partial(call, i)).wall for i in range(times))


def round_trip() -> float:
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        echo, _ = server.accept()

    def serve() -> None:
        while data := echo.recv(1):
            echo.send(data)

    threading.Thread(target=serve, daemon=True).start()
    with client:
        return median_time(lambda _: (client.send(b"x"), client.recv(1)), 500)


def time_calls(directory: Path, times: int) -> dict[str, float]:
    directory.mkdir(exist_ok=True)
    calls: dict[str, Callable[[int], object]] = {
        "mkdir": lambda i: (directory / f"d{i}").mkdir(),
        "create and close": lambda i: (directory / f"f{i}").write_bytes(b"x"),
        "stat": lambda i: (directory / f"f{i}").stat(),
        "stat of a missing name": lambda i: (directory / f"none{i}").exists(),
        "rename": lambda i: (directory / f"f{i}").rename(directory / f"g{i}"),
        "unlink": lambda i: (directory / f"g{i}").unlink(),
        "rmdir": lambda i: (directory / f"d{i}").rmdir(),
    }
    return {name: median_time(call, times) for name, call in calls.items()}


def calls_on_names(bench: Bench, node: Node) -> None:
    """On rank 1, in the shared run and beside it."""
    times, trip = bench.scaled(320), round_trip()
    alone, shared = (time_calls(node / name, times) for name in ("alone", "run"))
    rows = [[name, f"{alone[name] * 1e6:.0f} µs", f"{shared[name] * 1e6:.0f} µs"] for name in alone]
    title = f"Median calls on rank 1, with a round trip of {trip * 1e6:.0f} µs"
    bench.report.table(title, ["Call", "Outside the run", "In the shared run"], rows)
    added = max(shared[name] - alone[name] - trip for name in alone)
    bench.report.at_most("A call on a name, beyond the round trip", added * 1e6, 1000, " µs")


def warm_memory(size: int) -> None:
    """A virtual machine's first use of a page can cost more than filling it does."""
    assert len(b"x" * 2 * size) > 0


def reads(bench: Bench, server: S3Server, nodes: list[Node]) -> None:
    size, archive = bench.scaled(GIB), S3Archive(server)
    with new_node(bench, archive) as node:
        write_shards(node / CHECKPOINT, size, 1)
        node.do("wait")

    def from_peer() -> Cost:
        # Under a temporary name, so that it is not uploaded.
        name = f"run/step-{next(steps)}.tmp"
        write_shards(nodes[1] / name, size, 1)
        os.sync()
        warm_memory(size)
        cost = timed(partial(read_all, nodes[0] / name, size), nodes[0].pid)
        shutil.rmtree(nodes[1] / name)
        return cost

    def cold() -> Cost:
        with new_node(bench, archive) as node:
            path = node.latest("run")
            warm_memory(size)
            return timed(partial(read_all, path, size), node.pid)

    costs = race(
        {"a peer, over TLS": (bench.rounds(3), from_peer), "MinIO": (bench.rounds(3), cold)}
    )
    rows = [[name, f"{cost.wall:.2f} s"] for name, cost in costs.items()]
    bench.report.table(f"Reading {size_text(size)}", ["From", "Time"], rows)
    ratio = costs["a peer, over TLS"].wall / costs["MinIO"].wall
    bench.report.at_most("A read from a peer, over a cold read from MinIO", ratio, 1)


def cost_of_save(leader: Node, size: int, save: Callable[[], object]) -> list[str]:
    before = peers_of(leader)["requests_served"]
    cost = timed(save, leader.pid)
    messages = (peers_of(leader)["requests_served"] - before) / (size - 1)
    idle = cpu_seconds(leader.pid)
    time.sleep(5)
    idle = (cpu_seconds(leader.pid) - idle) / 5
    memory = peak_memory(leader.pid)
    return [f"{messages:.0f}", f"{cost.cpu:.2f} s", f"{idle:.1%}", f"{memory:.0f} MiB"]


def commit_delay(nodes: list[Node]) -> float:
    """Saves, and returns the time from the last node's seal to the commit."""
    name = f"step-{next(steps)}"
    save_parts(nodes, name, dcp_parts(len(nodes), name))
    for node in nodes:
        while f"part of run/{name}:" not in node.log():
            time.sleep(0.01)
    sealed = time.monotonic()
    eventually(lambda: f"committed run/{name}:" in nodes[0].log(), timeout=120)
    return time.monotonic() - sealed


def messages(bench: Bench, server: S3Server) -> None:
    rows = []
    for size in 4, 16:
        with new_job(bench, S3Archive(server), size, settle=None) as nodes:
            cells = cost_of_save(nodes[0], size, partial(commit_delay, nodes))
            delay = statistics.median(commit_delay(nodes) for _ in range(bench.rounds(3)))
        rows.append([f"{size} daemons", *cells, f"{delay:.1f} s"])

    async def simulate(node: Node, size: int) -> None:
        async with SimulatedJob(node, size, bench.directory, f"job{size}") as others:
            loop = asyncio.get_running_loop()

            def save() -> None:
                saving = simulate_save(node, others, "step-1")
                assert asyncio.run_coroutine_threadsafe(saving, loop).result() == size - 1

            cells = await asyncio.to_thread(cost_of_save, node, size, save)
            rows.append([f"{size:,}, simulated", *cells, "-"])

    for size in 16, max(bench.scaled(1000), 17):
        with new_node(bench, S3Archive(server), settle=None) as node:
            asyncio.run(simulate(node, size))
            join([node])
    header = ["Nodes", "Messages a node", "CPU", "Idle CPU", "Peak memory", "Seal to commit"]
    bench.report.table("Rank 0 and one save", header, rows)


def peers(bench: Bench) -> None:
    """One directory across nodes: saves, calls on names, reads and messages."""
    with S3Server(bench.directory / "server") as server:
        with new_job(bench, S3Archive(server), 2, settle=None) as nodes:
            dcp_saves(bench, nodes)
            calls_on_names(bench, nodes[1])
            reads(bench, server, nodes)
        messages(bench, server)
