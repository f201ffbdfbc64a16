"""Seeded random calls give the same results in a mount as in a plain directory."""

import mmap
import os
import random
import stat
from functools import partial

import pytest

STEPS = 2500
NAMES = "abc"
OPEN_FLAGS = [
    os.O_RDONLY,
    os.O_RDWR,
    os.O_RDWR | os.O_CREAT,
    os.O_RDWR | os.O_CREAT,
    os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    os.O_WRONLY | os.O_APPEND,
]


def summary(status):
    size = None if stat.S_ISDIR(status.st_mode) else status.st_size
    return status.st_mode, status.st_nlink, size


class Side:
    """Arguments are drawn from `dice`, so two sides with one seed make the same calls."""

    def __init__(self, root, seed):
        self.root = root
        self.dice = random.Random(seed)
        self.files = []

    def path(self):
        depth = self.dice.choice([1, 1, 2, 2, 3])
        return self.root.joinpath(*self.dice.choices(NAMES, k=depth))

    def offset(self):
        return self.dice.randrange(self.dice.choice([100, 20_000, 300_000]))

    def data(self):
        return self.dice.randbytes(self.offset())

    def open(self):
        fd = os.open(self.path(), self.dice.choice(OPEN_FLAGS) | os.O_NOFOLLOW, 0o644)
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.close(fd)
        else:
            self.files.append(fd)

    def close(self, fd):
        self.files.remove(fd)
        os.close(fd)

    def write_mapped(self, fd):
        if size := os.fstat(fd).st_size:
            with mmap.mmap(fd, size) as mapped:
                mapped[self.offset() % size] ^= 0xFF
                mapped.flush()

    def calls_by_name(self):
        return {
            "open": self.open,
            "open again": self.open,
            "mkdir": lambda: os.mkdir(self.path()),
            "rmdir": lambda: os.rmdir(self.path()),
            "unlink": lambda: os.unlink(self.path()),
            "rename": lambda: os.rename(self.path(), self.path()),
            "link": lambda: os.link(self.path(), self.path(), follow_symlinks=False),
            "symlink": lambda: os.symlink(self.dice.choice(NAMES), self.path()),
            "truncate": lambda: os.truncate(self.path(), self.offset()),
            "chmod": lambda: os.chmod(self.path(), 0o700 | self.dice.randrange(0o100)),
            "stat": lambda: summary(os.lstat(self.path())),
            "list": lambda: sorted(os.listdir(self.path())),
            "read whole": lambda: self.path().read_bytes(),
            "setxattr": lambda: os.setxattr(self.path(), "user.a", self.dice.randbytes(8)),
            "getxattr": lambda: os.getxattr(self.path(), "user.a"),
        }

    def calls_on_file(self):
        return {
            "close": self.close,
            "pread": lambda fd: os.pread(fd, self.offset(), self.offset()),
            "write": lambda fd: os.write(fd, self.data()),
            "pwrite": lambda fd: os.pwrite(fd, self.data(), self.offset()),
            "ftruncate": lambda fd: os.ftruncate(fd, self.offset()),
            "fallocate": lambda fd: os.posix_fallocate(fd, self.offset(), 1 + self.offset()),
            "fstat": lambda fd: summary(os.fstat(fd)),
            "mmap": self.write_mapped,
        }

    def step(self):
        calls = self.calls_by_name()
        if self.files:
            fd = self.dice.choice(self.files)
            calls |= {name: partial(call, fd) for name, call in self.calls_on_file().items()}
        name = self.dice.choice(list(calls))
        try:
            return name, calls[name]()
        except OSError as error:
            return name, error.strerror

    def tree(self):
        found = {}
        for parent, directories, files in os.walk(self.root):
            for path in (self.root / parent / name for name in directories + files):
                if path.is_symlink():
                    contents = os.readlink(path)
                else:
                    contents = path.is_file() and path.read_bytes()
                found[str(path.relative_to(self.root))] = (summary(path.lstat()), hash(contents))
        return found


@pytest.mark.both_data_paths
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_calls_match_a_plain_directory(node, scratch, seed):
    # Settling at once lets uploads run among the calls.
    mount = node.mount(settle="10ms")
    (scratch / "plain").mkdir()
    plain, mounted = Side(scratch / "plain", seed), Side(mount.path, seed)
    try:
        for step in range(STEPS):
            name, expected = plain.step()
            assert mounted.step()[1] == expected, f"step {step}: {name}"
    finally:
        for fd in plain.files + mounted.files:
            os.close(fd)
    assert mounted.tree() == plain.tree()
    mount.remount()
    assert mounted.tree() == plain.tree()
