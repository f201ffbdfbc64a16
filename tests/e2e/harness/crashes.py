"""Ways to stop a daemon at a chosen step: after a call to the disk, or around a request."""

import json
import mmap
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.node import Node
from harness.s3_proxy import Proxy, Reply, Request
from harness.scenes import tool
from harness.system import BUILD_DIR

NEVER = 1 << 40


class Countdown:
    """The daemon dies when `left` reaches zero."""

    left: int

    def after_crash(self) -> None:
        pass

    def close(self) -> None:
        pass


class DiskCountdown(Countdown):
    def __init__(self, node: Node) -> None:
        path = node.directory / "countdown"
        path.write_bytes(bytes(8))
        with open(path, "r+b") as file:
            self._count = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        node.daemon_env = {
            "LD_PRELOAD": str(BUILD_DIR / "crash_shim.so"),
            "CKPTFS_COUNTDOWN": str(path),
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }

    @property
    def left(self) -> int:
        return self._count[0]

    @left.setter
    def left(self, count: int) -> None:
        self._count[0] = count


class RequestCountdown(Countdown):
    """Each request that writes is two steps: before the server sees it, and before its reply."""

    def __init__(self, node: Node) -> None:
        self.left = 0
        self._node = node
        self._proxy = Proxy(node.archive.server.port, self._serve)
        node.fixed_options = {"endpoint": self._proxy.endpoint}

    def _survives(self, request: Request) -> bool:
        self.left -= request.command not in ("GET", "HEAD")
        dies = self.left == 0 and request.command not in ("GET", "HEAD")
        if dies:
            self._node.abort()
        return not dies

    def _serve(self, request: Request) -> Reply | None:
        reply = request.forward() if self._survives(request) else None
        return reply if reply and self._survives(request) else None

    def close(self) -> None:
        self._proxy.__exit__()


class LoopDisk:
    """An ext4 filesystem in a file. Its journal commits only when something syncs."""

    def __init__(self, directory: Path, size: str, *format_options: object) -> None:
        self.image, self.path = directory / "disk.img", directory / "disk"
        self.path.mkdir()
        tool("mkfs.ext4", "-q", "-m", 0, "-b", 4096, *format_options, self.image, size)
        try:
            self._mount()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot mount a loop device: {error}")

    def _mount(self) -> None:
        tool("mount", "-o", "loop,commit=600", self.image, self.path)

    def remount(self) -> None:
        """Forgets all that was only in memory."""
        tool("umount", self.path)
        self._mount()

    def cut_power(self) -> None:
        """Keeps what had reached the device, and loses what was only in memory."""
        survivor = self.image.with_suffix(".copy")
        while True:
            tool("cp", "--sparse=always", self.image, survivor)
            if (
                subprocess.run(["cmp", "--silent", self.image, survivor], check=False).returncode
                == 0
            ):
                break
        self.close()
        survivor.replace(self.image)
        self._mount()

    def close(self) -> None:
        tool("umount", "--lazy", self.path)


class PowerCountdown(DiskCountdown):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        node.daemon_env["CKPTFS_COUNT_SYNCS"] = "1"
        self._disk = LoopDisk(node.directory, "64M", "-E", "lazy_itable_init=0")
        self._state = self._disk.path / "cache/cache.json"
        node.cache = self._state.parent

    def after_crash(self) -> None:
        self._disk.cut_power()
        state = json.loads(self._state.read_text())
        self._state.write_text(json.dumps(state | {"running_since_boot": "the boot before"}))

    def close(self) -> None:
        self._disk.close()


@contextmanager
def counting(kind: type[Countdown], node: Node) -> Iterator[Countdown]:
    countdown = kind(node)
    try:
        yield countdown
    finally:
        countdown.left = -1
        try:
            node.close()
        finally:
            countdown.close()
