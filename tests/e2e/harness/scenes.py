"""Steps that many tests of the tiers take. The run is always MOUNT/run."""

import errno
import multiprocessing
import os
import subprocess
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import pytest

from harness.checkpoints import DEFAULT_SIZE, Files, save_trainer, trainer_files, write_files
from harness.node import Node
from harness.system import BINARY, KIB, MIB, eventually

BLOCK = 4 * MIB
# Small files, headers and records: what may move when no tensor data should.
OVERHEAD = 128 * KIB
# With this --max-bandwidth, no upload of LARGE bytes finishes during a test.
TRICKLE = "32K"
LARGE = 8 * MIB


def save_steps(node: Node, steps: Iterable[int], size: int = DEFAULT_SIZE) -> dict[int, Files]:
    """Saves Trainer checkpoints, and lets the policy finish with each before the next."""
    saved = {}
    for step in steps:
        saved[step] = save_trainer(node / "run", step, size)
        node.wait("run")
    return saved


def save_sealed(node: Node, step: int, size: int = DEFAULT_SIZE) -> Files:
    """Waits for the seal alone, not for the archive."""
    files = save_trainer(node / "run", step, size)
    node.await_state(f"run/checkpoint-{step}")
    return files


def save_torn(node: Node, step: int) -> Files:
    """A Trainer killed between two files. With fewer, it would be a whole save_model()."""
    files = dict(list(trainer_files(step).items())[:4])
    write_files(node / f"run/checkpoint-{step}", files)
    node.await_state(f"run/checkpoint-{step}", "torn")
    return files


def checkpoints(*steps: int) -> set[str]:
    return {f"checkpoint-{step}" for step in steps}


def listing(directory: Path) -> set[str]:
    return set(os.listdir(directory))


def tiers_by_step(node: Node) -> dict[int, str]:
    return {row["step"]: row["tier"] for row in node.ls("run") if row["state"] == "sealed"}


def seen_by_a_new_node(new_node: Callable[[], Node], directory: str = "run") -> set[str]:
    observer = new_node().mount(read_only=True)
    try:
        return listing(observer / directory)
    except FileNotFoundError:
        return set()
    finally:
        observer.unmount()


def await_upload_start(node: Node, path: str) -> None:
    eventually(lambda: node.status()["backlog"]["uploading"] == path, f"{path} is uploading")


def in_new_process(action: Callable[[], object]) -> None:
    """ckptfs tells writers apart by process, so a trainer that is restarted needs a new one."""
    process = multiprocessing.get_context("fork").Process(target=action)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pytest's threads are idle
        process.start()
    process.join()
    assert process.exitcode == 0


def tool(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def du(path: Path, *options: str) -> int:
    return int(tool("du", "--summarize", "--block-size=1", *options, path).split()[0])


def assert_eio(action: Callable[[], object]) -> None:
    with pytest.raises(OSError) as failure:
        action()
    assert failure.value.errno == errno.EIO, failure.value


def on_terminal(*args: str | Path) -> str:
    """All that `ckptfs ARGS` writes to a terminal. It must succeed."""
    ours, theirs = os.openpty()
    with subprocess.Popen([BINARY, *args], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how a terminal reports its end
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return output.decode()
