"""A training node: a cache, a mountpoint and the daemon between them."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.archives import Archive
from harness.system import BINARY, QUERY_BINARY, eventually, mountpoints, remove_tree

SETTLE = 0.2
# A layout with no marker seals after ten times as long.
LONG_SETTLE = 10 * SETTLE

SANITIZER_ENV = {
    "G_SLICE": "always-malloc",
    "G_DEBUG": "gc-friendly,fatal-criticals",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}
CRASH_REPORT = re.compile(r"\w+Sanitizer|runtime error:|Assertion .* failed|assertion failed")

StrPath = str | os.PathLike[str]
Result = subprocess.CompletedProcess[str]


def ckptfs(
    *args: object, check: bool = True, timeout: float = 90, binary: str | None = None, **popen: Any
) -> Result:
    """Runs the command line. A crash or a sanitizer report fails even without `check`."""
    popen["env"] = SANITIZER_ENV | dict(popen.get("env") or os.environ)
    result = subprocess.run(
        [binary or str(BINARY), *map(str, args)],
        capture_output=True,
        errors="surrogateescape",
        timeout=timeout,
        **popen,
    )
    report = f"{result.args} exited with {result.returncode}\n{result.stdout}{result.stderr}"
    assert result.returncode >= 0 and not CRASH_REPORT.search(result.stderr), report
    assert result.returncode == 0 or not check, report
    return result


def flags(options: dict[str, object]) -> list[str]:
    """keep=2 gives `--keep 2`, True a bare flag, a list one flag each, None and False nothing."""
    words = []
    for name, values in options.items():
        flag = "--" + name.replace("_", "-")
        for value in values if isinstance(values, list) else [values]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, str(value)]
    return words


def _is_running(pid: int) -> bool:
    """False for a zombie too, once its last thread has gone and released its files."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False
    return "State:\tZ" not in status or "Threads:\t1\n" not in status


class Node:
    """`node / "run"` is a path in the mount, and methods take paths relative to the mount."""

    def __init__(self, directory: Path, archive: Archive, data_path: str | None = None) -> None:
        self.directory = directory
        self.archive = archive
        self.data_path = data_path
        self.path = directory / "mnt"
        self.cache = directory / "cache"
        self.env = dict(archive.env)  # added to the environment of the daemon and of commands
        self.daemon_env: dict[str, str] = {}  # added for a daemon in the foreground only
        self.launcher: list[str] = []  # the words before such a daemon's command
        self.peer_address = "127.0.0.1"
        self.fixed_options: dict[str, object] = {}  # for every mount
        self.options: dict[str, object] = {}  # those of the last mount
        self.pid: int | None = None
        self._process: subprocess.Popen[bytes] | None = None  # None for a background daemon
        self._stderr = directory / "daemon.log"
        self._past_logs = ""
        self.path.mkdir(parents=True)

    def __truediv__(self, relative: StrPath) -> Path:
        return self.path / relative

    def mount_arguments(self, **options: object) -> list[str]:
        defaults = {
            "cache": self.cache,
            "node": self.directory.name,
            "settle": SETTLE,
            "no_passthrough": self.data_path == "ordinary",
        }
        merged = defaults | self.archive.options | self.fixed_options | options
        return ["mount", self.archive.url, str(self.path), *flags(merged)]

    def mount(self, foreground: bool = True, **options: object) -> "Node":
        """Options are flags(). In the foreground the daemon's exit status can be checked."""
        assert self.pid is None, "already mounted"
        self.options = options
        arguments = self.mount_arguments(**options)
        if foreground:
            with open(self._stderr, "ab") as log:
                self._process = subprocess.Popen(
                    [*self.launcher, BINARY, *arguments, "--foreground"],
                    env={**self._environment(), **self.daemon_env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            self.pid = self._process.pid
            eventually(self._is_usable, "the mount is usable", timeout=60)
        else:
            self.run(*arguments)
            self.pid = self.status()["pid"]
        return self

    def unmount(self, *args: object, check: bool = True) -> Result:
        result = self.run("unmount", self.path, *args, check=check)
        if result.returncode == 0:
            self.await_exit()
        return result

    def await_exit(self) -> None:
        """For a daemon that has been told to stop. It must stop cleanly."""
        status = self._reap()
        assert status in (0, None), f"the daemon exited with {status}"
        assert not self.is_mounted()

    def kill(self, expect_running: bool = True) -> None:
        """kill -9. The cache stays."""
        assert self.pid
        assert _is_running(self.pid) or not expect_running, "the daemon had already died"
        self.abort()
        self._reap()
        self._detach()

    def abort(self) -> None:
        """Only sends the signal, which also frees callers stuck in the mount. Any thread."""
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def lose(self) -> None:
        """kill -9, and the disk is gone. mount() then makes this a replacement node."""
        if self.pid:
            self.kill()
        self._past_logs += self._background_log()
        remove_tree(self.cache)

    def remount(self, **changes: object) -> "Node":
        """Unmounts if need be, and mounts with the last options and these changes."""
        if self.pid:
            self.unmount()
        return self.mount(True, **(self.options | changes))

    def replace(self, **changes: object) -> "Node":
        """lose(), then remount()."""
        self.lose()
        return self.remount(**changes)

    def is_mounted(self) -> bool:
        return self.path in mountpoints()

    def run(self, *args: object, check: bool = True, **popen: Any) -> Result:
        """Runs `ckptfs ARGS`, which are passed as they are."""
        return ckptfs(*args, check=check, env=self._environment(), **popen)

    def do(self, command: str, path: StrPath = "", *args: object, check: bool = True) -> Result:
        """Runs `ckptfs COMMAND MOUNT/PATH ARGS`."""
        return self.run(command, self / path, *args, check=check)

    def wait(self, path: StrPath = "", archived: bool = False) -> None:
        self._query("wait", path, *flags({"timeout": 60, "archived": archived}))

    def status(self) -> dict[str, Any]:
        return dict(json.loads(self._query("status", "", "--json").stdout))

    def transferred(self, direction: str) -> int:
        """Bytes "uploaded" or "downloaded" since the mount started."""
        return int(self.status()["transfer"][f"{direction}_bytes"])

    def ls(self, path: StrPath = "") -> list[dict[str, Any]]:
        return list(json.loads(self._query("ls", path, "--json").stdout))

    def row(self, path: str) -> dict[str, Any]:
        """The row of `ckptfs ls` for one checkpoint; empty if it has none."""
        return next((row for row in self.ls(os.path.dirname(path)) if row["path"] == path), {})

    def tiers(self, path: StrPath = "") -> dict[str, str]:
        """The tier of each checkpoint, by its path relative to `path`, oldest first."""
        return {os.path.relpath(row["path"], path or "."): row["tier"] for row in self.ls(path)}

    def await_state(self, path: str, state: str = "sealed") -> None:
        eventually(lambda: self.row(path).get("state") == state, f"{path} is {state}")

    def latest(self, run: StrPath) -> Path:
        return Path(self.do("latest", run).stdout.removesuffix("\n"))

    def log(self) -> str:
        """All that this node's daemons have logged."""
        foreground = self._stderr.read_text(errors="replace") if self._stderr.exists() else ""
        return foreground + self._past_logs + self._background_log()

    def close(self) -> None:
        """Leaves no daemon or mount, and fails if a daemon crashed or a sanitizer spoke."""
        try:
            if self.pid:
                assert _is_running(self.pid), f"the daemon died with status {self._reap()}"
                # Leaks are reported only by a clean exit. A test may have left that impossible.
                if self.is_mounted():
                    self.unmount("--timeout", 5, check=False)
        finally:
            if self.pid:
                self.abort()
                self._reap()
            self._detach()
        assert not CRASH_REPORT.search(self.log()), "the daemon's log holds a crash report"

    def _query(self, command: str, path: StrPath, *args: object, check: bool = True) -> Result:
        binary = None if "LD_PRELOAD" in self.env else QUERY_BINARY
        return self.run(command, self / path, *args, check=check, binary=binary)

    def _environment(self) -> dict[str, str]:
        return os.environ | SANITIZER_ENV | self.env

    def _background_log(self) -> str:
        log = self.cache / "ckptfs.log"
        return log.read_text(errors="replace") if log.is_file() else ""

    def _is_usable(self) -> bool:
        assert self._process
        if self._process.poll() is not None:
            raise AssertionError(f"the mount exited with {self._reap()}\n{self.log()}")
        return self.is_mounted() and self._query("status", "", check=False).returncode == 0

    def _reap(self) -> int | None:
        pid = self.pid
        assert pid
        eventually(lambda: not _is_running(pid), "the daemon exits", timeout=60)
        status = self._process.wait() if self._process else None
        self.pid = self._process = None
        return status

    def _detach(self) -> None:
        if self.is_mounted():
            subprocess.run(["fusermount3", "-uz", self.path], check=True)
