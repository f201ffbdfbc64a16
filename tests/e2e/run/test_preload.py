"""Lent descriptors keep the mount's promises. This process has the library; outsiders do not."""

import ctypes
import errno
import fcntl
import mmap
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from harness.checkpoints import noise, safetensors_bytes
from harness.node import SETTLE
from harness.system import KIB, LIBRARY, MIB, eventually, throughout

pytestmark = pytest.mark.preloaded

SAVE = "run/model-step1.safetensors"
ALICE = 61001
libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = libc.mmap.restype = ctypes.c_void_p


def is_lent(fd):
    """By the kernel's word, which the library does not change."""
    with open(f"/proc/self/fdinfo/{fd if isinstance(fd, int) else fd.fileno()}") as info:
        mount = next(line.split()[1] for line in info if line.startswith("mnt_id"))
    with open("/proc/self/mountinfo") as mounts:
        return not any(line.split()[0] == mount and "fuse.ckptfs" in line for line in mounts)


def outsider(script, *args, **popen):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    command = [sys.executable, "-Sc", f"import fcntl, os, sys\n{script}", *map(str, args)]
    return subprocess.Popen(command, env=environment, text=True, **popen)


def succeeds_outside(script, *args):
    return outsider(script, *args, stderr=subprocess.DEVNULL).wait() == 0


@contextmanager
def lent_writer(path):
    path.parent.mkdir(exist_ok=True)
    with open(path, "w+b", buffering=0) as file:
        assert is_lent(file)
        yield file


def stays_unsealed(mount):
    throughout(lambda: mount.row(SAVE).get("state", "writing") == "writing", 4 * SETTLE)


def daemon_bytes(mount):
    with open(f"/proc/{mount.pid}/io") as counters:
        return sum(int(line.split()[1]) for line in counters if "char" in line)


def test_bytes_pass_the_daemon_by_and_status_says_so(node):
    mount = node.mount(settle="1h")
    data = noise(8 * MIB)
    before = daemon_bytes(mount)
    (mount / "file").write_bytes(data)
    assert (mount / "file").read_bytes() == data
    assert daemon_bytes(mount) - before < MIB
    assert mount.status()["preload"] == {"files_read": 1, "files_written": 1, "writing": 0}
    assert "in use: 1 files written and 1 read" in mount.do("status").stdout


def test_a_stream_is_lent(mount):
    stream = ctypes.c_void_p(libc.fopen(bytes(mount / "file"), b"wb"))
    assert is_lent(libc.fileno(stream))
    libc.fputs(b"buffered", stream)
    assert libc.fclose(stream) == 0
    assert mount.status()["preload"]["writing"] == 0
    assert (mount / "file").read_bytes() == b"buffered"


def test_logs_databases_small_files_and_stubs_stay_with_the_mount(mount):
    (mount / "run").mkdir()
    (mount / SAVE).write_bytes(data := safetensors_bytes(2 * MIB))
    (mount / "small").write_bytes(b"x")
    mount.do("evict", "run")
    for name, mode in ("log", "ab"), ("small", "r+b"), ("small", "rb"), (SAVE, "rb"):
        with open(mount / name, mode) as file:
            assert not is_lent(file), (name, mode)
    assert (mount / SAVE).read_bytes() == data
    mount.do("fetch", "run")
    with open(mount / SAVE, "rb") as file:
        assert is_lent(file) and file.read() == data


def test_sizes_and_times_are_current_for_everyone(mount):
    path = mount / "file"
    script = (
        "for _ in sys.stdin: s = os.stat(sys.argv[1]); print(s.st_size, s.st_mtime_ns, flush=True)"
    )
    with (
        lent_writer(path) as file,
        outsider(script, path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher,
    ):
        for size in range(1, 30):
            file.write(b"x")
            print(file=watcher.stdin, flush=True)
            truth = (mount.cache / "tree/file").stat()
            assert watcher.stdout.readline() == f"{size} {truth.st_mtime_ns}\n"
        file.truncate(5)
    assert path.stat().st_size == 5


def test_an_outsider_reads_each_write_and_appends_after_it(mount):
    script = """
reader = os.open(sys.argv[1], os.O_RDONLY)
appender = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND)
for line in sys.stdin:
    os.write(appender, b"+")
    print(os.pread(reader, 100, 0).decode(), flush=True)
"""
    with (
        lent_writer(mount / "file") as file,
        outsider(script, mount / "file", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other,
    ):
        for written, seen in (b"a", "a+"), (b"bbbbb", "bbbbb+"), (b"c", "cbbbb++"):
            os.pwrite(file.fileno(), written, 0)
            print(file=other.stdin, flush=True)
            assert other.stdout.readline() == seen + "\n"


def test_mappings_of_one_file_are_all_lent_or_none_is(mount):
    with lent_writer(mount / "array") as creator, open(mount / "array", "r+b") as second:
        creator.truncate(8 * KIB)
        with mmap.mmap(creator.fileno(), 0) as one, mmap.mmap(second.fileno(), 0) as other:
            one[:3], other[3:6] = b"one", b"two"
            assert one[:6] == other[:6] == b"onetwo"
    os.truncate(mount / "array", 2 * MIB)
    with open(mount / "array", "r+b") as first, mmap.mmap(first.fileno(), 0) as unflushed:
        unflushed[:3] = b"new"
        with open(mount / "array", "rb") as reader:
            assert not is_lent(first) and not is_lent(reader) and reader.read(6) == b"newtwo"


def test_a_mapping_holds_the_seal_back(mount, archive):
    data = safetensors_bytes(MIB)
    with lent_writer(mount / SAVE) as file:
        file.write(data[:-4] + bytes(4))
        address = libc.mmap(None, len(data), mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
    stays_unsealed(mount)
    ctypes.memmove(address + len(data) - 4, data[-4:], 4)
    libc.munmap(ctypes.c_void_p(address), len(data))
    mount.wait()
    assert archive.files("run") == {"model-step1.safetensors": data}


@pytest.mark.parametrize("how", ["dup", "dup2", "F_DUPFD"])
def test_a_duplicate_holds_the_seal_back_and_is_still_the_mounts(mount, archive, how):
    data = safetensors_bytes(MIB)
    with lent_writer(mount / SAVE) as file:
        file.write(data[:-4] + bytes(4))
        copy = {
            "dup": libc.dup,
            "dup2": lambda fd: os.dup2(fd, 300),
            "F_DUPFD": lambda fd: fcntl.fcntl(fd, fcntl.F_DUPFD, 100),
        }[how](file.fileno())
    stays_unsealed(mount)
    assert os.path.samestat(os.fstat(copy), os.stat(mount / SAVE))
    os.pwrite(copy, data[-4:], len(data) - 4)
    os.close(copy)
    mount.wait()
    assert archive.files("run") == {"model-step1.safetensors": data}


@pytest.mark.parametrize("end", ["exit", "kill"])
@pytest.mark.parametrize("how", ["fork", "exec"])
def test_a_child_holds_the_seal_back_until_it_ends(mount, archive, how, end):
    data = safetensors_bytes(MIB)
    go, told = os.pipe()
    with lent_writer(mount / SAVE) as file:
        file.write(data[:-4])
        script = f"os.read(0, 1); os.write(1, {data[-4:]}); os.read(0, 1)"
        if how == "exec":
            child = outsider(script, stdin=go, stdout=file)
            pid, wait = child.pid, child.wait
        elif (pid := os.fork()) == 0:
            os.dup2(go, 0), os.dup2(file.fileno(), 1), exec(script), os._exit(0)
        else:
            wait = lambda: os.waitpid(pid, 0)  # noqa: E731
    os.write(told, b"1")
    eventually(lambda: (mount / SAVE).stat().st_size == len(data))
    stays_unsealed(mount)
    assert mount.status()["preload"]["writing"] == 1
    os.write(told, b"2") if end == "exit" else os.kill(pid, signal.SIGKILL)
    wait()
    mount.wait()
    assert archive.files("run") == {"model-step1.safetensors": data}
    assert mount.status()["preload"]["writing"] == 0


def test_the_quiet_time_starts_when_the_last_writer_has_gone(node):
    mount = node.mount(settle=2)
    with lent_writer(mount / SAVE) as file:
        file.write(safetensors_bytes())
        child = outsider("sys.stdin.read()", stdin=subprocess.PIPE, stdout=file)
    time.sleep(3.6)
    ended = time.monotonic()
    child.communicate()
    mount.await_state(SAVE)
    assert time.monotonic() - ended > 2


def test_a_writer_that_outlives_the_daemon_holds_the_seal_back(mount, archive):
    data = safetensors_bytes(MIB)
    (mount / "run").mkdir()
    fd = os.open(mount / SAVE, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.write(fd, data[:-4] + bytes(4))
    mount.kill()
    mount.remount()
    stays_unsealed(mount)
    os.pwrite(fd, data[-4:], len(data) - 4)
    for call in os.fsync, os.close:
        with pytest.raises(OSError) as failure:
            call(fd)
        assert failure.value.errno == errno.ENOTCONN
    mount.wait()
    assert archive.files("run") == {"model-step1.safetensors": data}


@pytest.mark.parametrize("how", ["wb", "r+b", "by /proc"])
def test_a_sealed_generation_is_never_written_to(node, how):
    mount = node.mount(max_bandwidth="64K")
    old = safetensors_bytes(2 * MIB)
    (mount / "run").mkdir()
    (mount / SAVE).write_bytes(old)
    mount.await_state(SAVE)
    with open(mount / SAVE, "rb") as reader:
        assert is_lent(reader)
        path = f"/proc/self/fd/{reader.fileno()}" if how == "by /proc" else mount / SAVE
        with open(path, "wb" if how == "wb" else "r+b", buffering=0) as writer:
            writer.write(b"other bytes")
            assert [held.read_bytes() for held in (mount.cache / "held").iterdir()] == [old]
    mount.kill()


def test_a_loan_ends_although_an_overwrite_gave_its_file_a_new_inode(mount):
    (mount / "run").mkdir()
    (mount / SAVE).write_bytes(safetensors_bytes(2 * MIB))
    mount.wait()
    before = os.listdir("/proc/self/fd")
    sealed = (mount / SAVE).stat().st_ino
    with lent_writer(mount / SAVE) as writer:
        writer.write(safetensors_bytes(seed=2))
        assert os.fstat(writer.fileno()).st_ino != sealed
    assert os.listdir("/proc/self/fd") == before
    mount.wait()


def test_a_descriptor_shows_nothing_of_the_cache(mount, scratch):
    (mount / "run").mkdir()
    (mount / SAVE).write_bytes(data := safetensors_bytes(2 * MIB))
    os.setxattr(mount / SAVE, "user.note", b"kept")
    mount.wait()
    with open(mount / SAVE, "rb") as file:
        assert is_lent(file)
        assert os.fstat(file.fileno()) == os.stat(mount / SAVE)
        assert os.listxattr(file.fileno()) == ["user.note"]
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == str(mount / SAVE)
        assert os.fstatvfs(file.fileno()).f_fsid == os.statvfs(mount.path).f_fsid
        os.fchmod(file.fileno(), 0o600)
    for target in mount / "copy", scratch / "copy":
        subprocess.run(["cp", "-a", mount / SAVE, target], check=True)
        assert (target.read_bytes(), os.listxattr(target)) == (data, ["user.note"])
    with lent_writer(mount / "forged") as file, pytest.raises(PermissionError):
        os.setxattr(file.fileno(), "user.ckptfs.mark", b"x")
    mount.wait()
    assert (mount.replace() / SAVE).stat().st_mode == 0o100600


@pytest.mark.parametrize("lock", ["flock", "lockf"])
def test_locks_hold_against_outsiders(mount, lock):
    attempt = f"fcntl.{lock}(open(sys.argv[1], 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with lent_writer(mount / "file") as file:
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
        assert not succeeds_outside(attempt, mount / "file")
        with open(mount / "file", "rb"):
            assert not succeeds_outside(attempt, mount / "file")
        getattr(fcntl, lock)(file, fcntl.LOCK_UN)
        assert succeeds_outside(attempt, mount / "file")
        getattr(fcntl, lock)(file, fcntl.LOCK_EX)
    assert succeeds_outside(attempt, mount / "file")


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shell_keeps_the_lock_that_flock_took(mount, shell):
    script = 'exec 9>"$1" && flock 9 && ! flock --nonblock "$1" true'
    subprocess.run([shell, "-c", script, "-", mount / "lock"], check=True)


def test_a_descriptor_that_is_closed_unseen_misleads_nothing(mount, scratch):
    fd = os.open(mount / "file", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    assert is_lent(fd)
    os.closerange(fd, fd + 1)
    reader, writer = os.pipe()
    assert reader == fd
    os.fchmod(reader, 0o700)
    assert (mount / "file").stat().st_mode == 0o100644
    os.close(reader), os.close(writer)
    mount.wait()


def test_many_open_files_fall_back_and_leave_nothing_open(mount):
    before = os.listdir("/proc/self/fd")
    files = [open(mount / f"file{number}", "w") for number in range(200)]  # noqa: SIM115
    assert sum(map(is_lent, files)) == 128
    for file in files:
        with file:
            file.write(file.name)
    assert all(path.read_text() == str(path) for path in mount.path.iterdir())
    assert os.listdir("/proc/self/fd") == before


def test_a_peer_sees_a_lent_file_once_it_is_closed(new_job):
    nodes = new_job(2, peers=True)
    for turn in range(20):
        writer, reader = nodes[turn % 2], nodes[1 - turn % 2]
        with lent_writer(writer / f"run/file{turn}") as file:
            file.write(data := noise(100 * KIB, turn))
        assert (reader / f"run/file{turn}").read_bytes() == data


@pytest.mark.root
def test_another_user_is_lent_files_only_to_read(node, scratch):
    mount = node.mount(allow_other=True)
    (mount / "alice").mkdir()
    os.chown(mount / "alice", ALICE, ALICE)
    shutil.copy(LIBRARY, scratch)
    script = "head -c 2M /dev/urandom | sed -n 'w alice/file' && sha256sum alice/file"
    environment = os.environ | {"LD_PRELOAD": str(scratch / LIBRARY.name)}
    subprocess.run(["sh", "-c", script], user=ALICE, cwd=mount.path, env=environment, check=True)
    assert mount.status()["preload"] == {"files_read": 1, "files_written": 0, "writing": 0}


def test_the_library_needs_only_libc():
    needed = subprocess.check_output(["objdump", "-p", LIBRARY], text=True).split("NEEDED")[1:]
    assert {text.split()[0] for text in needed} <= {"libc.so.6", "libdl.so.2", "libpthread.so.0"}
