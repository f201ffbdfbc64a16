"""Checks the GPU loader against safetensors, times it, and prints a report for a bug tracker."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

GPU = Path(__file__).resolve().parents[1]
TIME_LIMIT = 280
# The worker starts no load this long before the limit.
LAST_LOAD = 50
ROOM = 1 << 30
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu/check", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda:0", help="or cpu, to rehearse; default %(default)s")
    scratch = os.environ.get("CKPTFS_SCRATCH_DIR", "/var/tmp")
    add("--dir", type=Path, default=scratch, help="on the disk to test; default %(default)s")
    add("--ckptfs", default=shutil.which("ckptfs"), help="the command, if it is not on PATH")
    add("--mib", type=int, help="the checkpoint's size; this lifts the limit of five minutes")
    add("--rounds", type=int, default=3, help="default %(default)s")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.mib is not None and arguments.mib < 1):
        parser.error("--mib and --rounds must be 1 or more")
    return arguments


def build(directory: Path) -> None:
    flags = "-std=gnu11 -O2 -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -fPIC -fvisibility=hidden -shared"
    words = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split()]
    words += [*map(str, GPU.glob("lib/*.c")), "-o", f"{directory}/libckptfs_gpu.so"]
    try:
        subprocess.run([*words, "-ldl", "-lpthread"], check=True)
    except (OSError, subprocess.CalledProcessError):
        raise OSError(f"{words[0]} cannot build the library; set CC to a C compiler") from None


@contextmanager
def mounted(command: str | None, scratch: Path) -> Iterator[str]:
    """Gives the command's path, or "" if there can be no mount here."""
    (mount := scratch / "mount").mkdir()
    if not (command := shutil.which(command) if command else None):
        print("Mount: none, because ckptfs was not found; --ckptfs names it")
        yield ""
        return
    command = os.path.abspath(command)
    words = [command, "mount", f"{scratch}/archive", str(mount), "--cache", f"{scratch}/cache"]
    process = subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        why = process.communicate()[1].strip()
        print(f"Mount: none, because {why}" if process.returncode else f"Mount: by {command}")
        yield "" if process.returncode else command
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if process.wait() == 0:
            subprocess.run([command, "unmount", mount], stdout=subprocess.DEVNULL)


def supervise(arguments: argparse.Namespace, scratch: Path, deadline: float) -> int:
    """The worker is a process of its own, since CUDA and cuFile can crash or hang one."""
    if shutil.disk_usage(scratch).free < ROOM + 2 * ((arguments.mib or 0) << 20):
        raise OSError(f"{arguments.dir} needs 1 GiB free, and twice --mib")
    if os.statvfs(scratch).f_flag & os.ST_NOEXEC:
        raise OSError(f"{arguments.dir} is mounted noexec, so the library cannot be built there")
    build(scratch)
    paths = filter(None, [str(GPU / "python"), os.environ.get("PYTHONPATH")])
    variables = {"CKPTFS_GPU_LIBRARY_DIR": str(scratch), "PYTHONPATH": os.pathsep.join(paths)}
    variables["CUFILE_LOGFILE_PATH"] = str(log := scratch / "cufile.log")
    with mounted(arguments.ckptfs, scratch) as command:
        left = None if arguments.mib else deadline - time.monotonic()
        seconds = "inf" if left is None else left - LAST_LOAD
        words = [scratch, command, arguments.device, arguments.mib or 0, arguments.rounds, seconds]
        worker = [sys.executable, "-B", "-u", str(GPU / "checks/worker.py"), *map(str, words)]
        sys.stdout.flush()
        try:
            status = subprocess.run(worker, env=os.environ | variables, timeout=left).returncode
        except subprocess.TimeoutExpired:
            raise OSError("it did not finish within five minutes") from None
    if log.exists() and (lines := log.read_text(errors="replace").splitlines()[:5]):
        print("\ncufile.log begins:", *(line[:200] for line in lines), sep="\n")
    if status < 0:
        raise OSError(f"Python ended with signal {-status}")
    return status


def main() -> int:
    deadline = time.monotonic() + TIME_LIMIT
    arguments = parse_arguments()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=arguments.dir) as scratch:
            return supervise(arguments, Path(scratch).resolve(), deadline)
    except OSError as error:
        print(f"FAILED: {error}")
    except KeyboardInterrupt:
        print("FAILED: it was interrupted")
    return 1


if __name__ == "__main__":
    sys.exit(main())
