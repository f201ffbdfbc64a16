"""Starts gloo ranks on loopback, which may have directories of their own, as on two nodes."""

import argparse
import ctypes
import multiprocessing.connection
import os
import socket
import subprocess
from collections.abc import Callable
from pathlib import Path

import common

Worker = Callable[[int, argparse.Namespace], None]

CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


def add_options(parser: argparse.ArgumentParser, ranks: int) -> None:
    parser.add_argument("--ranks", type=int, default=ranks, help="how many processes to start")
    parser.add_argument("--rank1-dir", help="rank 1's own directory, as without shared storage")
    parser.add_argument(
        "--mounts", nargs="+", help="each rank's mount, to be bound on DIR's parent; needs root"
    )


def _unshare(flag: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flag) < 0:
        raise OSError(ctypes.get_errno(), "unshare")


def _bind(mount: str, place: Path) -> None:
    """A new namespace has a copy of every mount, and each copy keeps its daemon from ending."""
    _unshare(CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", mount, place], check=True)
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, other, kind, *_ = line.split()
        if kind == "fuse.ckptfs" and other != str(place):
            subprocess.run(["umount", "--lazy", "--no-canonicalize", other], capture_output=True)


def _enter(rank: int, worker: Worker, options: argparse.Namespace) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if rank == 1 and options.rank1_dir:
        options.dir = options.rank1_dir
    if options.mounts:
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        _bind(options.mounts[rank], Path(options.dir).parent)
    worker(rank, options)


def launch(worker: Worker, options: argparse.Namespace) -> None:
    """The workers find one another through the variables that torchrun would set. With --mounts,
    they have no network but loopback. The first to fail ends the rest."""
    if options.mounts:
        _unshare(CLONE_NEWNET)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    size = str(options.ranks)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, OMP_NUM_THREADS="1")
    running = {}
    for rank in range(options.ranks):
        process = multiprocessing.get_context("fork").Process(
            target=_enter, args=(rank, worker, options)
        )
        process.start()
        running[process.sentinel] = process
    while running:
        for sentinel in multiprocessing.connection.wait(list(running)):
            ended = running.pop(sentinel)
            ended.join()
            if ended.exitcode != 0:
                for process in running.values():
                    process.kill()
                raise SystemExit(f"a rank exited with {ended.exitcode}")


def report(digest: str) -> None:
    """For workloads in which every rank says what it has, in one write."""
    os.write(1, f"\nrank {os.environ['RANK']} has {digest}\n".encode())


def main(description: str | None, worker: Worker, **flags: int) -> None:
    """For a workload of two ranks. `flags` are its own numeric options, with their defaults."""
    parser = common.command_line(description)
    add_options(parser, 2)
    for name, default in flags.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    launch(worker, parser.parse_args())
