"""A root daemon with --allow-other and ordinary users, and a mount made without root."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from harness.checkpoints import safetensors_bytes, save_trainer, trainer_files, write_files
from harness.namespaces import USER, as_ordinary_user
from harness.node import CRASH_REPORT, SANITIZER_ENV
from harness.system import BINARY

pytestmark = pytest.mark.root

ALICE, BOB, TEAM = 61001, 61002, 61003
WEIGHTS = "checkpoint-1/model.safetensors"


def as_user(uid, *command, groups=()):
    result = subprocess.run(
        list(map(str, command)),
        user=uid,
        group=uid,
        extra_groups=list(groups),
        cwd="/",
        env=os.environ | SANITIZER_ENV,
        capture_output=True,
        errors="replace",
        timeout=60,
    )
    assert not CRASH_REPORT.search(result.stderr), result.stderr
    return result


def give(top, uid, gid=None, mode=0o755):
    for path in [top, *top.rglob("*")]:
        os.chown(path, uid, gid or uid)
    top.chmod(mode)


def tear(run):
    files = trainer_files(2)
    write_files(run / "checkpoint-2", files | {"model.safetensors": safetensors_bytes()[:-9]})


@pytest.fixture
def binary(scratch):
    """Other users may be unable to enter the build directory."""
    return shutil.copy(BINARY, scratch)


@pytest.fixture
def shared(node):
    """Alice has a private run, and Bob one that anyone can read."""
    node.mount(allow_other=True)
    for name, uid, mode in ("alice", ALICE, 0o750), ("bob", BOB, 0o755):
        save_trainer(node / name / f"run-of-{name}", 1)
        give(node / name, uid, TEAM, mode)
    node.wait()
    return node


def test_modes_hold_on_local_files_on_stubs_and_on_a_new_node(shared):
    private, public = shared / "alice/run-of-alice" / WEIGHTS, shared / "bob/run-of-bob" / WEIGHTS
    secret = public.with_name("optimizer.pt")
    secret.chmod(0o600)

    def check():
        for uid, path in (BOB, private), (ALICE, secret), (ALICE, shared.cache / "cache.json"):
            assert "Permission denied" in as_user(uid, "cat", path).stderr
        for attempt in ["rm", "-f"], ["truncate", "-s0"], ["chmod", "666"]:
            assert as_user(ALICE, *attempt, public).returncode != 0
        for uid, path in (ALICE, private), (BOB, secret), (ALICE, public):
            assert as_user(uid, "cat", path).returncode == 0
        assert as_user(BOB, "cat", private, groups=[TEAM]).returncode == 0

    check()
    shared.do("evict")
    check()
    shared.replace()
    check()


def test_a_job_of_another_user_can_wait_and_resume(shared, binary):
    run = shared / "alice/run-of-alice"
    tear(run)
    give(run, ALICE)
    assert as_user(ALICE, binary, "latest", run).stdout == f"{run}/checkpoint-1\n"
    assert os.listdir(run) == ["checkpoint-1"]
    assert as_user(ALICE, binary, "wait", "--archived", run).returncode == 0
    rows = json.loads(as_user(ALICE, binary, "ls", "--json", run).stdout)
    assert sorted(row["state"] for row in rows) == ["sealed", "torn"]
    status = json.loads(as_user(ALICE, binary, "status", "--json", run).stdout)
    assert status["checkpoints"]["both"] == 1


def test_commands_name_nothing_that_the_caller_cannot_list(shared, binary):
    listed = as_user(BOB, binary, "ls", shared.path).stdout
    assert "run-of-bob" in listed and "alice" not in listed
    assert "run-of-alice" in as_user(BOB, binary, "ls", shared.path, groups=[TEAM]).stdout
    for command in "ls", "status", "wait", "latest":
        for path in "alice", "alice/run-of-alice", "alice/absent":
            result = as_user(BOB, binary, command, shared / path)
            assert "Permission denied" in result.stderr and not result.stdout

    (shared / "alice").chmod(0o711)
    assert "alice" not in as_user(BOB, binary, "ls", shared.path).stdout
    with open(shared / "alice/run-of-alice" / WEIGHTS, "ab"):
        result = as_user(BOB, binary, "wait", "--timeout", 0.1, shared.path)
    assert "timed out" in result.stderr and "alice" not in result.stderr


def test_other_users_change_nothing_that_is_not_theirs(shared, binary):
    run = shared / "bob/run-of-bob"
    for command in "adopt", "restore":
        assert "only root" in as_user(BOB, binary, command, run).stderr
    assert "only root" in as_user(BOB, binary, "unmount", shared.path).stderr

    tear(run)
    give(run, BOB)
    assert "cannot write to" in as_user(ALICE, binary, "latest", run).stderr
    # Alice may now write in the run, but not remove what is Bob's.
    run.chmod(0o1777)
    assert as_user(ALICE, binary, "latest", run).stdout == f"{run}/checkpoint-1\n"
    assert (run / "checkpoint-2").exists()
    assert as_user(BOB, binary, "latest", run).returncode == 0
    assert not (run / "checkpoint-2").exists()


def test_owners_manage_their_own_runs(shared, binary):
    run = shared / "alice/run-of-alice"
    save_trainer(run, 2)
    give(run, ALICE)
    shared.wait()

    def do(command, path=run, *words):
        result = as_user(ALICE, binary, command, path, *words)
        assert result.returncode == 0, result.stderr
        return {row["step"]: row for row in shared.ls("alice") if row["step"]}

    assert do("pin")[1]["pinned"] and not do("unpin")[1]["pinned"]
    assert do("mirror")[2]["tier"] == "both"
    assert do("evict")[2]["tier"] == "archive"
    assert do("fetch")[2]["tier"] == "both"
    do("verify")
    assert set(do("rm", run / "checkpoint-1")) == {2}
    assert set(do("undelete", run / "checkpoint-1")) == {1, 2}
    assert do("finish") == {}
    assert (run / "weights/final/model.safetensors").stat().st_uid == ALICE

    assert as_user(ALICE, "rm", "-r", run).returncode == 0
    shared.wait()
    assert set(do("undelete", run / "checkpoint-2")) == {2}
    assert run.stat().st_uid == ALICE
    assert "has nothing in the trash" in as_user(ALICE, binary, "undelete", run / "x").stderr


def test_nobody_goes_further_than_the_modes_allow(shared, binary):
    run = shared / "bob/run-of-bob"

    def refused(command, path, uid=ALICE):
        shared.wait()
        before = shared.ls()
        result = as_user(uid, binary, command, path)
        shared.wait()
        return "Permission denied" in result.stderr and not result.stdout and shared.ls() == before

    for command in "pin", "unpin", "mirror", "evict", "rm", "finish":
        assert refused(command, run), command
    shared.do("evict")
    for command in "fetch", "verify", "pin", "rm", "undelete", "finish":
        assert refused(command, shared / "alice/run-of-alice", BOB), command
    assert as_user(ALICE, binary, "verify", run).returncode == 0
    (run / "checkpoint-1/optimizer.pt").chmod(0o600)
    shared.wait()
    assert refused("fetch", run) and refused("verify", run)

    # Anyone may now add to the run, but not take from it.
    run.chmod(0o1777)
    (run / "checkpoint-1/optimizer.pt").chmod(0o644)
    assert refused("rm", run) and refused("finish", run)
    assert as_user(BOB, binary, "rm", run).returncode == 0
    assert refused("undelete", run)
    assert as_user(BOB, binary, "undelete", run).returncode == 0


def test_a_command_on_everyones_runs_does_the_callers_and_fails(shared, binary):
    result = as_user(BOB, binary, "pin", shared.path)
    assert result.returncode == 1 and "Permission denied for 1 of" in result.stderr
    assert "alice" not in result.stdout + result.stderr
    assert [row["path"] for row in shared.ls() if row["pinned"]] == ["bob/run-of-bob/checkpoint-1"]


def invitation_of(node):
    return os.getxattr(node.path, "user.ckptfs.invitation").decode()


def connect(node):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(b"\0" + invitation_of(node).split()[0].encode().ljust(107, b"\0"))
    return connection


def test_the_guests_socket_wants_the_secret_and_trusts_not_even_root(shared):
    def ask(shown, command):
        messages = {"invitation": shown}, {"version": 1, "command": command, "path": "bob"}
        with connect(shared) as connection:
            connection.sendall("".join(json.dumps(item) + "\n" for item in messages).encode())
            return json.loads(connection.makefile().readline())

    invitation = invitation_of(shared)
    assert ask(invitation, "ls")["result"]
    assert "Permission denied" in ask("x" * len(invitation), "ls")["message"]
    assert "Permission denied" in ask(invitation, "rm")["message"]


def test_one_user_cannot_crowd_out_the_others(shared, binary):
    with ExitStack() as stack:
        connections = [stack.enter_context(connect(shared)) for _ in range(65)]
        assert "try again" in connections[-1].makefile().readline()
        assert as_user(BOB, binary, "ls", shared / "bob").returncode == 0
        shared.unmount()


def test_without_allow_other_nobody_else_gets_in(mount, binary):
    assert "belongs to another user" in as_user(BOB, binary, "ls", mount.path).stderr
    assert "Permission denied" in as_user(BOB, "ls", mount.path).stderr
    with pytest.raises(OSError, match="No data"):
        os.getxattr(mount.path, "user.ckptfs.invitation")


LIFE_WITHOUT_ROOT = """
start() {
    "$CKPTFS" mount "$PWD/archive" mnt --cache "$1" --settle 0.2 --foreground &
    until "$CKPTFS" status mnt; do kill -0 $!; sleep 0.05; done >/dev/null 2>&1
}
check() {
    diff -r run/checkpoint-1 mnt/run/checkpoint-1
    test "$(stat -c %a mnt/run/checkpoint-1{,/model.safetensors} | xargs)" = "555 444"
}
trap 'kill -9 $(jobs -p) 2>/dev/null || true' EXIT
mkdir archive mnt
start cache
cp -a run mnt/
"$CKPTFS" evict --timeout 20 mnt/run
"$CKPTFS" ls --json mnt/run | grep '"tier": *"archive"'
check
"$CKPTFS" verify mnt/run
kill -9 $!
wait $! || true
start cache
check
"$CKPTFS" unmount --timeout 20 mnt
wait $!
start new-cache
test "$("$CKPTFS" latest mnt/run)" = "$PWD/mnt/run/checkpoint-1"
check
"$CKPTFS" rm --timeout 20 mnt/run/checkpoint-1
test ! -e mnt/run/checkpoint-1
"$CKPTFS" unmount --timeout 20 mnt
wait $!
test -z "$(ls new-cache/work)"
"""
# Stands in for fusermount3, to count the threads of the process that runs it.
COUNT_THREADS = """
cat > spy <<'END'
#!/bin/sh
ls /proc/$PPID/task | wc -l >> "$HOME/threads"
exec "$HOME/fusermount3" "$@"
END
chmod 755 spy && touch fusermount3
mount --bind "$(command -v fusermount3)" fusermount3 && mount --bind spy "$(command -v fusermount3)"
"""


def run_without_root(home, binary, script, setup=""):
    home.mkdir(exist_ok=True)
    give(home, USER)
    # timeout ends the daemon too, and leaves the trace to be shown.
    result = subprocess.run(
        [*as_ordinary_user(home, setup), "timeout", "-s", "KILL", "100", "bash", "-exc", script],
        env=os.environ | SANITIZER_ENV | {"CKPTFS": binary},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and not CRASH_REPORT.search(result.stderr), result.stderr[-3000:]


def test_a_whole_life_without_root(scratch, binary):
    home = scratch / "home"
    for name in save_trainer(home / "run", 1):
        (home / "run/checkpoint-1" / name).chmod(0o444)
    (home / "run/checkpoint-1").chmod(0o555)
    run_without_root(home, binary, LIFE_WITHOUT_ROOT)


def test_no_other_thread_runs_while_libfuse_forks_to_mount(scratch, binary):
    script = """
        mkdir archive mnt
        "$CKPTFS" mount "$PWD/archive" mnt --cache cache
        "$CKPTFS" unmount mnt
    """
    run_without_root(scratch / "home", binary, script, setup=COUNT_THREADS)
    assert (scratch / "home/threads").read_text().split()[0] == "1"


def test_another_user_joins_a_job_in_a_run_of_their_own(shared, binary):
    def join(uid, nodes):
        job = ["--job", "1", "--nodes", nodes, "--rank", 0, "--timeout", 1 if nodes > 1 else 60]
        return as_user(uid, binary, "join", shared / "bob/run-of-bob", *job)

    assert "Permission denied" in join(ALICE, 1).stderr
    assert "waiting for rank 1" in join(BOB, 2).stderr
    assert join(BOB, 1).stdout == f"{shared.path}/bob/run-of-bob/checkpoint-1\n"
    assert "alice" not in as_user(BOB, binary, "status", shared.path, "--prometheus").stdout


def test_a_private_run_stays_private_when_it_is_undeleted(shared, binary):
    run = shared / "bob/run-of-bob"
    run.chmod(0o700)
    assert as_user(BOB, "rm", "-r", run).returncode == 0
    assert as_user(BOB, binary, "undelete", run).returncode == 0
    assert as_user(BOB, "cat", run / WEIGHTS).returncode == 0
    assert "Permission denied" in as_user(ALICE, "cat", run / WEIGHTS).stderr


def test_an_old_directory_keeps_its_owners_through_adopt_and_finish(node, archive):
    for run, mode in ("closed", 0o700), ("open", 0o755):
        archive.write(f"{run}/step_1.safetensors", safetensors_bytes())
        give(archive.root / run, ALICE, mode=mode)
    (archive.root / "open/step_1.safetensors").chmod(0o600)

    def check(name):
        for run in "closed", "open":
            assert as_user(ALICE, "cat", node / run / name).returncode == 0
            assert "Permission denied" in as_user(BOB, "cat", node / run / name).stderr

    node.mount(allow_other=True)
    check("step_1.safetensors")
    node.do("adopt", "")
    node.replace(allow_other=True)
    check("step_1.safetensors")
    node.do("finish", "", "--recursive")
    check("weights/final/model.safetensors")
    assert as_user(ALICE, "rm", "-r", node / "open/weights").returncode == 0


def test_the_weights_view_follows_the_checkpoints_modes(shared):
    def read(uid, run):
        return as_user(uid, "cat", shared / ".weights/keep" / run / WEIGHTS)

    assert read(ALICE, "alice/run-of-alice").returncode == 0
    assert "Permission denied" in read(BOB, "alice/run-of-alice").stderr
    assert read(ALICE, "bob/run-of-bob").returncode == 0
    (shared / "bob/run-of-bob" / WEIGHTS).chmod(0o600)
    assert read(BOB, "bob/run-of-bob").returncode == 0
    assert "Permission denied" in read(ALICE, "bob/run-of-bob").stderr
