"""What the tests of packaging/ share."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from harness.checkpoints import read_files
from harness.node import Node
from harness.scenes import save_steps
from harness.system import REPOSITORY

PACKAGING = REPOSITORY / "packaging"
INSTALLED = Path("/usr/bin/ckptfs")
HELPER = Path("/sbin/mount.ckptfs")


def run(*words: object, **popen: Any) -> str:
    """The output of a command that must succeed."""
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **popen)
    assert result.returncode == 0, f"{result.args} failed\n{result.stdout}{result.stderr}"
    return str(result.stdout)


def find_tool(program: str) -> str:
    path = shutil.which(program, path=os.environ.get("CKPTFS_DEPLOY_PATH"))
    if not path:
        pytest.skip(f"no {program}")
    return path


@contextmanager
def using(binary: Path) -> Iterator[None]:
    """Nodes and commands run this binary, and not the build's."""
    with mock.patch("harness.node.BINARY", binary):
        yield


@contextmanager
def installed(deb: Path) -> Iterator[None]:
    """Installs the package on this machine, and purges it. It never replaces the user's own."""
    # Test runs in other checkouts take turns.
    with open(find_tool("dpkg")) as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        known = subprocess.run(["dpkg", "--status", "ckptfs"], capture_output=True).returncode == 0
        if known or INSTALLED.exists() or os.path.lexists(HELPER):
            pytest.skip("ckptfs is already installed on this machine")
        if any(Path("/etc/ckptfs").glob("*.conf")):
            pytest.skip("this machine has ckptfs services, which a purge would stop")
        try:
            run("dpkg", "--install", deb)
            yield
        finally:
            run("dpkg", "--purge", "ckptfs")
        assert not INSTALLED.exists() and not os.path.lexists(HELPER)


def do_main_job(node: Node) -> dict[str, Any]:
    """Saves, loses the node and recovers. Returns the status of the second mount."""
    saved = save_steps(node.mount(keep=1), [1, 2])
    node.replace()
    assert node.latest("run") == node / "run/checkpoint-2"
    for step, files in saved.items():
        assert read_files(node / f"run/checkpoint-{step}") == files
    # Asking for the time of birth makes the kernel send a request of another kind.
    subprocess.run(["stat", node / "run"], check=True, capture_output=True)
    status = node.status()
    node.unmount()
    return status
