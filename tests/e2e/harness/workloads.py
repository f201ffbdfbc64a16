"""Runs the training scripts in tests/workloads."""

import importlib.util
import os
import shlex
import subprocess
import sys

import pytest

from harness.node import Node
from harness.system import BINARY, REPOSITORY

WORKLOADS = REPOSITORY / "tests" / "workloads"
# Frameworks that are installed apart, for PYTHONPATH.
EXTRAS = os.environ.get("CKPTFS_EXTRAS_PATH", "")


def require(*modules: str) -> None:
    """Skips the test unless the modules are installed, without the cost of importing them."""
    for module in modules:
        if not importlib.util.find_spec(module):
            pytest.skip(f"{module} is not installed")


def paced(node: Node) -> list[str]:
    """As in real training, the policy is done with each save before the next."""
    return ["--after-save", shlex.join([str(BINARY), "wait", str(node.path), "--timeout", "60"])]


def workload_command(name: str, *args: object) -> list[str]:
    return [sys.executable, str(WORKLOADS / f"{name}.py"), *map(str, args)]


def run_workload(name: str, *args: object, env: dict[str, str] | None = None) -> list[str]:
    """The lines that tests/workloads/NAME.py prints. The last is a digest of the weights."""
    result = subprocess.run(
        workload_command(name, *args), env=os.environ | (env or {}), capture_output=True, text=True
    )
    assert result.returncode == 0, f"{result.args} failed\n{result.stdout}{result.stderr}"
    return result.stdout.splitlines()
