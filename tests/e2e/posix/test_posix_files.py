"""Open files behave as on a local disk, on both data paths."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.checkpoints import noise, safetensors_bytes
from harness.system import KIB, MIB, eventually

pytestmark = pytest.mark.both_data_paths


@contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT):
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def save_sealed(mount, data, name="run/model-step1.safetensors"):
    (mount / name).parent.mkdir(exist_ok=True)
    (mount / name).write_bytes(data)
    mount.wait(archived=True)
    return mount / name


def daemon_io(mount):
    with open(f"/proc/{mount.pid}/io") as counters:
        return {name: int(value) for name, value in (line.split(":") for line in counters)}


def test_only_the_ordinary_path_passes_data_through_the_daemon(node, data_path):
    mount = node.mount(settle="1h")
    assert mount.status()["data_path"] == data_path
    data = noise(8 * MIB)
    before = daemon_io(mount)["wchar"]
    with opened(mount / "created") as fd:
        os.write(fd, data)
    with opened(mount / "created", os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, data)
    written = daemon_io(mount)["wchar"] - before
    assert written < MIB if data_path == "passthrough" else written >= 2 * len(data)
    assert (mount / "created").read_bytes() == 2 * data


def test_random_writes_truncation_and_sync(mount):
    path = mount / "file"
    with opened(path) as fd:
        os.pwrite(fd, b"end", 3 * MIB)
        os.pwrite(fd, b"start", 0)
        assert os.fstat(fd).st_size == 3 * MIB + 3
        assert os.pread(fd, 9, 3 * MIB - 2) == b"\0\0end"
        os.ftruncate(fd, 4)
        os.ftruncate(fd, 6)
        os.fsync(fd)
        os.fdatasync(fd)
    assert path.read_bytes() == b"star\0\0"
    os.truncate(path, 2)
    assert path.read_bytes() == b"st"
    with opened(path, os.O_WRONLY | os.O_TRUNC | os.O_SYNC) as fd:
        os.write(fd, b"x")
    assert path.read_bytes() == b"x"
    with pytest.raises(FileExistsError):
        os.open(path, os.O_CREAT | os.O_EXCL)
    with opened(mount.path, os.O_DIRECTORY) as fd:
        os.fsync(fd)


def test_appenders_never_overwrite_each_other(mount):
    def append(writer):
        for line in range(100):
            with open(mount / "log", "a") as log:
                log.write(f"{writer} {line}\n")

    with ThreadPoolExecutor() as pool:
        list(pool.map(append, range(4)))
    expected = [f"{writer} {line}" for writer in range(4) for line in range(100)]
    assert sorted((mount / "log").read_text().splitlines()) == sorted(expected)


def test_fallocate_holes_and_seeking(mount):
    path = mount / "file"
    with opened(path) as fd:
        os.posix_fallocate(fd, 0, 3 * MIB)
        assert os.fstat(fd).st_blocks * 512 >= 3 * MIB == os.fstat(fd).st_size
        os.write(fd, b"x" * 3 * MIB)
        assert path.read_bytes() == b"x" * 3 * MIB
        subprocess.run(["fallocate", "-p", "-o", "1MiB", "-l", "1MiB", path], check=True)
        assert os.lseek(fd, 0, os.SEEK_HOLE) == MIB
        assert os.lseek(fd, MIB, os.SEEK_DATA) == 2 * MIB
    assert path.read_bytes() == b"x" * MIB + bytes(MIB) + b"x" * MIB


@pytest.mark.parametrize("mode", [os.O_WRONLY, os.O_RDWR], ids=["write-only", "read-write"])
def test_an_open_reader_sees_each_write_at_once(mount, mode):
    path = mount / "file"
    path.write_bytes(bytes(8 * KIB))
    with opened(path, mode) as writer, opened(path, os.O_RDONLY) as reader:
        mapped = mmap.mmap(reader, 0, prot=mmap.PROT_READ)
        for value in range(1, 50):
            os.pwrite(writer, bytes([value]), 5000)
            assert os.pread(reader, 1, 5000)[0] == mapped[5000] == value
        mapped.close()


def test_a_rewrite_that_keeps_size_and_time_is_seen(mount):
    path = mount / "file"
    for value in (b"a", b"b", b"c"):
        with opened(path) as fd:
            os.write(fd, value * 8 * KIB)
        os.utime(path, (1, 1))
        assert path.read_bytes() == path.read_bytes() == value * 8 * KIB


def test_shared_mappings_write_through_even_after_close(mount):
    path = mount / "file"
    with opened(path) as fd:
        os.ftruncate(fd, MIB)
        shared = mmap.mmap(fd, 0)
        private = mmap.mmap(fd, 0, mmap.MAP_PRIVATE)
        os.pwrite(fd, b"write", 100)
    assert shared[100:105] == b"write"
    shared[:6] = b"shared"
    private[200:207] = b"private"
    shared.flush()
    shared.close()
    private.close()
    assert path.read_bytes() == (b"shared".ljust(100, b"\0") + b"write").ljust(MIB, b"\0")


def test_direct_io(mount):
    data = noise(2 * MIB)
    source, target = mmap.mmap(-1, len(data)), mmap.mmap(-1, len(data))
    source[:] = data
    with opened(mount / "file", os.O_RDWR | os.O_CREAT | os.O_DIRECT) as fd:
        assert os.pwritev(fd, [source], 0) == len(data)
    with opened(mount / "file", os.O_RDONLY | os.O_DIRECT) as fd:
        assert os.preadv(fd, [target], 0) == len(data)
    assert target[:] == data == (mount / "file").read_bytes()


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_locks_exclude_other_processes_by_any_name(mount, lock):
    def is_free():
        attempt = f"fcntl.{lock}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        command = [sys.executable, "-Sc", f"import fcntl, sys; {attempt}", mount / "link"]
        return subprocess.run(command, capture_output=True).returncode == 0

    with opened(mount / "file") as fd:
        os.link(mount / "file", mount / "link")
        getattr(fcntl, lock)(fd, fcntl.LOCK_EX)
        assert not is_free()
    assert is_free()


def test_a_file_with_no_name_keeps_working(mount):
    with opened(mount / "file") as fd:
        os.write(fd, b"before")
        os.unlink(mount / "file")
        (mount / "file").write_bytes(b"another")
        os.write(fd, b" after")
        os.ftruncate(fd, 10)
        os.fchmod(fd, 0o640)
        os.utime(fd, ns=(1, 2))
        os.setxattr(fd, "user.note", b"kept")
        status = os.fstat(fd)
        assert (status.st_nlink, status.st_size, status.st_mode, status.st_mtime_ns) == (
            0,
            10,
            0o100640,
            2,
        )
        assert (os.listxattr(fd), os.getxattr(fd, "user.note")) == (["user.note"], b"kept")
        with open(f"/proc/self/fd/{fd}", "rb") as again:
            assert again.read() == b"before aft"
    assert os.listdir(mount.path) == ["file"]
    assert (mount / "file").read_bytes() == b"another"


def test_readers_never_miss_a_file_that_is_replaced_by_rename(mount):
    (mount / "state").write_bytes(b"0" * 100)

    def replace():
        for turn in range(300):
            (mount / "state.tmp").write_bytes(str(turn % 10).encode() * 100)
            os.replace(mount / "state.tmp", mount / "state")

    def read(writer):
        while not writer.done():
            data = (mount / "state").read_bytes()
            assert data == data[:1] * 100 and os.stat(mount / "state").st_size == 100

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(replace)
        for task in [writer, pool.submit(read, writer), pool.submit(read, writer)]:
            task.result()


def test_a_reader_keeps_the_sealed_bytes_while_the_file_is_saved_again(node):
    # Throttled, so that the old generation is still held for its upload.
    mount = node.mount(max_bandwidth="64K")
    old, new = safetensors_bytes(MIB, "old"), safetensors_bytes(KIB, "new")
    path = mount / "run/model-step1.safetensors"
    path.parent.mkdir()
    path.write_bytes(old)
    mount.await_state("run/model-step1.safetensors")
    with opened(path, os.O_RDONLY) as reader:
        path.write_bytes(new)
        assert path.read_bytes() == new
        assert os.fstat(reader).st_size == len(old)
        assert os.pread(reader, 2 * MIB, 0) == old
        with open(f"/proc/self/fd/{reader}", "rb") as again:
            assert again.read() == old
    mount.kill()


def test_opens_before_and_after_eviction_overlap(mount):
    data = safetensors_bytes(MIB)
    path = save_sealed(mount, data)
    with opened(path, os.O_RDONLY) as early:
        mount.do("evict", "run")
        assert path.stat().st_blocks * 512 < len(data) / 2
        with opened(path, os.O_RDONLY) as late:
            assert os.pread(late, 2 * MIB, 0) == data
            with open(path, "ab") as writer:
                writer.write(b"more")
            assert path.read_bytes() == data + b"more"
        assert os.pread(early, len(data), 0) == data


def test_readers_are_undisturbed_by_evictions_and_fetches(mount):
    data = safetensors_bytes(256 * KIB)
    path = save_sealed(mount, data)

    def churn():
        for _ in range(6):
            mount.do("evict", "run")
            mount.do("fetch", "run")

    def read(churner):
        while not churner.done():
            assert path.read_bytes() == data and path.stat().st_size == len(data)

    with ThreadPoolExecutor() as pool:
        churner = pool.submit(churn)
        for task in [churner, *(pool.submit(read, churner) for _ in range(3))]:
            task.result()


@pytest.mark.parametrize("how", ["copy_file_range", "sendfile", "cp"])
def test_copies_of_an_evicted_file_have_its_bytes(mount, how):
    data = safetensors_bytes(3 * MIB)
    path = save_sealed(mount, data)
    mount.do("evict", "run")
    with opened(path, os.O_RDONLY) as source, opened(mount / "copy") as target:
        assert os.lseek(source, 0, os.SEEK_HOLE) == len(data)
        assert os.lseek(source, 5, os.SEEK_DATA) == 5
        os.lseek(source, 0, os.SEEK_SET)
        if how == "copy_file_range":
            # Some builds of Python lack os.copy_file_range.
            copy_file_range = ctypes.CDLL(None).copy_file_range
            while copy_file_range(source, None, target, None, ctypes.c_size_t(MIB + 1), 0) > 0:
                pass
        elif how == "sendfile":
            shutil.copyfile(path, mount / "copy")
        else:
            subprocess.run(["cp", "-a", "--sparse=always", path, mount / "copy"], check=True)
    assert (mount / "copy").read_bytes() == data


def test_programs_run(mount):
    shutil.copy(shutil.which("echo"), mount / "echo")
    assert subprocess.check_output([mount / "echo", "ran"]) == b"ran\n"


def test_closed_files_leave_no_descriptor_in_the_daemon(mount):
    def descriptors():
        return len(os.listdir(f"/proc/{mount.pid}/fd"))

    before = descriptors()
    for number in range(300):
        (mount / "new").write_bytes(b"x")
        os.replace(mount / "new", mount / f"file{number % 150}")
    eventually(lambda: descriptors() < before + 50, "the descriptors are closed")
    mount.kill()


def test_a_read_only_mount_refuses_changes(mount):
    (mount / "notes").write_text("kept")
    mount.remount(read_only=True)
    assert (mount / "notes").read_text() == "kept"
    for change in (lambda path: path.write_text("x"), os.unlink, lambda path: path.chmod(0)):
        with pytest.raises(OSError) as refusal:
            change(mount / "notes")
        assert refusal.value.errno == errno.EROFS
