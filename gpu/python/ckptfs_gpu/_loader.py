"""Allocates tensors with PyTorch, and has the C library fill them."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ctypes import c_int
from pathlib import Path
from typing import TYPE_CHECKING

from ckptfs_gpu._checkpoint import find_tensors
from ckptfs_gpu._library import HOST, Method, Report, Ring, Rows
from ckptfs_gpu._slices import Index, Part, select

if TYPE_CHECKING:
    import torch

# Rings that no loader is using, by their options. Freeing one can wait for the whole GPU, and
# spoils a graph that is being captured, so only close() and empty_cache() do that. The collector
# adds to these lists, so no lock may guard them.
_idle_rings: dict[tuple[int, Method, int, int], list[Ring]] = {}
os.register_at_fork(after_in_child=_idle_rings.clear)


def _take(rings: list[Ring]) -> Ring | None:
    try:
        return rings.pop()
    except IndexError:
        return None


def _resolve(device: str | int | torch.device) -> torch.device:
    import torch

    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be the CPU or a CUDA device, not {chosen}")
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_available() else 0)
    return chosen


def _allocate(key: str, part: Part, device: torch.device) -> torch.Tensor:
    import torch

    dtype = part.stored.dtype
    if not hasattr(torch, dtype):
        raise ValueError(f"{key!r} is {dtype}, which PyTorch {torch.__version__} lacks")
    return torch.empty(part.shape, dtype=getattr(torch, dtype), device=device)


def _rows_into(address: int, part: Part) -> Iterator[Rows]:
    for offset, length, count, stride in part.rows():
        yield Rows(part.stored.fd, offset, length, address, count, stride)
        address += length * count


class Loader:
    """Keeps its pinned buffers from load to load, and says in `report` which paths the last took.

    `threads` and `buffer_bytes` size the ring, and 0 is the default. Closing it frees the buffers.
    If it is only dropped, the next loader with the same options gets them.
    """

    _closed = True

    def __init__(
        self,
        device: str | int | torch.device = "cuda:0",
        *,
        method: Method = "auto",
        threads: int = 0,
        buffer_bytes: int = 0,
    ) -> None:
        import torch

        self.device = _resolve(device)
        self.report: Report | None = None
        # On a thread of its own, the library neither changes the caller's current device nor
        # holds up Ctrl-C, and its calls cannot overlap.
        self._thread = ThreadPoolExecutor(1, "ckptfs_gpu")
        number = HOST if self.device.type == "cpu" else self.device.index
        options = number, method, threads, buffer_bytes
        self._idle = _idle_rings.setdefault(options, [])
        try:
            self._ring = _take(self._idle) or self._thread.submit(Ring, *options).result()
        except BaseException:
            self._thread.shutdown()
            raise
        self._process = os.getpid()
        self._closed = False
        if number != HOST and not torch.cuda.is_available():
            self.close()
            raise OSError(
                errno.ENODEV, f"there is a GPU, but PyTorch {torch.__version__} sees none"
            )

    def load_file(
        self,
        path: str | os.PathLike[str],
        keys: Iterable[str] | None = None,
        slices: Mapping[str, Index] | None = None,
    ) -> dict[str, torch.Tensor]:
        """Like the function `load_file`."""
        if not self._is_open():
            raise ValueError("the loader is closed, or was made before a fork")
        self.report = None
        tensors: dict[str, torch.Tensor] = {}
        try:
            with ExitStack() as files:
                stored = find_tensors(Path(path), keys, files)
                slices = slices or {}
                if unknown := sorted(slices.keys() - stored.keys()):
                    raise KeyError(f"{unknown[0]!r} has a slice, but is not among the tensors")
                parts = {key: select(key, at, slices.get(key, ())) for key, at in stored.items()}
                for key, part in parts.items():
                    tensors[key] = _allocate(key, part, self.device)
                self.report = self._fill(tensors, parts)
            return tensors
        except BaseException:
            # The traceback holds this frame, and would keep their memory from the handler.
            tensors.clear()
            raise

    def _fill(self, tensors: dict[str, torch.Tensor], parts: dict[str, Part]) -> Report:
        import torch

        on_gpu = self.device.type == "cuda"
        # The allocator may hand out memory that earlier work on this stream is still using.
        stream = torch.cuda.current_stream(self.device).cuda_stream if on_gpu else 0
        rows = [r for key, part in parts.items() for r in _rows_into(tensors[key].data_ptr(), part)]
        cancel = c_int(0)
        # The worker has references of its own, in case a second Ctrl-C ends the wait below.
        in_use = list(tensors.values())

        def read() -> Report:
            try:
                return self._ring.read(rows, stream, cancel)
            finally:
                in_use.clear()

        try:
            return self._thread.submit(read).result()
        finally:
            cancel.value = 1
            # Its files must stay open until the worker is idle again.
            self._thread.submit(lambda: None).result()

    def _is_open(self) -> bool:
        """A forked child has neither its thread nor its CUDA context."""
        return not self._closed and self._process == os.getpid()

    def close(self) -> None:
        if self._is_open():
            self._closed = True
            self._thread.submit(self._ring.close)
            self._thread.shutdown()

    def _leave_ring(self) -> None:
        if self._is_open():
            self._closed = True
            self._idle.append(self._ring)

    def __del__(self) -> None:
        # A read in progress has a reference to the loader, so there is none.
        self._leave_ring()

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_file(
    path: str | os.PathLike[str],
    device: str | int | torch.device = "cuda:0",
    keys: Iterable[str] | None = None,
    slices: Mapping[str, Index] | None = None,
) -> dict[str, torch.Tensor]:
    """What `safetensors.torch.load_file` returns, for a file, an index or a folder of shards.

    Each tensor has its own storage, from PyTorch's allocator, and is complete on return. `keys`
    picks some tensors, and the others are not read. For a key in `slices`, the result is
    `tensor[slices[key]]`, and only that is read.
    """
    loader = Loader(device)
    try:
        return loader.load_file(path, keys, slices)
    finally:
        loader._thread.shutdown()
        loader._leave_ring()


def empty_cache() -> None:
    """Frees the buffers that `load_file` keeps. CUDA may first wait until the GPU is idle."""
    with ThreadPoolExecutor(1, "ckptfs_gpu") as thread:
        for rings in list(_idle_rings.values()):
            while ring := _take(rings):
                thread.submit(ring.close)
