"""The part of gpu/check that uses the GPU. supervisor.py starts it, and cleans up after it."""

import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import ckptfs_gpu

try:
    import torch

    import paths
    import speed
except ImportError as missing:
    raise SystemExit(f"FAILED: {missing}; set PYTHON to an interpreter that has it") from None


def output_of(*command: object) -> str:
    try:
        words = [str(word) for word in command]
        return subprocess.run(words, capture_output=True, text=True, timeout=20).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def describe_machine(device: str, disk: str) -> None:
    if device == "cpu":
        print("Device: the CPU. This is a rehearsal, and proves nothing about a GPU.")
    else:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = output_of(*query).partition("\n")[0] or "unknown"
        name = torch.cuda.get_device_name(device)
        print(f"Device: {name}, driver {driver}, CUDA {torch.version.cuda}")
    cores = len(os.sched_getaffinity(0))
    print(f"Host: Linux {platform.release()} on {platform.machine()}, {cores} cores")
    print(f"Disk: {disk or 'unknown'}")
    for name in "torch", "safetensors", "fastsafetensors":
        found = importlib.util.find_spec(name)
        print(f"{name}: {importlib.metadata.version(name) if found else 'not installed'}")


def describe_libraries() -> None:
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in sorted(mapped):
        if "/libcudart" in path or "/libcufile" in path:
            print(f"- loaded {path}")


def find_device(wanted: str) -> str:
    try:
        with ckptfs_gpu.Loader(wanted) as loader:
            return "cpu" if loader.device.type == "cpu" else str(loader.device)
    except (OSError, ValueError, RuntimeError) as error:
        raise SystemExit(
            f"FAILED: cannot use {wanted}: {error}\n"
            "This check needs a GPU. `--device cpu` rehearses it without one."
        ) from None


def main(directory: str, ckptfs: str, wanted: str, mib: str, rounds: str, seconds: str) -> None:
    deadline = time.monotonic() + float(seconds)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    scratch, device = Path(directory), find_device(wanted)
    mount = scratch / "mount" if ckptfs else None
    disk = output_of("findmnt", "-no", "FSTYPE,SOURCE,OPTIONS", "-T", scratch)[:160]
    describe_machine(device, disk)
    failed, not_run = paths.check_all(scratch, mount, device)
    describe_libraries()
    if failed:
        raise SystemExit(f"\nFAILED: {'; '.join(failed)}")

    size = int(mib) << 20 or speed.choose_size(scratch, device)
    speed.save((mount or scratch) / speed.CHECKPOINT, size)
    if mount:
        subprocess.run([ckptfs, "wait", mount, "--archived"], check=True)
    plain = (scratch / paths.BACKING if mount else scratch) / speed.CHECKPOINT
    try:
        speed.Bench(plain, mount, device, int(rounds), deadline).run(not disk.startswith("tmpfs"))
    except paths.WrongError as error:
        raise SystemExit(f"\nFAILED: {error}") from None
    print("\nPASSED: each path that ran gave the right bytes.")
    if not_run := not_run + ([] if mount else ["anything from a mount"]):
        print(f"NOT PROVEN: {'; '.join(not_run)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
