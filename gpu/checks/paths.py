"""Compares what each method loads with safetensors, and checks which path really ran."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

import safetensors.torch
import torch

import ckptfs_gpu
from ckptfs_gpu._checkpoint import DTYPES

Tensors = dict[str, torch.Tensor]
# Where a mount keeps its files, with no FUSE in the way.
BACKING = "cache/tree"
SLICES: dict[str, ckptfs_gpu.Index] = {
    "matrix": (..., slice(1001, 1500)),
    "large": (slice(3, None), slice(5, -7)),
    "int8": slice(2, 5),
    "uint8": (slice(1, 4), slice(7, -7)),
}


class WrongError(Exception):
    pass


def random_tensors() -> Tensors:
    """Each type that this safetensors has, at odd sizes, and enough to go round the ring twice."""

    def make(dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
        size = rows * columns * dtype.itemsize
        noise = torch.empty(size // 8 + 1, dtype=torch.int64).random_().view(torch.uint8)[:size]
        return (noise % 2 if dtype == torch.bool else noise.clone()).view(dtype).view(rows, -1)

    def is_known(tensor: torch.Tensor) -> bool:
        try:
            return bool(safetensors.torch.load(safetensors.torch.save({"w": tensor})))
        except Exception:
            return False

    names = (name for name, _ in DTYPES.values() if hasattr(torch, name))
    typed = {name: make(getattr(torch, name), 7, 331) for name in names}
    return {name: tensor for name, tensor in typed.items() if is_known(tensor)} | {
        "large": make(torch.bfloat16, 129, (1 << 20) + 1),
        "matrix": make(torch.float32, 3001, 2049),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 3),
    }


def compare(loaded: Tensors, expected: Tensors) -> None:
    if loaded.keys() != expected.keys():
        raise WrongError(f"it lacks or adds {sorted(loaded.keys() ^ expected.keys())}")
    for key, wanted in expected.items():
        forms = {(each.dtype, each.shape, each.device) for each in (loaded[key], wanted)}
        bits = (each.contiguous().reshape(-1).view(torch.uint8) for each in (loaded[key], wanted))
        if len(forms) > 1 or not torch.equal(*bits):
            raise WrongError(f"{key} differs from what safetensors loads")


def drop_pages(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def describe(report: ckptfs_gpu.Report) -> str:
    counts = {
        "cuFile, " + ("DMA possible" if report.cufile_may_dma else "no DMA"): report.cufile_bytes,
        "O_DIRECT": report.direct_bytes,
        "page cache": report.buffered_bytes,
    }
    used = {path: count / sum(counts.values()) for path, count in counts.items() if count}
    return " and ".join(f"{100 * share:.3g}% {path}" for path, share in used.items())


def judge(method: ckptfs_gpu.Method, report: ckptfs_gpu.Report, in_mount: bool) -> str:
    """A method that did not run is no fault of the loader's, if it says why."""
    total = report.cufile_bytes + report.direct_bytes + report.buffered_bytes
    ran, why = {
        "auto": (total, report.why_not_cufile),
        "cufile": (report.cufile_bytes, report.why_not_cufile),
        "direct": (report.direct_bytes, report.why_not_direct),
        "buffered": (report.buffered_bytes, ""),
    }[method]
    if in_mount and report.borrowed_files < report.files:
        ran, why = 0, report.why_not_borrowed
    if ran < total and not why:
        raise WrongError(f"it took {describe(report)}, and gave no reason")
    if ran < total:
        return f"DID NOT RUN, because {why}. It took {describe(report)}."
    return f"ran: {describe(report)}" + (
        f" (no cuFile, because {why})" if method == "auto" and why else ""
    )


def check_method(directory: Path, backing: Path, device: str, method: ckptfs_gpu.Method) -> str:
    """The data is new each time and loaded first, or reused memory could hold the right bytes."""
    tensors, name = random_tensors(), f"{method}.safetensors"
    safetensors.torch.save_file(tensors, path := directory / name)
    drop_pages(backing / name)
    with ckptfs_gpu.Loader(device, method=method) as loader:
        whole, report = loader.load_file(path), loader.report
        parts = loader.load_file(path, SLICES, SLICES)
    expected = safetensors.torch.load_file(path, device)
    path.unlink()
    compare(whole, expected)
    compare(parts, {key: expected[key][index] for key, index in SLICES.items()})
    assert report
    return judge(method, report, directory != backing)


def check_stream_order(path: Path, device: str) -> str:
    """Memory is freed with writes to it still queued, and the load is then given it."""
    safetensors.torch.save_file(random_tensors(), path)
    expected = safetensors.torch.load_file(path, device)
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        ckptfs_gpu.load_file(path, device)
        earlier = [
            torch.empty(t.nbytes, dtype=torch.uint8, device=device) for t in expected.values()
        ]
        torch.cuda._sleep(500_000_000)
        while earlier:
            earlier.pop().zero_()
        loaded = ckptfs_gpu.load_file(path, device)
    torch.cuda.synchronize(device)
    compare(loaded, expected)
    return "copies follow the stream's earlier work"


def check_all(scratch: Path, mount: Path | None, device: str) -> tuple[list[str], list[str]]:
    """The names of those that failed, and of those that did not run."""
    places = {"a plain file": (scratch, scratch)}
    if mount:
        places["a mount"] = mount, scratch / BACKING
    checks: dict[str, Callable[[], str]] = {
        f"{method}, from {place}": partial(check_method, *folders, device, method)
        for place, folders in places.items()
        for method in get_args(ckptfs_gpu.Method)
    }
    if device != "cpu":
        checks["another stream"] = partial(check_stream_order, scratch / "a.safetensors", device)
    print("\nWhole tensors and slices, compared with safetensors:\n")
    results = {}
    for name, check in checks.items():
        try:
            results[name] = check()
        except (WrongError, OSError, RuntimeError) as error:
            results[name] = f"FAILED: {error}"
        print(f"- {name}: {results[name]}")
    failed = [name for name, result in results.items() if result.startswith("FAILED")]
    return failed, [name for name, result in results.items() if result.startswith("DID NOT")]
