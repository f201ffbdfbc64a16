"""Runs the GPU library from C, and speaks the protocol that lends descriptors."""

import array
import fcntl
import json
import os
import socket
import subprocess
from pathlib import Path
from typing import Any

from harness.node import SANITIZER_ENV
from harness.system import BUILD_DIR

GPU_READ = BUILD_DIR / "gpu_read"
FAKE_CUDA = BUILD_DIR / "libfake_cuda.so"
HOST = -1
METHODS = ["auto", "cufile", "direct", "buffered"]
LOAN_IOCTL = 0x4040CF01


def gpu_read(
    path: Path,
    output: Path,
    offset: int = 0,
    length: int | None = None,
    device: int = 0,
    method: str = "cufile",
    program: Path = GPU_READ,
    cuda: Path = FAKE_CUDA,
    cudart: str | None = None,
    **popen: Any,
) -> dict[str, Any]:
    """The report, with the range's bytes under "bytes"; or "errno" and "error"."""
    length = path.stat().st_size - offset if length is None else length
    words = [program, device, METHODS.index(method), output, path, offset, length]
    cudart = str(cuda) if cudart is None else cudart
    libraries = {"CKPTFS_GPU_CUDART": cudart, "CKPTFS_GPU_CUFILE": str(cuda)}
    result = subprocess.run(
        list(map(str, words)),
        env=os.environ | SANITIZER_ENV | libraries,
        capture_output=True,
        text=True,
        **popen,
    )
    assert result.returncode == 0, result.stderr
    pairs = (line.split("=", 1) for line in result.stdout.splitlines())
    report: dict[str, Any] = {name: int(text) if text.isdigit() else text for name, text in pairs}
    return report if "error" in report else report | {"bytes": output.read_bytes()}


class Borrower(socket.socket):
    """A connection that has been given a ticket."""

    def __init__(self, mountpoint: Path, as_guest: bool = False) -> None:
        super().__init__(socket.AF_UNIX)
        if as_guest:
            invitation = os.getxattr(mountpoint, "user.ckptfs.invitation")
            self.connect(b"\0" + invitation.split()[0].ljust(107, b"\0"))
            self.sendall(b'{"invitation": "%s"}\n' % invitation)
        else:
            self.connect(os.getxattr(mountpoint, "user.ckptfs.control") + b"/control.sock")
        self.sendall(b'{"version": 1, "command": "borrow", "path": ""}\n')
        self.ticket: bytes = json.loads(self.recv(4096))["ticket"].encode()

    def show(self, fd: int) -> None:
        fcntl.ioctl(fd, LOAN_IOCTL, self.ticket.ljust(64, b"\0"))

    def received(self) -> list[int]:
        """The descriptors that are waiting on the socket."""
        try:
            _, parts, _, _ = self.recvmsg(1, 64, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return []
        return [fd for _, _, data in parts for fd in array.array("i", data)]
