"""What an operator sets up and watches: the config file, mount(8), readiness, hooks and metrics."""

import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import pytest

from harness.checkpoints import save_trainer, total_size
from harness.jobs import save_settled
from harness.node import SANITIZER_ENV, ckptfs
from harness.scenes import LARGE, checkpoints, listing, save_sealed, save_steps
from harness.system import BINARY, eventually, free_port

AWKWARD = 'a "run"\\; $(touch x)\nmore'


def test_policy_differs_by_run(node, archive, scratch):
    sweeps = "sweeps-with-a-name-that-is-longer-than-a-section-of-inih-may-be"
    config = scratch / "ckpt.conf"
    config.write_text(
        f"[mount]\nkeep = 2\n[run {sweeps}]\nkeep = 1\nmirror-every = 3\n"
        f"[RUN '{node.path}/{sweeps}/dear/'] # all of these\r\nMirror_Every = 1\r\ntrash = 0\r\n"
    )
    node.mount(config=config)
    runs = ["run", f"{sweeps}/a", f"{sweeps}/dear"]
    for step in 1, 2, 3, 4:
        for run in runs:
            save_trainer(node / run, step)
        node.wait()
    assert [list(node.tiers(run).values()) for run in runs] == [
        ["archive", "archive", "both", "both"],
        ["archive", "local"],
        ["archive", "archive", "archive", "both"],
    ]
    assert [(run["keep"], run["mirror_every"]) for run in node.status()["runs"]] == [
        (2, 1),
        (1, 3),
        (1, 1),
    ]
    assert f"/{sweeps}/a: keep 1, mirror every 3" in node.do("status").stdout

    for run in runs[0], runs[2]:
        node.do("rm", f"{run}/checkpoint-1")
    node.wait()
    node.do("undelete", "run/checkpoint-1")
    assert node.do("undelete", f"{runs[2]}/checkpoint-1", check=False).returncode == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[run a]\nkep = 1", "conf:2: unknown option 'kep' (did you mean keep?)"),
        ("[run a]\nsettle = 1", "settle cannot differ by run; put it under [mount]"),
        ("[run a]\nkeep = 1\nkeep = 2", "keep is set twice"),
        ("[run a]\nkeep = 1\n[run a/]\ntrash = 1", "[run a] is there twice"),
        ("[run ../a]\nkeep = 1", "[run ../a] is not in"),
        ("[run]\nkeep = 1", "unknown section [run]"),
        ("on-commit = no-such-program", "not a program that can be run"),
        ("on-commit = echo 'a", "on-commit"),
    ],
)
def test_bad_config_files(node, scratch, text, cause):
    (scratch / "conf").write_text(text)
    result = node.run(*node.mount_arguments(config=scratch / "conf"), check=False)
    assert result.returncode == 2 and cause in result.stderr


def test_a_config_file_can_name_the_archive_and_the_mountpoint(node, archive, scratch):
    config = scratch / "ckpt.conf"
    config.write_text(f"archive = {archive.url}\nmountpoint = {node.path}\ncache = {node.cache}\n")
    node.run("mount", "--config", config, "--settle", 0.2)
    node.pid = node.status()["pid"]
    assert save_steps(node, [1])[1] == archive.files("run/checkpoint-1")


def test_as_the_helper_of_mount(node, archive, scratch):
    helper = scratch / "mount.ckptfs"
    helper.symlink_to(BINARY)

    def mount(*words):
        command = [helper, archive.url, node.path, *words]
        return subprocess.run(command, capture_output=True, text=True, env=SANITIZER_ENV)

    assert mount("-o", "kep=1").returncode == mount("-o", "remount").returncode == 1
    assert mount("-o", f"cache={node.path}").returncode == 32
    assert mount("-fv").returncode == 0 and not node.is_mounted()
    options = f'ro,nosuid,_netdev,x-systemd.automount,cache={node.cache},mirror_every=5,node="a,b"'
    assert mount("-n", "-o", options, "-t", "ckptfs").returncode == 0
    status = node.status()
    node.pid = status["pid"]
    assert (status["read_only"], status["mirror_every"], status["node"]) == (True, 5, "a,b")


def test_a_service_manager_hears_of_readiness_and_of_the_drain(node, archive, scratch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(scratch / "notify"))
        manager.settimeout(60)
        node.daemon_env = {"NOTIFY_SOCKET": str(scratch / "notify")}
        node.mount(mirror_every=100, max_bandwidth="8M")
        assert manager.recv(999) == f"READY=1\nMAINPID={node.pid}".encode()
        saved = save_sealed(node, 1, LARGE)
        os.kill(node.pid, signal.SIGTERM)
        assert manager.recv(999) == b"STOPPING=1"
        assert manager.recv(999) == b"EXTEND_TIMEOUT_USEC=120000000"
        node.await_exit()
    assert archive.files("run/checkpoint-1") == saved


@pytest.fixture
def hook(scratch):
    """A command that notes its arguments, and whether the last can be read."""
    script = scratch / "my hook"
    script.write_text('#!/bin/sh\nls "$2" >/dev/null && printf "%s|%s\\0" "$1" "$2" >>"$0.out"\n')
    script.chmod(0o755)
    output = scratch / "my hook.out"
    output.touch()
    return f"'{script}' 'first word'", lambda: output.read_text().split("\0")[:-1]


def test_on_commit_gets_each_committed_path_as_one_argument(node, hook):
    command, calls = hook
    node.mount(on_commit=command, mirror_every=2)
    for step in 1, 2, 3, 4:
        save_trainer(node / AWKWARD, step)
        node.wait()
    node.do("pin", f"{AWKWARD}/checkpoint-2")
    (node / "log.txt").write_text("a loose file")
    save_steps(node, [5, 6])
    paths = [f"{AWKWARD}/checkpoint-2", f"{AWKWARD}/checkpoint-4", "run/checkpoint-6"]
    eventually(lambda: len(calls()) >= 3, "the hook has run")
    assert calls() == [f"first word|{node / path}" for path in paths]


def test_on_commit_runs_once_for_a_job(new_job, hook):
    command, calls = hook
    nodes = new_job(2, on_commit=command)
    save_settled(nodes, [1, 2])
    eventually(lambda: len(calls()) >= 2, "the hook has run")
    assert calls() == [f"first word|{nodes[0].path}/run/step-{step}" for step in (1, 2)]


def test_a_hook_that_fails_is_reported_and_harms_nothing(node, archive):
    save_steps(node.mount(on_commit="false"), [1, 2])
    eventually(lambda: node.status()["errors"] == 2, "both failures are counted")
    assert "checkpoint-2 exited with 1" in node.status()["last_error"]["message"]
    assert archive.names("run") == checkpoints(1, 2)


def test_the_log_gives_a_reason_for_each_step(node):
    save_steps(node.mount(keep=1, mirror_every=2), [1, 2, 3])
    steps = re.findall(r"info: (\w+) run/checkpoint-(\d): (?:.*, )?(.*)", node.log())
    assert sorted(steps) == [
        ("committed", "2", "an Nth"),
        ("dropped", "1", "and not due to be mirrored"),
        ("evicted", "2", "older than those kept"),
        ("sealed", "1", "not an Nth"),
        ("sealed", "2", "an Nth"),
        ("sealed", "3", "not an Nth"),
    ]


def samples(text):
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("ckptfs_"): int(value) for name, _, value in lines}


def test_metrics(node, new_node):
    port = free_port()
    saved = save_steps(node.mount(metrics=port, keep=2, mirror_every=2), [1, 2, 3, 4, 5])
    save_trainer(node / AWKWARD, 1)
    node.wait()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        found = samples(reply.read().decode())
    size = total_size(saved[1])
    assert [found[f'tier_bytes{{tier="{tier}"}}'] for tier in ("local", "both", "archive")] == [
        2 * size,
        size,
        size,
    ]
    assert found["at_risk_bytes"] == 2 * size and found["uploaded_bytes_total"] > 2 * size
    assert (found["backlog_items"], found["errors_total"]) == (0, 0)
    saved_age = found['newest_saved_age_seconds{run="run"}']
    assert 0 <= saved_age <= found['newest_archived_age_seconds{run="run"}'] < 600
    escaped = r'{run="a \"run\"\\; $(touch x)\nmore"}'
    assert "newest_saved_age_seconds" + escaped in found
    assert "newest_archived_age_seconds" + escaped not in found
    assert samples(node.do("status", "", "--prometheus").stdout).keys() == found.keys()

    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"http://127.0.0.1:{port}/")
    other = new_node()
    for address, cause in (f"127.0.0.1:{port}", "already in use"), ("lots", "is not PORT"):
        assert cause in ckptfs(*other.mount_arguments(metrics=address), check=False).stderr
    assert not other.is_mounted()


def test_status_watch_follows_the_mount_until_it_goes(mount):
    command = [BINARY, "status", mount.path, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as watcher:
        statuses = map(json.loads, watcher.stdout)
        assert next(statuses)["checkpoints"]["both"] == 0
        save_steps(mount, [1])
        assert any(status["checkpoints"]["both"] == 1 for status in statuses)
        assert listing(mount / "run") == checkpoints(1)
        mount.kill()
        assert watcher.wait(timeout=60) == 1
