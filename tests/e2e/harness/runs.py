"""Starts `ckptfs run` for a node, whose run is MOUNT/run."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from harness import node as nodes
from harness.node import CRASH_REPORT, SANITIZER_ENV, Node
from harness.system import REPOSITORY

# Each script can save a checkpoint with save(STEP), and is in the run.
PRELUDE = f"""
import os, signal, sys, time
from pathlib import Path
sys.path.insert(0, {str(REPOSITORY / "tests/e2e")!r})
from harness.checkpoints import save_trainer, write_files
run = Path(os.environ["CKPTFS_RUN"])
resume = os.environ["CKPTFS_RESUME"]
save = lambda step: save_trainer(run, step)
say = lambda *words: print(*words, flush=True)
"""


def python(script: str) -> list[str]:
    return [sys.executable, "-c", PRELUDE + script]


def run_words(node: Node, **options: object) -> list[str]:
    """Up to the command. Options are flags()."""
    _, archive, mountpoint, *flags = node.mount_arguments(**options)
    places = ["--archive", archive, "--mountpoint", mountpoint]
    return [str(nodes.BINARY), "run", str(node / "run"), *places, *flags, "--"]


class Task(subprocess.Popen[str]):
    def __init__(self, node: Node, words: list[str], **popen: Any) -> None:
        self.node = node
        # A sanitized ckptfs may run inside another's command.
        relaxed = {"ASAN_OPTIONS": "verify_asan_link_order=0"}
        environment = os.environ | SANITIZER_ENV | relaxed | node.env | popen.pop("env", {})
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        super().__init__([*node.launcher, *words], env=environment, text=True, **pipes, **popen)

    def line(self) -> str:
        assert self.stdout and self.stderr
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.removesuffix("\n")

    def proceed(self) -> None:
        assert self.stdin
        print(file=self.stdin, flush=True)

    def finish(self, status: int = 0) -> tuple[str, str]:
        output, complaints = self.communicate(timeout=200)
        assert self.returncode == status and not CRASH_REPORT.search(complaints), complaints
        return output, complaints


def daemon_of(node: Node) -> int:
    return int(json.loads(node.do("status", "", "--json").stdout)["pid"])


def preempt(task: Task) -> None:
    """As Slurm does it: every process of the step gets the signal, the daemon too."""
    with open(f"/proc/{task.pid}/task/{task.pid}/children") as children:
        processes = [daemon_of(task.node), task.pid, *map(int, children.read().split())]
    for pid in processes:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
