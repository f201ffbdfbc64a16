"""What the workloads share. Each saves or resumes, then prints a digest of its weights last."""

import argparse
import hashlib
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

STEPS = 12
SAVE_EVERY = 2


def command_line(description: str | None, *more_modes: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("mode", choices=["save", "resume", *more_modes])
    parser.add_argument("dir")
    parser.add_argument("--after-save", help="a command that stands for the time between saves")
    return parser


def run_hook(command: str | None) -> None:
    if command:
        subprocess.run(shlex.split(command), check=True)


def digest(arrays: Mapping[str, Any]) -> str:
    """Of named NumPy arrays."""
    result = hashlib.sha256()
    for name in sorted(arrays):
        result.update(name.encode())
        result.update(arrays[name].tobytes())
    return result.hexdigest()


def newest_step(directory: str) -> Path:
    """The DIR/step-<step> with the highest step."""
    steps = [path for path in Path(directory).iterdir() if re.fullmatch(r"step-\d+", path.name)]
    return max(steps, key=lambda path: int(path.name.removeprefix("step-")))
