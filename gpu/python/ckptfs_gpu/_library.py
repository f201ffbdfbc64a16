"""ckptfs_gpu.h through ctypes."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

ABI = 1
HOST = -1
MAX_INT = (1 << 31) - 1

# In the order of enum ckptfs_gpu_method.
Method = Literal["auto", "cufile", "direct", "buffered"]
_Message = c_char * 512


@dataclass(frozen=True)
class Report:
    """Which paths a load took. `cufile_bytes` is no proof of DMA."""

    cufile_bytes: int
    direct_bytes: int
    buffered_bytes: int
    files: int
    borrowed_files: int
    cufile_may_dma: bool
    why_not_cufile: str
    why_not_borrowed: str
    why_not_direct: str = ""
    read_bytes: int = 0


class Rows(ctypes.Structure):
    _fields_ = (
        ("fd", c_int),
        ("offset", c_uint64),
        ("length", c_uint64),
        ("destination", c_void_p),
        ("count", c_uint64),
        ("stride", c_uint64),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        ("device", c_int),
        ("method", c_int),
        ("threads", c_size_t),
        ("buffer_bytes", c_size_t),
    )


class _Report(ctypes.Structure):
    _fields_ = (
        ("counts", c_uint64 * 5),
        ("cufile_may_dma", c_int),
        ("why_not_cufile", _Message),
        ("why_not_borrowed", _Message),
    )


class _Details(ctypes.Structure):
    _fields_ = (("read_bytes", c_uint64), ("why_not_direct", _Message))


@functools.cache
def _load() -> ctypes.CDLL:
    directory = os.environ.get("CKPTFS_GPU_LIBRARY_DIR") or Path(__file__).parent
    path = Path(directory).absolute() / "libckptfs_gpu.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"{error}. Install the package with pip, or in a checkout run `./run build` and set "
            "CKPTFS_GPU_LIBRARY_DIR to the build directory."
        ) from None
    if (abi := library.ckptfs_gpu_abi()) != ABI:
        raise ImportError(f"{path} has version {abi} of the interface, and this package {ABI}")
    if not hasattr(library, "ckptfs_gpu_read_rows"):
        raise ImportError(f"{path} is older than this package")
    library.ckptfs_gpu_open.argtypes = (POINTER(_Options), POINTER(c_void_p), _Message)
    library.ckptfs_gpu_read_rows.argtypes = (
        *(c_void_p, POINTER(Rows), c_size_t, c_void_p),
        *(POINTER(c_int), POINTER(_Report), _Message),
    )
    library.ckptfs_gpu_details.argtypes = (c_void_p,)
    library.ckptfs_gpu_details.restype = POINTER(_Details)
    library.ckptfs_gpu_close.argtypes = (c_void_p,)
    library.ckptfs_gpu_close.restype = None
    return library


def _check(code: int, message: "ctypes.Array[c_char]") -> None:
    if code < 0:
        raise OSError(-code, os.fsdecode(message.value))


class Ring:
    """A loader of the C library. It is for one thread at a time, and changes its current device."""

    def __init__(self, device: int, method: Method, threads: int, buffer_bytes: int) -> None:
        if method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, not {method!r}")
        # ctypes would wrap these around.
        for name, value in ("threads", threads), ("buffer_bytes", buffer_bytes):
            if not 0 <= value <= MAX_INT:
                raise ValueError(f"{name} cannot be {value}")
        options = _Options(device, get_args(Method).index(method), threads, buffer_bytes)
        self._loader, message = c_void_p(), _Message()
        _check(_load().ckptfs_gpu_open(options, self._loader, message), message)

    def read(self, rows: Sequence[Rows], stream: int, cancel: c_int) -> Report:
        array = (Rows * len(rows))(*rows)
        report, message = _Report(), _Message()
        code = _load().ckptfs_gpu_read_rows(
            self._loader, array, len(array), stream, cancel, report, message
        )
        _check(code, message)
        cufile, direct, buffered, files, borrowed = report.counts
        details = _load().ckptfs_gpu_details(self._loader).contents
        return Report(
            *(cufile, direct, buffered, files, borrowed, bool(report.cufile_may_dma)),
            why_not_cufile=os.fsdecode(report.why_not_cufile),
            why_not_borrowed=os.fsdecode(report.why_not_borrowed),
            why_not_direct=os.fsdecode(details.why_not_direct),
            read_bytes=details.read_bytes,
        )

    def close(self) -> None:
        _load().ckptfs_gpu_close(self._loader)
        self._loader = c_void_p()
