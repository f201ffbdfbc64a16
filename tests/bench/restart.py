"""The rows about a restart from a distant store: its stalls, and the requests that it bills."""

import statistics
from functools import partial

import ranks
import shaper
from harness.archives import S3Archive
from harness.scale import requests_of
from harness.server import S3Server
from harness.system import MIB
from method import GIB, Bench, size_text, timed
from payload import CHECKPOINT, read_all, write_shards
from transfer import new_node


def stalls(bench: Bench) -> None:
    """A cold two-rank DCP resume behind the slow link, with one request in 100 stalled."""
    size, rows = bench.scaled(2 * GIB), []
    with (
        S3Server(bench.directory / "server") as server,
        ranks.start(bench.directory, size) as trainers,
    ):
        archive = S3Archive(server)
        with new_node(bench, archive) as node:
            trainers.save_and_load(node / CHECKPOINT)
            node.do("wait")
        for case, every in ("none", 0), ("1 in 100", 100):
            times = []
            for _ in range(bench.rounds(3)):
                with (
                    shaper.start(server.port, shaper.Shape(stall_every=every)) as endpoint,
                    new_node(bench, archive, endpoint=endpoint) as node,
                ):
                    times.append(trainers.load(node.latest("run")))
            # The best time would be that of the luckiest stalls.
            seconds = statistics.median(times)
            share = 100 * size / seconds / shaper.LINK_RATE
            rows.append([case, f"{seconds:.1f} s", f"{share:.0f}%"])
    header = [f"Requests stalled for {shaper.STALL} s", "Median time", "Share of the link"]
    bench.report.table(f"A cold DCP load of {size_text(size)} on two ranks", header, rows)
    bench.report.at_least("Cold DCP resume with stalls, share of a slow link", share, 90, "%")


def gets(bench: Bench) -> None:
    """The requests for 512 MiB read in order, at a latency of 80 ms."""
    size = bench.scaled(512 * MIB)
    shape = shaper.Shape(first_byte=0.080, connection_rate=90e6, link_rate=1.25e9)
    with S3Server(bench.directory / "server") as server:
        archive = S3Archive(server)
        with new_node(bench, archive) as node:
            write_shards(node / CHECKPOINT, size, 1)
            node.do("wait")
        with (
            shaper.start(server.port, shape) as endpoint,
            new_node(bench, archive, endpoint=endpoint) as node,
        ):
            path, before = node.latest("run"), requests_of(node)
            seconds = timed(partial(read_all, path, size)).wall
            count = requests_of(node) - before
    title = f"{size_text(size)} behind 80 ms to first byte, 90 MB/s a connection"
    bench.report.table(title, ["GETs", "Wall time"], [[str(count), f"{seconds:.1f} s"]])
    bench.report.at_most(f"GETs for {size_text(size)} read in order", count, 80, "")
