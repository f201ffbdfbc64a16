"""What the harness needs from the machine: the binary, scratch space, ports, the mount table."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

KIB = 1 << 10
MIB = 1 << 20
REPOSITORY = Path(__file__).resolve().parents[3]
BUILD_DIR = REPOSITORY / os.environ.get("CKPTFS_BUILD_DIR", "build")
BINARY = BUILD_DIR / "ckptfs"
LIBRARY = BUILD_DIR / "libckptfs-preload.so"
# A build without sanitizers, for the harness's own thousands of queries: it starts much faster.
QUERY_BINARY = os.environ.get("CKPTFS_QUERY_BINARY")


def isolate_environment() -> None:
    """Keeps this process and its children from the user's AWS account, proxies and the network."""
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_CONFIG_FILE=os.devnull,
        # A closed port, so that a test that forgets its endpoint cannot reach AWS.
        AWS_ENDPOINT_URL="http://127.0.0.1:1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
    )


def eventually(condition: Callable[[], T], what: str = "", timeout: float = 30) -> T:
    """Polls until `condition` returns something true, and returns that."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        if waited > timeout:
            raise AssertionError(f"not within {timeout} s: {what or condition} (last: {result!r})")
        # Most conditions run a command, which takes the processor from what is awaited.
        time.sleep(min(0.02 + waited / 5, 0.25))
    return result


def throughout(condition: Callable[[], object], seconds: float, what: str = "") -> None:
    """Polls for `seconds`, to show that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"stopped being true: {what or condition}"
        time.sleep(0.1)


_reservations: list[socket.socket] = []


def free_port() -> int:
    """It stays bound, so the kernel gives it to nobody else. SO_REUSEADDR lets a server have it."""
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _reservations.append(holder)
    return int(holder.getsockname()[1])


def mountpoints() -> list[Path]:
    """Read from the kernel's table, since stat() on a dead or stuck mount fails or hangs."""
    lines = Path("/proc/self/mounts").read_bytes().splitlines()
    return [
        Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field)))
        for field in (line.split(b" ")[1] for line in lines)
    ]


def remove_tree(top: Path) -> None:
    """Like `rm -r`, read-only directories included."""
    for parent, directories, _ in os.walk(top):
        for name in directories:
            if not os.path.islink(path := os.path.join(parent, name)):
                os.chmod(path, 0o700)
    shutil.rmtree(top)


@contextmanager
def scratch_directory() -> Iterator[Path]:
    """On a real disk, unlike /tmp on many systems, and open to other users for permission tests."""
    parent = os.environ.get("CKPTFS_SCRATCH_DIR", "/var/tmp")
    path = Path(tempfile.mkdtemp(prefix="ckptfs-", dir=parent)).resolve()
    path.chmod(0o755)
    try:
        yield path
    finally:
        left = [str(mount) for mount in mountpoints() if mount.is_relative_to(path)]
        assert not left, f"still mounted: {left}"
        remove_tree(path)
