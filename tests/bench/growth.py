"""The rows about growth: a run of many checkpoints, and a checkpoint of many files."""

import os
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness.archives import S3Archive
from harness.checkpoints import safetensors_bytes, write_files
from harness.jobs import join
from harness.node import Node
from harness.scale import requests_of
from harness.server import S3Server
from harness.system import KIB, eventually, remove_tree
from method import Bench, timed
from payload import CHECKPOINT

# Large enough to be evicted.
WEIGHTS = safetensors_bytes(64 * KIB)
SAVE = {"model.safetensors": WEIGHTS, "trainer_state.json": b"{}"}
IDLE = 20


def finish(node: Node, *args: object) -> None:
    node.run("wait", node.path, *args, timeout=3600)


def save_alone(node: Node, step: int) -> None:
    """Until the checkpoint that it displaces has been evicted."""
    write_files(node / f"run/checkpoint-{step}", SAVE)
    eventually(lambda: f"evicted run/checkpoint-{step - 3}:" in node.log())
    time.sleep(0.1)


def requests_to(bench: Bench, archive: S3Archive, find: Callable[[Node], object], last: str) -> int:
    """All that a new node makes, from its mount on."""
    with closing(Node(bench.directory / "new", archive)) as node:
        assert str(find(node.mount())).endswith(last)
        requests = requests_of(node)
        node.kill()
    remove_tree(node.directory)
    return requests


def history(bench: Bench) -> None:
    """The cost of a save, of idling, and of `latest` and `join`, at 300 and 3,000 checkpoints."""
    rows, costs, report = [], [], bench.report
    timed_saves, saved = bench.rounds(20), 0
    with (
        S3Server(bench.directory / "server") as server,
        closing(Node(bench.directory / "node", archive := S3Archive(server))) as node,
    ):
        node.mount()
        for length in bench.scaled(300), bench.scaled(3000):
            for step in range(saved, length - timed_saves):
                write_files(node / f"run/checkpoint-{step}", SAVE)
                if step % 50 == 0:
                    finish(node)
            finish(node)
            saves = (partial(save_alone, node, s) for s in range(length - timed_saves, length))
            costs.append(statistics.median(timed(save, node.pid).cpu for save in saves))
            saved, last = length, f"checkpoint-{length - 1}"
            time.sleep(bench.scaled(IDLE))
            idle = timed(partial(time.sleep, bench.scaled(IDLE)), node.pid)
            latest = requests_to(bench, archive, lambda new: new.latest("run"), last)
            joined = requests_to(bench, archive, lambda new: join([new]), last)
            times = f"{costs[-1] * 1e3:.1f} ms", f"{100 * idle.cpu / idle.wall:.3f}%"
            rows.append([f"{length:,}", *times, str(latest), str(joined)])
            report.at_most(f"Requests for `latest` at {length:,} checkpoints", latest, 40, "")
            report.at_most(f"Requests for `join` at {length:,} checkpoints", joined, 40, "")
    header = ["Checkpoints", "CPU for a save", "Idle CPU", "Requests for `latest`", "For `join`"]
    report.table("A long run", header, rows)
    # The same CPU gives 1, and the rest is left for noise.
    report.at_most("CPU for a save at ten times the checkpoints", costs[1] / costs[0], 1.25)
    report.at_most("Idle CPU, in thousandths of a core", 1e3 * idle.cpu / idle.wall, 0, "")


def longest_stat(path: Path, action: Callable[[], object]) -> float:
    """While `action` runs. Each name is new, so that the kernel's cache cannot answer."""
    done, longest = threading.Event(), 0.0

    def watch() -> None:
        nonlocal longest
        while not done.wait(0.002):
            started = time.perf_counter()
            assert not os.path.exists(f"{path}/{started}")
            longest = max(longest, time.perf_counter() - started)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return longest


class Crowd(NamedTuple):
    cpu: float
    stats: list[float]
    requests: int


def live_and_die(node: Node, count: int) -> Crowd:
    """One checkpoint of `count` files is saved, evicted, removed, and purged from the trash."""

    def evict() -> None:
        node.run("evict", node / CHECKPOINT, timeout=3600)

    def remove() -> None:
        subprocess.run(["rm", "-r", node / CHECKPOINT], check=True)
        write_files(node / "run/checkpoint-2", SAVE)
        eventually(lambda: "to the archive's trash" in node.log(), timeout=3600)
        node.wait()
        time.sleep(2)  # the trash expires
        finish(node)

    node.mount(trash=1, settle=1)
    (elsewhere := node / "other").mkdir()
    files = {f"chunk.{i}": WEIGHTS for i in range(count - len(SAVE))}
    cpu = timed(partial(write_files, node / CHECKPOINT, SAVE | files), node.pid).cpu
    stats = [longest_stat(elsewhere, partial(finish, node)), longest_stat(elsewhere, evict)]
    before = requests_of(node)
    stats.append(longest_stat(elsewhere, remove))
    assert node.archive.names("run") == {"checkpoint-2"}
    assert len(node.archive.record_keys()) < 10
    return Crowd(cpu, stats, requests_of(node) - before)


def crowd(bench: Bench) -> None:
    """A checkpoint of 2,000 and of 20,000 files: CPU, other callers' waits, and its removal."""
    results, report = {}, bench.report
    with S3Server(bench.directory / "server") as server:
        for count in bench.scaled(2000), bench.scaled(20_000):
            with closing(Node(bench.directory / str(count), S3Archive(server))) as node:
                results[count] = live_and_die(node, count)
    rows = [
        [f"{count:,}", f"{cpu:.2f} s", *(f"{s * 1e3:.0f} ms" for s in stats), str(requests)]
        for count, (cpu, stats, requests) in results.items()
    ]
    header = ["Files", "CPU to write", "Longest `stat`: sealing", "Evicting", "Removing"]
    report.table("One checkpoint of many files", [*header, "Requests to remove"], rows)
    few, many = results.values()
    report.at_most("CPU to write ten times the files", many.cpu / few.cpu, 12.5)
    report.at_most(f"Longest stat beside {count:,} files", max(many.stats) * 1e3, 50, " ms")
    report.at_most("Requests to remove a file", many.requests / count, 1)
