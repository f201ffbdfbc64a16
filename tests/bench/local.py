"""The rows that stay on the node: saves and warm loads, a save during an upload, small files."""

import math
import os
import shutil
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

import safetensors.torch
import torch

import ranks
import tools
from harness.archives import S3Archive
from harness.node import Node
from harness.server import S3Server
from harness.system import KIB, MIB, eventually
from method import CKPTFS, GIB, Bench, Report, size_text, timed, turns, variables
from payload import State, assert_same, load_safetensors, make_state, write_shards

PLAIN = "plain directory"
CONTROL = "second plain directory (control)"
ORDINARY = "ckptfs without passthrough"
SAVES = ["torch.save", "safetensors save", "DCP save"]
LOADS = ["torch.load", "safetensors load", "DCP load"]
SMALL_WRITES = "4 KiB writes"
KINDS = {"Saves": SAVES, "Warm loads": LOADS, SMALL_WRITES: [SMALL_WRITES]}
SLOW = {tools.RCLONE, tools.S3FS, tools.CONNECTOR}
SAVE_SIZE = 256 * MIB
CYCLES = 3

Seconds = dict[str, float]
steps = count(1)


def mount_all(
    bench: Bench, archive: S3Archive, names: list[str], cleanup: ExitStack
) -> dict[str, Path]:
    """An empty directory on each contender."""
    places = {PLAIN: bench.directory / "plain", CONTROL: bench.directory / "control"}
    for name, data_path in ((CKPTFS, "passthrough"), (ORDINARY, "ordinary")):
        node = Node(bench.directory / data_path, S3Archive(archive.server), data_path)
        status = cleanup.enter_context(closing(node)).mount(settle=None).status()
        if status["data_path"] == data_path:
            places[name] = node / "run"
        else:
            print(f"Skipping {data_path}: {status['data_path_reason']}", file=sys.stderr)
    for tool in names if tools.DIRECTORY else []:
        mount = tools.mount(tool, archive, bench.directory / tool.split()[0])
        places[tool] = cleanup.enter_context(mount).path / tool.split()[0]
    for place in places.values():
        place.mkdir()
    return places


def save_and_load(
    save: Callable[[], object], load: Callable[[], State], state: State
) -> tuple[float, float]:
    loaded: State = {}
    seconds = timed(save).wall, timed(lambda: loaded.update(load())).wall
    assert_same(loaded, state)
    return seconds


def write_pages(path: Path, size: int) -> None:
    page = os.urandom(4 * KIB)
    with open(path, "wb", buffering=0) as file:
        for _ in range(size // len(page)):
            file.write(page)


def cycle(place: Path, state: State, size: int, pair: ranks.Ranks | None) -> Seconds:
    """Everything is deleted before it has settled, so no upload runs meanwhile."""
    seconds: Seconds = {}
    formats = [("pt", torch.save, torch.load)]
    if pair:
        formats.append(("safetensors", safetensors.torch.save_file, load_safetensors))
    for (suffix, save, load), saving, loading in zip(formats, SAVES, LOADS, strict=False):
        path = place / f"step-{next(steps)}.{suffix}"
        seconds[saving], seconds[loading] = save_and_load(
            partial(save, state, path), partial(load, path), state
        )
        path.unlink()
    path = place / f"step-{next(steps)}"
    if pair:
        seconds["DCP save"], seconds["DCP load"] = pair.save_and_load(path)
        shutil.rmtree(path)
    seconds[SMALL_WRITES] = timed(partial(write_pages, path, size // 4)).wall
    path.unlink()
    return seconds


def connector_cycle(archive: S3Archive, state: State) -> Seconds:
    client, url = tools.connector(archive), f"{archive.url}/connector.pt"

    def save() -> None:
        with client.writer(url) as writer:
            torch.save(state, writer)

    seconds = save_and_load(save, lambda: torch.load(client.reader(url)), state)
    return dict(zip(("torch.save", "torch.load"), seconds, strict=True))


def best_times(
    bench: Bench, cycles: Mapping[str, Callable[[], Seconds]], rounds: int
) -> dict[str, Seconds]:
    best: dict[str, Seconds] = {name: {} for name in cycles}
    for name in turns({name: bench.rounds(1 if name in SLOW else rounds) for name in cycles}):
        os.sync()
        for _ in range(bench.rounds(2 if name in SLOW else CYCLES)):
            for work, seconds in cycles[name]().items():
                best[name][work] = min(seconds, best[name].get(work, math.inf))
    return best


def show_ratios(bench: Bench, best: dict[str, Seconds], what: str) -> None:
    works = [*SAVES, *LOADS, SMALL_WRITES]
    rows = [[PLAIN, *(f"{best[PLAIN][work] * 1000:.0f} ms" for work in works)]]
    for name, times in list(best.items())[1:]:
        ratios = (f"{times[w] / best[PLAIN][w]:.2f}" if w in times else "-" for w in works)
        rows.append([name, *ratios])
    size = size_text(bench.scaled(SAVE_SIZE))
    title = f"{what} of {size}, as ratios over the plain directory's time"
    bench.report.table(title, ["", *works], rows)


def worst(best: dict[str, Seconds], name: str, works: list[str]) -> float:
    return max(best[name][work] / best[PLAIN][work] for work in works)


def judge_saves(report: Report, best: dict[str, Seconds]) -> None:
    for what, works in KINDS.items() if CKPTFS in best else []:
        report.at_most(f"{what}, over a plain directory", worst(best, CKPTFS, works), 1.05)
        if tools.RCLONE in best:
            lead = min(best[tools.RCLONE][work] / best[CKPTFS][work] for work in works)
            report.at_least(f"{what}, speed over rclone mount's", lead, 3)
    for what, works, limit in ("Saves", SAVES, 1.5), ("First loads", LOADS, 2.5):
        ratio = worst(best, ORDINARY, works)
        report.at_most(f"{what} without passthrough, over a plain directory", ratio, limit)


def saves(bench: Bench) -> None:
    """Saves, warm loads and 4 KiB writes, with and without passthrough."""
    size = bench.scaled(SAVE_SIZE)
    state = make_state(size)
    with ExitStack() as cleanup:
        pair = cleanup.enter_context(ranks.start(bench.directory, size))
        archive = S3Archive(cleanup.enter_context(S3Server(bench.directory / "server")))
        cleanup.enter_context(variables(archive.env))
        places = mount_all(bench, archive, [tools.RCLONE, tools.S3FS], cleanup)
        # On s3fs, safetensors' save gives EIO.
        cycles: dict[str, Callable[[], Seconds]] = {
            name: partial(cycle, place, state, size, None if name == tools.S3FS else pair)
            for name, place in places.items()
        }
        if tools.DIRECTORY:
            cycles[tools.CONNECTOR] = partial(connector_cycle, archive, state)
        best = best_times(bench, cycles, rounds=4)

    show_ratios(bench, best, "Saves and warm loads")
    for work, label in (("torch.save", "torch.save"), ("torch.load", "Warm torch.load")):
        bars = {name: times[work] for name, times in best.items() if name != CONTROL}
        bench.report.panels[f"{label} of {size_text(size)}"] = bars
    judge_saves(bench.report, best)


def busy(bench: Bench) -> None:
    """A save while an earlier one uploads."""
    size, earlier = bench.scaled(SAVE_SIZE), bench.scaled(GIB)
    state = make_state(size)
    seconds: dict[str, list[float]] = defaultdict(list)
    server = S3Server(bench.directory / "server")
    with server, closing(Node(bench.directory / "node", S3Archive(server))) as node:
        # A real server would not take the node's processor.
        assert server.process
        for thread in os.listdir(f"/proc/{server.process.pid}/task"):
            os.sched_setscheduler(int(thread), os.SCHED_IDLE, os.sched_param(0))
        node.mount(settle=None, keep=1)

        def save() -> float:
            path = node / f"step-{next(steps)}.pt"
            wall = timed(partial(torch.save, state, path)).wall
            path.unlink()
            return wall

        for step in range(1, bench.rounds(2) + 1):
            seconds["idle"] += [save() for _ in range(8)]
            sent = node.transferred("uploaded")
            write_shards(node / f"run/checkpoint-{step}", earlier, 1)
            eventually(lambda: node.transferred("uploaded") > sent + earlier / 16, timeout=120)  # noqa: B023
            while True:
                wall = save()
                if node.transferred("uploaded") > sent + earlier and seconds["uploading"]:
                    break
                seconds["uploading"].append(wall)
            node.do("wait")
            os.sync()

    rows = [
        [
            name,
            str(len(times)),
            *(f"{pick(times) * 1000:.0f} ms" for pick in (min, statistics.median)),
        ]
        for name, times in seconds.items()
    ]
    title = f"torch.save of {size_text(size)} while {size_text(earlier)} uploads at full speed"
    bench.report.table(title, ["The mount is", "Saves", "Best", "Median"], rows)
    ratio = statistics.median(seconds["uploading"]) / statistics.median(seconds["idle"])
    bench.report.at_most(
        "A save during an upload, over one on an idle mount (medians)", ratio, 1.25
    )


def churn(place: Path, number: int) -> Seconds:
    directory = place / f"step-{next(steps)}"
    directory.mkdir()
    paths = [directory / f"chunk.{i}" for i in range(number)]
    seconds = {
        "create": timed(lambda: [path.write_bytes(b"x" * KIB) for path in paths]).wall,
        "stat": timed(lambda: [path.stat() for path in paths]).wall,
        "unlink": timed(lambda: list(map(os.unlink, paths))).wall,
    }
    directory.rmdir()
    return seconds


def files(bench: Bench) -> None:
    """Create, stat and unlink 10,000 small files."""
    number = bench.scaled(10_000)
    with ExitStack() as cleanup:
        archive = S3Archive(cleanup.enter_context(S3Server(bench.directory / "server")))
        places = mount_all(bench, archive, [tools.RCLONE], cleanup)
        tries: dict[str, list[Seconds]] = {name: [] for name in places}
        for name in turns(
            {name: bench.rounds(1 if name == tools.RCLONE else 3) for name in places}
        ):
            os.sync()
            tries[name].append(churn(places[name], number))
    best = {name: min(seen, key=lambda s: sum(s.values())) for name, seen in tries.items()}
    totals = {name: sum(seconds.values()) for name, seconds in best.items()}
    rows = [[name, *(f"{s:.2f} s" for s in (*best[name].values(), totals[name]))] for name in best]
    bench.report.table(f"{number:,} files of 1 KiB", ["", *best[PLAIN], "all"], rows)
    if tools.RCLONE in totals:
        lead = totals[tools.RCLONE] / totals.get(CKPTFS, totals[ORDINARY])
        bench.report.at_least("Small files, speed over rclone mount's", lead, 1)
