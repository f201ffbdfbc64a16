"""Two processes that save and load with torch.distributed.checkpoint, each its half."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from payload import assert_same, make_state

RANKS = 2


def serve(rank: int, rendezvous: Path, size: int, orders: Connection) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=RANKS)
    state = make_state(size // RANKS, tensors=32, prefix=f"rank{rank}.layer")
    loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    while True:
        path, saves = orders.recv()
        seconds = []
        for action, tensors in [(dcp.save, state)] * saves + [(dcp.load, loaded)]:
            dist.barrier()
            started = time.perf_counter()
            action(tensors, checkpoint_id=path)
            dist.barrier()
            seconds.append(time.perf_counter() - started)
        assert_same(loaded, state)
        for tensor in loaded.values():
            tensor.zero_()
        orders.send(seconds)


class Ranks:
    def __init__(self) -> None:
        self.pipes: list[Connection] = []

    def save_and_load(self, path: Path, rank1_path: Path | None = None) -> tuple[float, float]:
        for pipe, own in zip(self.pipes, (path, rank1_path or path), strict=True):
            pipe.send((own, True))
        save, load = [pipe.recv() for pipe in self.pipes].pop()
        return save, load

    def load(self, path: Path) -> float:
        for pipe in self.pipes:
            pipe.send((path, False))
        return float([pipe.recv() for pipe in self.pipes].pop()[0])


@contextmanager
def start(directory: Path, size: int) -> Iterator[Ranks]:
    context = multiprocessing.get_context("spawn")
    ranks = Ranks()
    processes = []
    try:
        for rank in range(RANKS):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, directory / "ranks", size, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            ranks.pipes.append(ours)
        yield ranks
    finally:
        for process in processes:
            process.kill()
            process.join()
