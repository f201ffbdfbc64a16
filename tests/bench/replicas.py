"""The rows of replicas and shared downloads. The archive is behind the slow link."""

import os
import shutil
import socket
import ssl
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import torch

import shaper
from harness.archives import S3Archive
from harness.jobs import join, peers_of, replicate, together
from harness.node import Node
from harness.server import S3Server
from harness.system import MIB, eventually
from method import GIB, Bench, Cost, race, size_text, timed
from nodes import new_job, new_nodes, warm_memory
from payload import CHECKPOINT, drain, make_state, read_all, write_shards
from transfer import new_node

SETTLE = 2
SLOW_ARCHIVE = 20e6
steps = count(1)


@contextmanager
def slow_archive(
    server: S3Server, rate: float = shaper.LINK_RATE
) -> Iterator[Callable[[], S3Archive]]:
    """Gives a maker of empty buckets."""
    with shaper.start(server.port, shaper.Shape(link_rate=rate)) as endpoint:

        def make() -> S3Archive:
            archive = S3Archive(server)
            archive.options = {"endpoint": endpoint}
            return archive

        yield make


def save_shards(nodes: list[Node], source: Path) -> str:
    """Each node copies one shard of `source`. Returns the save's path in the mount."""
    save = f"run/checkpoint-{next(steps)}"
    (nodes[0] / save).mkdir()
    shards = sorted(source.glob("*.safetensors"))
    together(lambda rank: shutil.copy(shards[rank], nodes[rank] / save), range(len(nodes)))
    shutil.copy(source / "trainer_state.json", nodes[0] / save)
    return save


def await_seals(nodes: list[Node], save: str) -> None:
    while not all(f"part of {save}:" in node.log() for node in nodes):
        time.sleep(0.005)


def abandon(nodes: list[Node]) -> None:
    """Unmounting would wait for the uploads."""
    for node in nodes:
        node.lose()


def send_over_tls(key: Path, source: Path, target: Path) -> None:
    """What a copy needs at the least: read, encrypt, decrypt, write and sync."""
    sending, receiving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    sending.load_cert_chain(key)
    receiving.check_hostname, receiving.verify_mode = False, ssl.CERT_NONE
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        if (sender := os.fork()) == 0:
            with sending.wrap_socket(listener.accept()[0], True) as out, source.open("rb") as file:
                while data := file.read(MIB):
                    out.sendall(data)
            os._exit(0)
        if (receiver := os.fork()) == 0:
            with (
                receiving.wrap_socket(socket.create_connection(address)) as connection,
                target.open("wb") as copy,
            ):
                shutil.copyfileobj(connection.makefile("rb", MIB), copy, MIB)
                copy.flush()
                os.fsync(copy.fileno())
            os._exit(0)
    assert all(os.waitpid(pid, 0)[1] == 0 for pid in (sender, receiver))
    assert target.stat().st_size == source.stat().st_size


def sealed_to_safe(bench: Bench, archive: Callable[[], S3Archive], source: Path, size: int) -> None:
    key = bench.directory / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=bench"
    subprocess.run([*request.split(), "-keyout", key, "-out", key], check=True, capture_output=True)

    def plain() -> Cost:
        copies = {shard: bench.directory / shard.name for shard in source.glob("*.safetensors")}
        warm_memory(size)
        cost = timed(lambda: together(lambda one: send_over_tls(key, *one), copies.items()))
        for copy in copies.values():
            copy.unlink()
        return cost

    def replicated() -> Cost:
        with new_job(bench, archive(), 2, mirror_every=100) as nodes:
            save = save_shards(nodes, source)
            await_seals(nodes, save)
            cost = timed(partial(replicate, nodes[0], 600))
            abandon(nodes)
        return cost

    costs = race({"TLS": (bench.rounds(4), plain), "ckptfs": (bench.rounds(4), replicated)})
    rows = [[name, f"{cost.wall:.2f} s"] for name, cost in costs.items()]
    bench.report.table(f"Two nodes each send the other {size_text(size)}", ["By", "Time"], rows)
    ratio = costs["ckptfs"].wall / costs["TLS"].wall
    bench.report.at_most("From sealed to safe, over a plain TLS transfer", ratio, 1.5)


def save_while_copying(bench: Bench, archive: S3Archive, source: Path, size: int) -> None:
    state = make_state(size // 4)
    seconds: dict[str, list[float]] = defaultdict(list)
    with new_job(bench, archive, 2, mirror_every=100, keep=1, settle=SETTLE) as nodes:

        def saves() -> Iterator[float]:
            """Each replaces the one before, whose memory the next one reuses."""
            paths = [nodes[0] / f"run/step-{next(steps)}.pt" for _ in range(10)]
            for at, path in enumerate(paths):
                wall = timed(partial(torch.save, state, path)).wall
                paths[at - 1].unlink(missing_ok=True)
                if at >= 2:
                    yield wall
            paths[-1].unlink()

        def received() -> int:
            return min(int(peers_of(node)["replicas"]["received_bytes"]) for node in nodes)

        for _ in range(bench.rounds(3)):
            os.sync()
            seconds["idle"] += saves()
            before = received()
            save_shards(nodes, source)
            eventually(lambda: received() > before, timeout=120)  # noqa: B023
            for wall in saves():
                if received() < before + size or not seconds["replicating"]:
                    seconds["replicating"].append(wall)
            replicate(nodes[0], 600)
        abandon(nodes)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [[name, str(len(seconds[name])), f"{medians[name] * 1000:.0f} ms"] for name in seconds]
    title = f"torch.save of {size_text(size // 4)} while {size_text(size)} a node is replicated"
    bench.report.table(title, ["The mount is", "Saves", "Median"], rows)
    ratio = medians["replicating"] / medians["idle"]
    bench.report.at_most("A save during replication, over an idle one (medians)", ratio, 1.25)


def resume(nodes: list[Node], save: str) -> tuple[float, float]:
    """The times of `join`, and of each node's read of its own shard."""

    def read(rank: int) -> None:
        with sorted((nodes[rank] / save).glob("*.safetensors"))[rank].open("rb", 0) as file:
            assert drain(file, bytearray(8 * MIB)) == os.fstat(file.fileno()).st_size

    started = time.perf_counter()
    assert join(nodes, "next", peers=True) == Path(save).name
    return time.perf_counter() - started, timed(lambda: together(read, range(len(nodes)))).wall


def lose_a_node(bench: Bench, server: S3Server, sources: dict[int, Path]) -> None:
    rows, joins = [], []
    totals: dict[str, float] = {}
    size = max(sources)
    with slow_archive(server, SLOW_ARCHIVE) as archive:
        for origin, part, lost in (
            ("a replica", min(sources), 0),
            ("a replica", min(sources), 1),
            ("a replica", size, 0),
            ("a replica", size, 1),
            ("the archive", size, 1),
        ):
            bucket = archive()
            # The upload is not timed, and so goes round the slow link.
            fast = {"endpoint": server.endpoint} if origin == "the archive" else {}
            with new_job(bench, bucket, 2, mirror_every=100, settle=SETTLE, **fast) as nodes:
                save = save_shards(nodes, sources[part])
                flag = "--archived" if fast else "--replicated"
                nodes[0].do("wait", "run", flag)
                nodes[lost].replace(**bucket.options)
                warm_memory(part)
                joined, read = resume(nodes, save)
                abandon(nodes)
            rows.append([origin, size_text(part), str(lost), f"{joined:.1f} s", f"{read:.1f} s"])
            joins += [] if fast else [joined]
            if part == size:
                totals[origin] = max(totals.get(origin, 0.0), joined + read)
    header = ["From", "Part", "Lost rank", "join", "Reading"]
    bench.report.table("Resuming after one of two nodes is replaced", header, rows)
    limit = 1000 * (2 + SETTLE)
    bench.report.at_most("join after a loss, nothing archived", 1000 * max(joins), limit, " ms")
    ratio = totals["the archive"] / totals["a replica"]
    bench.report.at_least("From a loss to the last byte, against a 20 MB/s archive", ratio, 5)


def replicas(bench: Bench) -> None:
    """Replicating a save among peers, and resuming from it."""
    size = bench.scaled(GIB)
    sources = {part: bench.directory / str(part) for part in (size // 16, size)}
    for part, source in sources.items():
        write_shards(source, 2 * part, 2)
    with S3Server(bench.directory / "server") as server:
        with slow_archive(server) as archive:
            sealed_to_safe(bench, archive, sources[size], size)
            save_while_copying(bench, archive(), sources[size], size)
        lose_a_node(bench, server, sources)


def fleet(bench: Bench) -> None:
    """Eight read-only nodes read one archived checkpoint."""
    size, members = bench.scaled(GIB), 8
    downloads: dict[str, float] = {}

    def read_everything(nodes: list[Node], rank: int) -> None:
        read_all(nodes[rank] / CHECKPOINT, size)

    def read_shard(nodes: list[Node], rank: int) -> None:
        name = f"model-{rank + 1:05}-of-{members:05}.safetensors"
        with (nodes[rank] / CHECKPOINT / name).open("rb", 0) as file:
            assert drain(file, bytearray(8 * MIB)) >= size // members

    def attempt(name: str, read: Callable[[list[Node], int], None], peers: bool) -> Cost:
        with new_nodes(bench, archive, members, read_only=True) as nodes:
            if peers:
                join(nodes, f"fleet-{next(steps)}", peers=True)
            together(lambda node: list((node / CHECKPOINT).iterdir()), nodes)
            cost = timed(lambda: together(partial(read, nodes), range(members)))
            fetched = sum(node.transferred("downloaded") for node in nodes) / size
        downloads[name] = max(downloads.get(name, 0), fetched)
        return cost

    with S3Server(bench.directory / "server") as server, slow_archive(server) as make:
        archive = make()
        with new_node(bench, archive, endpoint=server.endpoint) as node:
            write_shards(node / CHECKPOINT, size, members)
            node.do("wait")
        cases = {
            "everything, as peers": (1, read_everything, True),
            "everything, alone": (1, read_everything, False),
            "its shard, as peers": (3, read_shard, True),
            "its shard, alone": (3, read_shard, False),
        }
        costs = race(
            {
                name: (bench.rounds(rounds), partial(attempt, name, read, peers))
                for name, (rounds, read, peers) in cases.items()
            }
        )
    rows = [[name, f"{costs[name].wall:.1f} s", f"{downloads[name]:.2f}"] for name in cases]
    header = ["Each node reads", "Time", "Downloaded, over its size"]
    bench.report.table(f"{members} nodes and a checkpoint of {size_text(size)}", header, rows)
    work = "Eight peers read everything: downloads over its size"
    bench.report.at_most(work, downloads["everything, as peers"], 1.1)
    ratio = costs["its shard, as peers"].wall / costs["its shard, alone"].wall
    bench.report.at_most("Each peer reads its shard, over the time without peers", ratio, 1)
