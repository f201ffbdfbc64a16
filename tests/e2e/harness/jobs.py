"""Jobs of several nodes, and sharded checkpoints made without PyTorch. The run is MOUNT/run."""

import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from harness.checkpoints import DEFAULT_SIZE, Files, noise, write_files
from harness.node import Node, Result, flags
from harness.system import eventually

T = TypeVar("T")
U = TypeVar("U")


def together(action: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(action, items))


def join_as(node: Node, rank: int, nodes: int, *args: object, job: str = "job") -> Result:
    options = ("--job", job, "--nodes", nodes, "--rank", rank)
    return node.do("join", "run", *options, *(args or ("--timeout", 60)), check=False)


def peer_flags(node: Node, timeout: int = 60) -> list[object]:
    return ["--peers", "--peer-address", node.peer_address, "--timeout", timeout]


def join(
    nodes: Sequence[Node],
    job: str = "job",
    peers: bool = False,
    said: list[str] | None = None,
    **options: object,
) -> str | None:
    """The name of the checkpoint that all of them print. `said` gets their warnings."""

    def chosen(rank: int) -> str | None:
        words = [*peer_flags(nodes[rank]), *flags(options)] if peers else []
        result = join_as(nodes[rank], rank, len(nodes), *words, job=job)
        assert result.returncode == 0, f"rank {rank}: {result.stderr}"
        if said is not None:
            said.extend(result.stderr.splitlines())
        path = result.stdout.removesuffix("\n")
        return str(Path(path).relative_to(nodes[rank] / "run")) if path else None

    names = set(together(chosen, range(len(nodes))))
    assert len(names) == 1, f"the nodes disagree: {names}"
    return names.pop()


def dcp_metadata(shards: Files) -> bytes:
    """As much of DCP's pickle as lists the files."""

    def text(value: str) -> bytes:
        return pickle.BINUNICODE + struct.pack("<I", len(value)) + value.encode()

    def storage(name: str) -> bytes:
        kind = pickle.GLOBAL + b"torch.distributed.checkpoint.filesystem\n_StorageInfo\n"
        numbers = {"offset": 0, "length": len(shards[name])}
        fields = text("relative_path") + text(name)
        for field, number in numbers.items():
            fields += text(field) + pickle.BININT + struct.pack("<i", number)
        state = pickle.EMPTY_DICT + pickle.MARK + fields + pickle.SETITEMS
        return kind + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD + pickle.APPEND

    return pickle.PROTO + b"\x02" + pickle.EMPTY_LIST + b"".join(map(storage, shards)) + pickle.STOP


def dcp_parts(nodes: int, seed: object, size: int = DEFAULT_SIZE) -> list[Files]:
    """What each node writes."""
    parts = [{f"__{rank}_0.distcp": noise(size, (seed, rank))} for rank in range(nodes)]
    parts[0][".metadata"] = dcp_metadata(union(parts))
    return parts


def union(parts: Iterable[Files]) -> Files:
    return {name: data for part in parts for name, data in part.items()}


def save_parts(nodes: Sequence[Node], name: str, parts: Sequence[Files]) -> Files:
    """Rank 0 goes last, as it writes the marker."""
    for node, part in reversed(list(zip(nodes, parts, strict=True))):
        write_files(node / "run" / name, part)
    return union(parts)


def save_dcp(nodes: Sequence[Node], step: int, seed: object = 0, size: int = DEFAULT_SIZE) -> Files:
    return save_parts(nodes, f"step-{step}", dcp_parts(len(nodes), (seed, step), size))


def settle(nodes: Sequence[Node]) -> None:
    """A node that a command waits on looks at the archive often, so rank 0 is kept at it."""
    with ThreadPoolExecutor(64) as pool:
        others = [pool.submit(node.wait, "run") for node in nodes[1:]]
        while not all(other.done() for other in others):
            nodes[0].wait("run")
        for other in others:
            other.result()
    nodes[0].wait("run")
    together(lambda node: node.wait("run"), nodes[1:])


def save_settled(nodes: Sequence[Node], steps: Iterable[int]) -> dict[int, Files]:
    saved = {}
    for step in steps:
        saved[step] = save_dcp(nodes, step)
        settle(nodes)
    return saved


def replicate(node: Node, timeout: float = 60, check: bool = True) -> Result:
    return node.do("wait", "run", "--replicated", "--timeout", timeout, check=check)


def awaited(node: Node) -> str:
    """All that `status` says its job is waiting for."""
    jobs = node.status()["jobs"]
    return "\n".join(f"{save['path']}: {save['why']}" for job in jobs for save in job["waiting"])


def peers_of(node: Node) -> dict[str, Any]:
    """What `status` says of the peers of its one job."""
    (job,) = node.status()["jobs"]
    return dict(job["peers"])


def await_contact(nodes: Sequence[Node]) -> None:
    eventually(lambda: not any(peers_of(node)["trouble"] for node in nodes), "all are in touch")


def restart(node: Node) -> None:
    """kill -9, and the same mount again."""
    node.kill()
    node.remount()


def steps(*numbers: int) -> set[str]:
    return {f"step-{number}" for number in numbers}
