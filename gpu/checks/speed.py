"""Times loads of a sharded checkpoint, cold and warm, beside safetensors and fastsafetensors."""

import gc
import importlib.util
import mmap
import os
import random
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import ckptfs_gpu
from paths import Tensors, WrongError, compare, describe, drop_pages

MIB = 1 << 20
SHARDS = 4
RANKS = 8
LAYER_BYTES = 64 * MIB
COLUMNS = 8192
DISK_READERS = 16
DISK_BLOCK = 4 * MIB
CHECKPOINT = "run/checkpoint-1"
SAFETENSORS, OURS = "safetensors", "ckptfs_gpu"
RIVALS = {"fastsafetensors, GDS if it can": False, "fastsafetensors, no GDS": True}

Loaders = dict[str, Callable[[], Tensors]]


def choose_size(directory: Path, device: str) -> int:
    """What the disk writes in three seconds, as far as there is room."""
    data = os.urandom(MIB) * 256
    start = time.perf_counter()
    (probe := directory / "probe").write_bytes(data)
    drop_pages(probe)
    size = max(int(3 * len(data) / (time.perf_counter() - start)), len(data))
    probe.unlink()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    on_device = memory // 4 if device == "cpu" else torch.cuda.mem_get_info(device)[0]
    return min(
        size, 8192 * MIB, memory // 4, on_device // 4, shutil.disk_usage(directory).free // 3
    )


def save(folder: Path, size: int) -> None:
    """Each layer is a large matrix and a small vector."""
    folder.mkdir(parents=True)
    layer = min(LAYER_BYTES, size // SHARDS)
    matrix = torch.rand(max(layer // 2 // COLUMNS, RANKS), COLUMNS, dtype=torch.bfloat16)
    for shard in range(SHARDS):
        tensors: Tensors = {}
        for i in range(size // SHARDS // layer):
            tensors[f"{shard}.{i}.weight"] = matrix.roll(len(tensors) * SHARDS + shard)
            tensors[f"{shard}.{i}.norm"] = torch.rand(4096, dtype=torch.bfloat16)
        name = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        safetensors.torch.save_file(tensors, folder / name)


def read_all(files: list[Path], flags: int) -> None:
    def read_share(reader: int) -> None:
        with mmap.mmap(-1, DISK_BLOCK) as buffer:
            for path in files:
                fd = os.open(path, os.O_RDONLY | flags)
                for at in range(
                    reader * DISK_BLOCK, path.stat().st_size, DISK_READERS * DISK_BLOCK
                ):
                    os.preadv(fd, [buffer], at)
                os.close(fd)

    with ThreadPoolExecutor(DISK_READERS) as pool:
        list(pool.map(read_share, range(DISK_READERS)))


class Bench:
    def __init__(
        self, plain: Path, mount: Path | None, device: str, rounds: int, deadline: float
    ) -> None:
        self.device, self.rounds, self.deadline = device, rounds, deadline
        self.on_gpu = device != "cpu"
        self.folder = mount / CHECKPOINT if mount else plain
        self.files = sorted(plain.iterdir())
        self.size = sum(path.stat().st_size for path in self.files)
        self.report: ckptfs_gpu.Report | None = None
        # Some versions of fastsafetensors free their tensors when their files are closed.
        self.rivals_files = ExitStack()

    def with_safetensors(self) -> Tensors:
        tensors: Tensors = {}
        for path in self.files:
            tensors |= safetensors.torch.load_file(path, self.device)
        # On the CPU these are views of a mapping, and nothing has been read yet.
        return tensors if self.on_gpu else {key: value.clone() for key, value in tensors.items()}

    def with_fastsafetensors(self, nogds: bool) -> Tensors:
        import fastsafetensors

        names = list(map(str, self.files))
        opened = fastsafetensors.fastsafe_open(names, device=self.device, nogds=nogds)
        files = self.rivals_files.enter_context(opened)
        return {key: files.get_tensor(key) for key in files.keys()}  # noqa: SIM118

    def with_ours(
        self, loader: ckptfs_gpu.Loader, slices: dict[str, ckptfs_gpu.Index] | None = None
    ) -> Tensors:
        tensors = loader.load_file(self.folder, slices=slices)
        self.report = loader.report
        return tensors

    def working(self, loaders: Loaders) -> Loaders:
        """Those that work here and give the right bytes. The trial also warms each up."""
        expected = self.with_safetensors()
        for name, load in list(loaders.items()):
            try:
                with self.rivals_files:
                    compare(loaded := load(), expected)
                    # The next loader may be given this memory.
                    while loaded:
                        loaded.popitem()[1].zero_()
            except Exception as error:
                if name not in RIVALS:
                    raise WrongError(f"{name}: {error}") from error
                print(f"Left out {name}, which failed: {repr(error)[:200]}")
                del loaders[name]
        return loaders

    def rate(self, work: Callable[[], object], size: int) -> float:
        """In GB/s. Freeing what the work returns is not timed."""
        self.rivals_files.close()
        gc.collect()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
            torch.cuda.empty_cache()
        start = time.perf_counter()
        _kept = work()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        return size / (time.perf_counter() - start) / 1e9

    def disk_rate(self) -> float:
        """0 where there is no O_DIRECT."""
        read = partial(read_all, self.files, os.O_DIRECT)
        try:
            return max(self.rate(read, self.size) for _ in range(self.rounds))
        except OSError:
            return 0.0

    def copy_rate(self) -> float:
        size = min(self.size, 1024 * MIB)
        source = torch.ones(size, dtype=torch.uint8, pin_memory=self.on_gpu)
        target = torch.zeros(size, dtype=torch.uint8, device=self.device)
        copy = partial(target.copy_, source, non_blocking=True)
        return max(self.rate(copy, size) for _ in range(self.rounds + 1))

    def measure(self, loaders: Loaders, size: int) -> dict[tuple[str, bool], float]:
        """The best rate of each, by its name and whether it was cold. Prints them."""
        cases = [(name, cold) for name in loaders for cold in (True, False)]
        best, paths = dict.fromkeys(cases, 0.0), dict.fromkeys(loaders, "")
        for name, cold in (c for _ in range(self.rounds) for c in random.sample(cases, len(cases))):
            if time.monotonic() > self.deadline:
                print("Time ran out, so there were fewer rounds. A rate of 0 was not measured.")
                break
            for path in self.files if cold else ():
                drop_pages(path)
            if not cold:
                read_all(self.files, 0)
            self.report = None
            best[name, cold] = max(best[name, cold], self.rate(loaders[name], size))
            if cold and self.report:
                paths[name] = describe(self.report)
        for name, taken in paths.items():
            print(f"| {name} | {best[name, True]:.2f} | {best[name, False]:.2f} | {taken} |")
        return best

    def print_targets(self, best: dict[tuple[str, bool], float], cold: bool, limit: float) -> None:
        targets = [
            (SAFETENSORS, best[SAFETENSORS, cold], 2.0),
            ("fastsafetensors", max(best.get((name, cold), 0.0) for name in RIVALS), 1.0),
            ("the hardware's rate", limit, 0.9),
        ]
        for name, rate, target in targets:
            if rate and (ratio := best[OURS, cold] / rate):
                verdict = (
                    f": {'met' if ratio >= target else 'MISSED'}" if self.on_gpu else " on a GPU"
                )
                when = "Cold" if cold else "Warm"
                print(f"- {when}, over {name}: {ratio:.2f}; the target is {target}{verdict}")

    def slicers(self, loader: ckptfs_gpu.Loader) -> Loaders:
        """What one of eight tensor-parallel ranks loads."""
        shapes = {key: t.shape for key, t in self.with_ours(loader).items() if t.dim() == 2}
        rows: dict[str, ckptfs_gpu.Index] = {k: slice(s[0] // RANKS) for k, s in shapes.items()}
        columns: dict[str, ckptfs_gpu.Index] = dict.fromkeys(shapes, (..., slice(COLUMNS // RANKS)))
        return {
            f"{OURS}, an eighth of the rows": partial(self.with_ours, loader, rows),
            f"{OURS}, an eighth of the columns": partial(self.with_ours, loader, columns),
        }

    def run(self, has_disk: bool) -> None:
        disk, copy = self.disk_rate(), self.copy_rate()
        print(f"\n{self.size // MIB} MiB in {SHARDS} shards, best of {self.rounds}.", end=" ")
        print(f"Disk {disk:.2f} GB/s, {'pinned' if self.on_gpu else 'host'} copy {copy:.2f} GB/s.")
        with (
            ckptfs_gpu.Loader(self.device) as auto,
            ckptfs_gpu.Loader(self.device, method="cufile") as cufile,
        ):
            loaders: Loaders = {SAFETENSORS: self.with_safetensors}
            loaders[OURS] = partial(self.with_ours, auto)
            if self.on_gpu:
                loaders[f"{OURS}, cufile"] = partial(self.with_ours, cufile)
            for name, nogds in (
                RIVALS.items() if importlib.util.find_spec("fastsafetensors") else ()
            ):
                loaders[name] = partial(self.with_fastsafetensors, nogds)
            loaders = self.working(loaders)
            print("\n| GB/s delivered | Cold | Warm | Path when cold |\n| --- | --- | --- | --- |")
            best = self.measure(loaders, self.size)
            self.measure(self.slicers(auto), self.size // RANKS)
        print(f"\n{OURS} keeps its buffers from load to load, and the others start afresh.\n")
        if has_disk:
            self.print_targets(best, True, min(disk, copy))
        self.print_targets(best, False, copy)
