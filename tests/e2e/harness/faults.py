"""Disks that fail: one that is simulated call by call, and a real one that refuses writes."""

import errno
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness.crashes import NEVER, LoopDisk
from harness.node import Node
from harness.scenes import tool
from harness.system import BUILD_DIR

# The kinds of call, as in fault_shim.c.
TAKES, FREES, READS, SYNCS, META_PAGE = 1, 2, 4, 8, 16
LEFT, ERROR, KINDS, LASTING, FAILURES = range(5)


class Faults:
    """Fails the daemon's calls below `root`. Make it before the node is mounted."""

    def __init__(self, node: Node, root: Path | None = None) -> None:
        path = node.directory / "faults"
        path.write_bytes(bytes(40))
        with open(path, "r+b") as file:
            self._plan = memoryview(mmap.mmap(file.fileno(), 40)).cast("q")
        # With passthrough, the daemon would not see the writes that a failed sync loses.
        node.data_path = "ordinary"
        node.daemon_env = {
            "LD_PRELOAD": str(BUILD_DIR / "fault_shim.so"),
            "CKPTFS_FAULTS": str(path),
            "CKPTFS_FAULT_ROOT": str(root or node.cache),
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }

    def fail(
        self, kinds: int, step: int = 1, error: int = errno.EIO, lasting: bool = False
    ) -> None:
        self._plan[FAILURES] = 0
        self._plan[LEFT], self._plan[ERROR], self._plan[LASTING] = step, error, lasting
        self._plan[KINDS] = kinds

    def heal(self) -> None:
        self._plan[KINDS] = 0

    @property
    def failures(self) -> int:
        return self._plan[FAILURES]

    @property
    def calls(self) -> int:
        """Since fail() was given the step NEVER."""
        return NEVER - self._plan[LEFT]


class ThinDisk(LoopDisk):
    """An ext4 image in a tmpfs. With the tmpfs full, blocks not yet written cannot be."""

    def __init__(self, directory: Path, size: str) -> None:
        self._backing = directory / "tmpfs"
        self._backing.mkdir()
        tool("mount", "-t", "tmpfs", "-o", "size=1G", "tmpfs", self._backing)
        try:
            super().__init__(self._backing, size, "-E", "lazy_itable_init=0")
        except BaseException:
            tool("umount", self._backing)
            raise
        # The journal and the tables get their pages now, so that only file data is refused.
        with open(self.image, "r+b") as image:
            os.posix_fallocate(image.fileno(), 0, self.image.stat().st_size)

    @contextmanager
    def refusing_writes(self) -> Iterator[None]:
        tool("sync", "--file-system", self.path)
        tool("fstrim", "--minimum", "4M", self.path)
        used = tool("df", "--output=used", "--block-size=1", self._backing).split()[1]
        tool("mount", "-o", f"remount,size={used}", self._backing)
        try:
            yield
        finally:
            tool("mount", "-o", "remount,size=1G", self._backing)

    def close(self) -> None:
        super().close()
        tool("umount", "--lazy", self._backing)


def fill(directory: Path) -> None:
    """Takes every free block, with a file that the caller deletes."""
    with (
        open(directory / "filler", "ab", buffering=0) as filler,
        pytest.raises(OSError, match="No space"),
    ):
        while True:
            os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, 4096)


def use_up_inodes(directory: Path) -> None:
    with pytest.raises(OSError, match="No space"):
        while True:
            (directory / f"empty-{os.urandom(8).hex()}").touch()
