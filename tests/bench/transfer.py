"""The rows that move data: mirroring, cold reads, a slow link, and one tensor."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import shaper
import tools
from harness.archives import S3Archive
from harness.node import Node
from harness.s3_servers import SecureMinio
from harness.scale import fetched_at_rest
from harness.server import S3Server
from harness.system import MIB, eventually, remove_tree
from method import CKPTFS, GIB, Bench, Cost, race, size_text, timed, touch_memory, variables
from payload import (
    CHECKPOINT,
    State,
    assert_same,
    drain,
    make_state,
    read_all,
    write_shards,
)

Contenders = dict[str, tuple[int, Callable[[], Cost]]]


@contextmanager
def new_node(bench: Bench, archive: S3Archive, **options: object) -> Iterator[Node]:
    with closing(Node(bench.directory / "node", archive)) as node:
        yield node.mount(True, **options)
    remove_tree(node.directory)


def empty(archive: S3Archive) -> None:
    for key in archive.all_keys():
        archive.delete(key)


def mirror_from(bench: Bench, archive: S3Archive, source: Path) -> Cost:
    """From a sealed checkpoint, in the page cache as the other tools' source is, to its commit."""
    with new_node(bench, archive, mirror_every=1000) as node:
        shutil.copytree(source, node / CHECKPOINT)
        eventually(lambda: node.row(CHECKPOINT).get("state") == "sealed", timeout=600)
        cost = timed(partial(node.do, "mirror", CHECKPOINT), node.pid)
        assert node.row(CHECKPOINT)["tier"] == "both"
    return cost


def uploaders(bench: Bench, archive: S3Archive, source: Path, rounds: int) -> Contenders:
    def send(upload: Callable[[], Cost]) -> Cost:
        empty(archive)
        return upload()

    uploads: dict[str, Callable[[], Cost]] = {CKPTFS: partial(mirror_from, bench, archive, source)}
    if tools.DIRECTORY:
        copy = partial(tools.s5cmd, archive, f"{source}/", f"{archive.url}/{CHECKPOINT}/")
        uploads[tools.S5CMD] = partial(timed, copy)
    return {name: (bench.rounds(rounds), partial(send, up)) for name, up in uploads.items()}


def cost_cells(cost: Cost, size: int) -> list[str]:
    per_gib = cost.cpu * GIB / size
    rate = f"{size * 8 / cost.cpu / 1e9:.1f} Gb/s" if cost.cpu else "-"
    return [f"{cost.wall:.2f} s", f"{per_gib:.2f} s", rate]


COST_HEADER = ["Wall time", "CPU per GiB", "Rate per core"]


def mirror(bench: Bench) -> None:
    """Mirror 1 GiB, as one file and as 64, over HTTP and TLS."""
    size, report = bench.scaled(GIB), bench.report
    rows = []
    for count in 1, 64:
        write_shards(bench.directory / str(count), size, count)
    for scheme, kind in ("HTTP", S3Server), ("TLS", SecureMinio):
        (bench.directory / scheme).mkdir()
        with kind(bench.directory / scheme) as server:
            for count, shape in (1, "one file"), (64, "64 files"):
                archive, source = S3Archive(server), bench.directory / str(count)
                contenders = uploaders(bench, archive, source, 3)
                if tools.DIRECTORY and scheme == "HTTP":
                    copy = partial(tools.rclone_upload, archive, source, "rclone")
                    contenders["rclone copy"] = (1, partial(timed, copy))
                costs = race(contenders)
                empty(archive)
                case = f"{shape}, {scheme}"
                rows += [[case, name, *cost_cells(cost, size)] for name, cost in costs.items()]
                if (count, scheme) == (1, "HTTP"):
                    report.panels[f"Upload of {size_text(size)}"] = {
                        n: c.wall for n, c in costs.items()
                    }
                if other := costs.get(tools.S5CMD):
                    ours, limit = costs[CKPTFS], 0.75 if scheme == "HTTP" else 1
                    report.at_most(
                        f"Mirror, {case}, over s5cmd's time", ours.wall / other.wall, limit
                    )
                    if scheme == "HTTP":
                        report.at_most(
                            f"Mirror, {case}, over s5cmd's CPU", ours.cpu / other.cpu, 0.33
                        )
    report.table(f"Upload of {size_text(size)}", ["Case", "Tool", *COST_HEADER], rows)


def timed_afresh(bench: Bench, action: Callable[[], object], pid: int | None = None) -> Cost:
    touch_memory(bench.scaled(3 * GIB))
    return timed(action, pid)


def read_cold(bench: Bench, archive: S3Archive, tool: str, read: Callable[[Path], object]) -> Cost:
    """On a new mount with an empty cache, once the checkpoint has been found."""
    if tool == CKPTFS:
        with new_node(bench, archive) as node:
            return timed_afresh(bench, partial(read, node.latest("run")), node.pid)
    with tools.mount(tool, archive, bench.directory / "other") as mount:
        assert list((mount.path / CHECKPOINT).iterdir())
        return timed_afresh(bench, partial(read, mount.path / CHECKPOINT), mount.pid)


def download(bench: Bench, archive: S3Archive, pattern: str = "*") -> Cost:
    target = bench.directory / "download"
    cost = timed_afresh(
        bench, partial(tools.s5cmd, archive, f"{archive.url}/{CHECKPOINT}/{pattern}", f"{target}/")
    )
    remove_tree(target)
    return cost


def stream(archive: S3Archive) -> Cost:
    client, buffer = tools.connector(archive), bytearray(8 * MIB)
    urls = [f"{archive.url}/{key}" for key in archive.keys(CHECKPOINT)]
    return timed(lambda: [drain(client.reader(url), buffer) for url in urls])


def cold(bench: Bench) -> None:
    """A cold read of a whole checkpoint."""
    size, rows = bench.scaled(GIB), []
    with S3Server(bench.directory / "server") as server, variables(server.env):
        for count, shape in (1, "one file"), (8, "8 shards"), (16, "16 shards"):
            archive = S3Archive(server)
            with new_node(bench, archive) as node:
                write_shards(node / CHECKPOINT, size, count)
                node.do("wait")
            read = partial(read_all, size=size)
            contenders: Contenders = {
                CKPTFS: (bench.rounds(5), partial(read_cold, bench, archive, CKPTFS, read))
            }
            if tools.DIRECTORY:
                contenders[tools.S5CMD] = (bench.rounds(5), partial(download, bench, archive))
            if tools.DIRECTORY and count == 1:
                for tool in tools.RCLONE, tools.S3FS:
                    contenders[tool] = (1, partial(read_cold, bench, archive, tool, read))
                contenders[tools.CONNECTOR] = (bench.rounds(2), partial(stream, archive))
            costs = race(contenders)
            empty(archive)
            rows += [[shape, name, *cost_cells(cost, size)] for name, cost in costs.items()]
            if count == 1:
                bench.report.panels[f"Cold read of {size_text(size)}"] = {
                    n: c.wall for n, c in costs.items()
                }
            if tools.S5CMD in costs:
                ratio = costs[CKPTFS].wall / costs[tools.S5CMD].wall
                limit = 0.9 if count == 1 else 1
                bench.report.at_most(f"Cold read, {shape}, over s5cmd's download", ratio, limit)
    bench.report.table(f"Cold read of {size_text(size)}", ["Case", "Tool", *COST_HEADER], rows)


def load_into(model: State, path: Path) -> State:
    """As load_state_dict does."""
    return {
        name: model[name].copy_(saved) for name, saved in safetensors.torch.load_file(path).items()
    }


def link(bench: Bench) -> None:
    """Upload and cold loads behind a proxy with S3's latency and speed per connection."""
    size, rounds = bench.scaled(2 * GIB), bench.rounds(3)
    state = make_state(size)
    source = bench.directory / "source"
    source.mkdir()
    torch.save(state, source / "optimizer.pt")
    (source / "trainer_state.json").write_text('{"global_step": 1}')
    costs: dict[str, dict[str, Cost]] = {}
    loaded: State = {}

    def load(tool: str, name: str, loader: Callable[[Path], State]) -> Cost:
        cost = read_cold(bench, archive, tool, lambda path: loaded.update(loader(path / name)))
        assert_same(loaded, state)
        loaded.clear()
        return cost

    with (
        S3Server(bench.directory / "server") as server,
        shaper.start(server.port) as endpoint,
        variables(server.env),
    ):
        archive = S3Archive(server)
        archive.options = {"endpoint": endpoint}
        costs["Upload"] = race(uploaders(bench, archive, source, 3))
        empty(archive)
        with new_node(bench, archive, endpoint=server.endpoint) as node:
            (node / CHECKPOINT).mkdir(parents=True)
            safetensors.torch.save_file(state, node / CHECKPOINT / "model.safetensors")
            shutil.copytree(source, node / CHECKPOINT, dirs_exist_ok=True)
            node.do("wait")
        remove_tree(source)

        contenders: Contenders = {
            CKPTFS: (rounds, partial(load, CKPTFS, "optimizer.pt", torch.load))
        }
        if tools.DIRECTORY:
            reader = partial(
                tools.connector(archive).reader, f"{archive.url}/{CHECKPOINT}/optimizer.pt"
            )
            contenders[tools.CONNECTOR] = (rounds, partial(timed, lambda: torch.load(reader())))
            contenders["s5cmd (download only)"] = (
                rounds,
                partial(download, bench, archive, "*.pt"),
            )
        costs["Cold torch.load"] = race(contenders)
        model = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        mapped = partial(load, CKPTFS, "model.safetensors", partial(load_into, model))
        costs["Cold safetensors load (mmap)"] = race({CKPTFS: (rounds, mapped)})

    rows = []
    for work, by_tool in costs.items():
        shares = {tool: 100 * size / cost.wall / shaper.LINK_RATE for tool, cost in by_tool.items()}
        rows += [
            [work, tool, f"{by_tool[tool].wall:.1f} s", f"{shares[tool]:.0f}%"] for tool in by_tool
        ]
        bench.report.at_least(f"{work}, share of a slow link", shares[CKPTFS], 90, "%")
    title = f"{size_text(size)} behind 30 ms to first byte, 10 MB/s a connection, 200 MB/s in all"
    bench.report.table(title, ["Work", "Tool", "Wall time", "Share of the link"], rows)


def tensor(bench: Bench) -> None:
    """The bytes fetched for one tensor of an archived file."""
    size = bench.scaled(2 * GIB)
    state = make_state(size * 3 // 4, tensors=48)
    wanted = {"layer0010+": size // 512, "layer0020": size // 64, "layer0030+": size // 4}
    state |= {name: torch.rand(length // 4) for name, length in wanted.items()}
    rows, worst = [], 0.0
    with S3Server(bench.directory / "server") as server:
        archive = S3Archive(server)
        with new_node(bench, archive) as node:
            (node / CHECKPOINT).mkdir(parents=True)
            safetensors.torch.save_file(state, node / CHECKPOINT / "model.safetensors")
            node.do("wait")
        for name, length in wanted.items():
            with new_node(bench, archive) as node:
                file = safetensors.safe_open(node / CHECKPOINT / "model.safetensors", "pt")
                assert torch.equal(file.get_tensor(name), state[name])
                extra = (fetched_at_rest(node) - length) / MIB
                del file
            rows.append([size_text(length), f"{extra:.0f} MiB"])
            worst = max(worst, extra)
    title = f"One tensor from an archived safetensors file of {size_text(size)}"
    bench.report.table(title, ["Tensor", "Also fetched"], rows)
    bench.report.at_most("One tensor, fetched beyond its size", worst, 32, " MiB")
