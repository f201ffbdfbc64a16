"""How everything is timed, and what a row of the benchmark hands back.

Single timings vary severalfold on a shared machine. So each round takes the contenders in a new
order, and only the best time counts.
"""

import mmap
import os
import random
import re
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from harness.system import KIB, MIB

GIB = 1024 * MIB
CKPTFS = "ckptfs"


class Cost(NamedTuple):
    wall: float
    cpu: float


class Finding(NamedTuple):
    work: str
    target: str
    measured: str
    met: bool


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    panels: dict[str, dict[str, float]] = field(default_factory=dict)  # seconds, for the chart

    def table(self, title: str, header: list[str], rows: list[list[str]]) -> None:
        print(f"{title}\n")
        for cells in (header, ["---"] * len(header), *rows):
            print(f"| {' | '.join(cells)} |")
        print(flush=True)

    def at_most(self, work: str, value: float, limit: float, unit: str = "x") -> None:
        digits = 2 if unit == "x" else 0
        shown = f"{value:.{digits}f}"
        self.findings.append(
            Finding(work, f"at most {limit:g}{unit}", shown + unit, float(shown) <= limit)
        )

    def at_least(self, work: str, value: float, limit: float, unit: str = "x") -> None:
        digits = 1 if unit == "x" else 0
        self.findings.append(
            Finding(work, f"at least {limit:g}{unit}", f"{value:.{digits}f}{unit}", value >= limit)
        )


class Bench(NamedTuple):
    directory: Path  # empty, and the row's own
    report: Report
    shrink: int

    def scaled(self, amount: int) -> int:
        return max(1, amount // self.shrink)

    def rounds(self, count: int) -> int:
        return count if self.shrink == 1 else 1


def turns(rounds: Mapping[str, int]) -> Iterator[str]:
    """Each contender's name as often as it has rounds, shuffled anew in each round."""
    for done in range(max(rounds.values())):
        names = [name for name, count in rounds.items() if count > done]
        yield from random.sample(names, len(names))


def race(contenders: Mapping[str, tuple[int, Callable[[], Cost]]]) -> dict[str, Cost]:
    """The least wall time and the least CPU time of each, given its rounds and its attempt."""
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for name in turns({name: rounds for name, (rounds, _) in contenders.items()}):
        os.sync()
        costs[name].append(contenders[name][1]())
    return {name: Cost(*map(min, zip(*seen, strict=True))) for name, seen in costs.items()}


def cpu_seconds(pid: int | None) -> float:
    """Of a running process, or with None, of this one and of its children that have ended."""
    if pid is None:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime
    return time.clock_gettime(~pid << 3 | 2)  # as clock_getcpuclockid() numbers it


def timed(action: Callable[[], object], pid: int | None = None) -> Cost:
    started, cpu = time.perf_counter(), cpu_seconds(pid)
    kept = action()  # freeing what was loaded is no part of loading it
    cost = Cost(time.perf_counter() - started, cpu_seconds(pid) - cpu)
    del kept
    return cost


def touch_memory(size: int) -> None:
    """A virtual machine can give free memory back to its host within seconds. Whoever uses it next
    pays more for that than for the work, so each try begins by using some and freeing it."""
    mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def peak_memory(pid: int | None) -> float:
    """The greatest resident size so far, in MiB."""
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match
    return int(match[1]) * KIB / MIB


def size_text(size: int) -> str:
    return f"{size / GIB:g} GiB" if size >= GIB else f"{size / MIB:g} MiB"


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
