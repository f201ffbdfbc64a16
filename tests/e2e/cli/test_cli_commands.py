"""How commands find the daemon, and what they print."""

import json
import re
import socket
import subprocess

import pytest

from harness.checkpoints import read_files, save_trainer
from harness.node import Node
from harness.scenes import on_terminal
from harness.system import BINARY, MIB, eventually


def exchange(node, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(node.cache / "control.sock"))
        connection.sendall(request + b"\n")
        return json.loads(connection.makefile().readline())


def test_tables(mount):
    assert mount.do("ls").stdout == "no checkpoints\n"
    save_trainer(mount / "run", 5)
    save_trainer(mount / "odd\x1b[2Jrun", 1000)
    mount.wait()
    heading, *lines = mount.do("ls").stdout.splitlines()
    assert " ".join(heading.split()) == "PATH STEP STATE TIER SAFETY SIZE LOCAL SAVED WHY NEXT"
    for line, row in zip(lines, mount.ls(), strict=True):
        assert line.startswith(row["path"].replace("\x1b", "\\x1b") + " ")
        assert line[: heading.index("STEP") + 4].endswith(f" {row['step']}")
        for column in ("state", "tier", "safety", "why", "next"):
            assert line[heading.index(column.upper()) :].startswith(row[column])

    status = dict(
        re.split(r"  +", line, maxsplit=1) for line in mount.do("status").stdout.splitlines()
    )
    assert status["archive"] == mount.archive.url
    assert status["data path"].startswith(mount.data_path + ": ")
    assert (status["checkpoints"], status["backlog"]) == ("2 both", "none")
    assert re.fullmatch(r"verified 1 item \(5\d\d\.\d KiB\)\n", mount.do("verify", "run").stdout)


def test_paths_may_be_relative_linked_or_gone(mount, scratch):
    files = save_trainer(mount / "run", 1)
    mount.wait()
    checkpoint = mount / "run/checkpoint-1"
    (scratch / "shortcut").symlink_to(mount / "run")
    assert mount.run("latest", "..", cwd=checkpoint).stdout == f"{checkpoint}\n"
    assert mount.run("latest", "shortcut", cwd=scratch).stdout == f"{checkpoint}\n"

    (mount / "alias").symlink_to("run/checkpoint-1")
    mount.do("pin", "alias")
    assert mount.row("run/checkpoint-1")["pinned"]
    assert "alias is no checkpoint" in mount.do("rm", "alias", check=False).stderr
    assert read_files(checkpoint) == files

    mount.do("rm", "run")
    assert not checkpoint.exists()
    mount.run("undelete", "./run/checkpoint-1/", cwd=mount.path)
    assert read_files(checkpoint) == files

    missing = mount.do("evict", "run/checkpoint-2", check=False)
    assert missing.returncode == 1 and "run/checkpoint-2" in missing.stderr


def test_long_paths_with_odd_characters(scratch, archive):
    node = Node(scratch / ("a, b\\ %41 é" * 15) / "node", archive)
    try:
        assert node.mount(foreground=False).status()["mountpoint"] == str(node.path)
        node.unmount()
    finally:
        node.close()


@pytest.mark.root
def test_a_bind_mount_of_a_subdirectory(mount, scratch):
    save_trainer(mount / "team/run", 1)
    mount.wait()
    (scratch / "bound").mkdir()
    subprocess.run(["mount", "--bind", mount / "team", scratch / "bound"], check=True)
    try:
        found = mount.run("latest", scratch / "bound/run").stdout
    finally:
        subprocess.run(["umount", scratch / "bound"], check=True)
    assert found == f"{scratch}/bound/run/checkpoint-1\n"


def test_progress_shows_on_a_terminal_only(node):
    mount = node.mount(max_bandwidth="2M")
    save_trainer(mount / "run", 1, size=4 * MIB)
    command = [BINARY, "wait", mount.path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as piped:
        shown = on_terminal("wait", mount.path)
        assert (piped.stdout.read(), piped.wait()) == (b"", 0)
    assert re.search(r"\ruploading [\d.]+ \w+ of 4\.3 MiB \(\d+%\), [\d.]+ \w+/s, \d+s left", shown)
    assert shown.endswith("\r\x1b[K") and "\n" not in shown


def test_a_timeout_or_a_killed_client_ends_the_command(node):
    mount = node.mount(max_bandwidth="16K")
    save_trainer(mount / "run", 1, size=4 * MIB)
    mount.await_state("run/checkpoint-1")
    result = mount.do("wait", "", "--timeout", "0.3", check=False)
    assert result.returncode == 1 and "not archived: run/checkpoint-1: " in result.stderr

    def connections():
        with open("/proc/net/unix") as table:
            inodes = {line.split()[6] for line in table if line.split()[5] == "03"}
        links = subprocess.getoutput(f"readlink /proc/{mount.pid}/fd/*")
        return inodes & set(re.findall(r"socket:\[(\d+)\]", links))

    eventually(lambda: not connections(), "earlier commands have gone")
    with subprocess.Popen([BINARY, "wait", mount.path]) as client:
        eventually(connections, "the client connects")
        client.kill()
    eventually(lambda: not connections(), "the daemon ends the command")
    mount.kill()


def test_the_socket_refuses_bad_requests_and_goes_on(mount):
    def request(**fields):
        return json.dumps({"version": 1, "command": "ls", "path": ""} | fields).encode()

    for text, cause in [
        (b"not json", "cannot read the request"),
        (request(path="x" * 70_000), "too long"),
        (request(version=2), "another protocol"),
        (request(command="later"), "no command 'later'"),
        (request(path=7), "malformed"),
        (request(path="../held"), "not a path in the mount"),
        (request(path="a%00b"), "not a path in the mount"),
    ]:
        reply = exchange(mount, text)
        assert reply["code"] < 0 and cause in reply["message"]
    assert exchange(mount, request()) == {"code": 0, "message": "", "result": []}


@pytest.mark.root
def test_other_users_cannot_command_the_daemon(node):
    mount = node.mount(allow_other=True)
    (mount / "file").touch()

    def try_as_nobody():
        # By descriptor, because that user may be unable to enter the build directory.
        with open(BINARY, "rb") as binary:
            command = [f"/proc/self/fd/{binary.fileno()}", "adopt", mount / "file"]
            ids = {"user": 65534, "group": 65534, "pass_fds": [binary.fileno()]}
            return subprocess.run(command, capture_output=True, text=True, **ids).stderr

    assert "only root and the user who mounted it" in try_as_nobody()
    mount.cache.chmod(0o711)
    (mount.cache / "control.sock").chmod(0o666)
    assert "only root and the user who mounted it" in try_as_nobody()
    assert (mount / "file").exists()
