"""`ckptfs run` on one node."""

import os
import pty
import shutil
import signal
import sys
import threading

import pytest

from harness.checkpoints import save_trainer, torch_bytes, trainer_files, write_files
from harness.node import ckptfs
from harness.runs import Task, daemon_of, preempt, python, run_words
from harness.s3_proxy import Proxy, s3_error
from harness.system import BINARY, eventually, free_port, remove_tree

RARELY = {"mirror_every": 100}
SAVE_TWICE = python("say(repr(resume)); save(1); save(2)")
SAVE_AND_WAIT = python("save(1); say('saved'); input()")
RESUME = python("say(resume)")


@pytest.mark.both_archives
def test_it_mounts_runs_archives_and_unmounts_and_a_new_node_resumes(start, node, archive):
    node.path.rmdir()
    assert start(node, SAVE_TWICE, **RARELY).finish() == ("''\n", "")
    assert not node.is_mounted()
    assert archive.files("run/checkpoint-2") == trainer_files(2)
    assert not archive.keys("run/checkpoint-1/")
    remove_tree(node.cache)
    assert start(node, RESUME).finish() == (f"{node / 'run/checkpoint-2'}\n", "")


def test_it_uses_the_mount_that_is_there_and_leaves_it(node, archive):
    node.mount(**RARELY)
    Task(node, [BINARY, "run", "run", "--", *SAVE_TWICE], cwd=node.path).finish()
    assert node.is_mounted() and archive.files("run/checkpoint-2") == trainer_files(2)


def test_a_config_file_can_give_the_mount(node, archive, scratch):
    config = scratch / "ckpt.conf"
    config.write_text(
        f"archive = {archive.url}\r\nmountpoint = node0/mnt\r\ncache = cache\r\nforeground=on\r\n"
    )
    words = [BINARY, "run", node / "run", "--config", config, "--settle", "0.2", "--", *SAVE_TWICE]
    Task(node, words).finish()
    assert archive.keys("run/checkpoint-2/") and (scratch / "cache/cache.json").exists()


@pytest.mark.parametrize(
    ("data_path", "options", "lent"),
    [("ordinary", {}, True), ("ordinary", {"no_preload": True}, False), ("passthrough", {}, False)],
    indirect=["data_path"],
)
def test_the_library_is_preloaded_where_it_helps(start, node, options, lent):
    task = start(node, SAVE_AND_WAIT, **options)
    assert task.line() == "saved"
    status = node.status()
    assert (status["preload"]["files_written"] > 0) == lent
    assert status["tasks"] == {"count": 1, "transient": True}
    task.proceed()
    task.finish()


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        (python("save(1); sys.exit(2)"), 2, ""),
        (python("save(1); os.kill(os.getpid(), 9)"), 137, ""),
        (
            ["no-trainer"],
            127,
            "ckptfs: cannot run no-trainer: No such file or directory\n",
        ),
        (["/dev/null"], 126, "ckptfs: cannot run /dev/null: Permission denied\n"),
    ],
)
def test_the_exit_status_is_the_commands(start, node, archive, command, status, complaint):
    assert start(node, command, **RARELY).finish(status) == ("", complaint)
    assert bool(archive.keys("run/checkpoint-1/")) == (not complaint)
    assert not node.is_mounted()


def test_the_command_gets_its_words_as_they_are(start, node):
    words = ["--keep", "", "--", "a b", "--help"]
    assert start(node, ["printf", "[%s]", *words]).finish()[0] == "[--keep][][--][a b][--help]"


@pytest.mark.s3
@pytest.mark.parametrize(("status", "expected"), [(0, 1), (7, 7)])
def test_a_save_that_cannot_be_archived_is_a_failure(start, node, archive, status, expected):
    mended = threading.Event()

    def refuse(request):
        broken = request.command == "PUT" and "/checkpoint-1/" in request.path
        return s3_error(503, "SlowDown") if broken and not mended.is_set() else request.forward()

    with Proxy(archive.server.port, refuse) as proxy:
        options = {"endpoint": proxy.endpoint, "archive_timeout": 1}
        task = start(node, python(f"save(1); sys.exit({status})"), **options)
        assert "not archived: run/checkpoint-1" in task.finish(expected)[1]
        mended.set()
        assert start(node, RESUME, **options).finish()[0].endswith("/checkpoint-1\n")
    assert not node.is_mounted() and archive.files("run/checkpoint-1") == trainer_files(1)


@pytest.mark.s3
def test_an_archive_that_is_down_does_not_look_like_a_new_run(start, node):
    task = start(node, ["echo", "ran"], endpoint="http://127.0.0.1:1", archive_timeout=1, timeout=3)
    assert task.finish(1)[0] == ""


def test_lost_saves_do_not_look_like_a_new_run(start, node):
    tear = "save(1); os.truncate(run / 'checkpoint-1/model.safetensors', 100)"
    start(node, python(tear)).finish()
    for _ in range(2):
        output, complaints = start(node, RESUME).finish(1)
        assert output == "" and "add --allow-fresh-start" in complaints and not node.is_mounted()
    assert start(node, RESUME, allow_fresh_start=True).finish()[0] == "\n"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_signals_are_passed_on(start, node, name):
    script = f"it = [signal.{name}]; signal.pthread_sigmask(0, it); say(1)"
    script += "; say(signal.sigwait(it).name)"
    catch = {"preexec_fn": lambda: signal.signal(getattr(signal, name), signal.SIG_DFL)}
    task = start(node, python(script), catch)
    task.line()
    task.send_signal(getattr(signal, name))
    assert task.finish()[0] == name + "\n"


def test_ctrl_c_reaches_the_command_once(node):
    script = """
signal.pthread_sigmask(0, [signal.SIGINT]); say("ready"); signal.sigwait([signal.SIGINT])
sys.exit(9 if signal.sigtimedwait([signal.SIGINT], 0.5) else 0)"""
    pid, terminal = pty.fork()
    if pid == 0:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(BINARY, [*run_words(node), *python(script)])
    with open(terminal, "r+b", buffering=0) as screen:
        while b"ready" not in screen.readline():
            pass
        screen.write(b"\x03")
        assert os.waitpid(pid, 0)[1] == 0
    assert not node.is_mounted()


def test_a_trainer_that_saves_when_it_is_preempted_gets_that_save_archived(start, node, archive):
    script = """
signal.pthread_sigmask(0, [signal.SIGTERM]); save(1); say("saved")
signal.sigwait([signal.SIGTERM]); input(); save(2); input(); save(3); sys.exit(143)"""
    task = start(node, python(script), **RARELY)
    task.line()
    preempt(task)
    for step in (1, 2):
        eventually(lambda: node.row(f"run/checkpoint-{step}").get("tier") == "both")  # noqa: B023
        task.proceed()
    task.finish(143)
    assert archive.files("run/checkpoint-3") == trainer_files(3) and not node.is_mounted()


def test_a_save_that_preemption_cuts_short_does_not_delay_the_one_before(start, node, archive):
    script = "save(1); input(); write_files(run / 'checkpoint-2', {'a.safetensors': b'x'})"
    script += "; say(2); input()"
    # A save without its marker is otherwise waited for ten times as long as this.
    task = start(node, python(script), settle=3, timeout=20, **RARELY)
    eventually(node.is_mounted)
    eventually(lambda: node.do("status", check=False).returncode == 0)
    node.await_state("run/checkpoint-1")
    task.proceed()
    task.line()
    preempt(task)
    assert "checkpoint-2 is doubtful" in task.finish(143)[1]
    assert archive.files("run/checkpoint-1") == trainer_files(1)


def test_a_signal_while_it_joins_runs_nothing_and_unmounts(start, node):
    task = start(node, ["echo", "ran"], job="j", nodes=2, rank=0, peer_address="127.0.0.1")
    eventually(lambda: "1 running" in node.do("status", check=False).stdout)
    task.terminate()
    assert task.finish(143)[0] == "" and not node.is_mounted()


@pytest.mark.parametrize("daemon_too", [False, True])
def test_after_a_kill_the_next_run_takes_over(start, node, archive, daemon_too):
    task = start(node, python("save(1); say(os.getpid()); time.sleep(100)"), **RARELY)
    command = task.line()
    if daemon_too:
        os.kill(daemon_of(node), signal.SIGKILL)
    task.kill()
    task.finish(-9)
    assert not os.path.exists(f"/proc/{command}/fd/0")
    assert start(node, RESUME).finish()[0].endswith("/checkpoint-1\n")
    assert not node.is_mounted() and archive.files("run/checkpoint-1") == trainer_files(1)


def test_a_daemon_that_dies_is_a_failure(start, node):
    task = start(node, SAVE_AND_WAIT, **RARELY)
    task.line()
    os.kill(daemon_of(node), signal.SIGKILL)
    task.proceed()
    assert "has died" in task.finish(1)[1]


def test_a_trainer_under_a_shell_is_stopped_and_waited_for(start, node, archive):
    script = (
        "signal.signal(15, lambda *_: (time.sleep(1), save(2), sys.exit())); say(); signal.pause()"
    )
    task = start(node, ["sh", "-c", '"$@"; echo done', "sh", *python(script)])
    task.line()
    task.terminate()
    task.finish(128 + signal.SIGTERM)
    assert archive.files("run/checkpoint-2") == trainer_files(2)
    assert not node.is_mounted() and not os.listdir(node.path)


def test_a_trainer_in_the_background_keeps_the_mount(start, node, archive, scratch):
    script = f"while not os.path.exists('{scratch}/go'): time.sleep(0.05)\nsave(1)"
    task = start(node, ["sh", "-c", '"$@" > /dev/null 2>&1 &', "sh", *python(script)])
    assert "left processes running" in task.finish()[1]
    (scratch / "go").touch()
    eventually(lambda: archive.files("run/checkpoint-1") == trainer_files(1))
    node.do("unmount")


def test_checkpoints_under_the_mountpoint_are_not_hidden(start, node):
    save_trainer(node / "run", 1)
    assert "mounting would hide" in start(node, RESUME).finish(1)[1]
    assert not node.is_mounted()


def test_it_warns_of_a_save_that_it_will_not_resume_and_of_flags_that_it_ignores(start, node):
    write_files(node.mount() / "run", {"model.pt": torch_bytes()})
    node.wait()
    output, complaints = start(node, RESUME, keep=9).finish()
    assert output == "\n" and "run/model.pt is not a checkpoint" in complaints
    assert "goes on with --keep 3" in complaints


def test_a_process_that_is_left_behind_keeps_the_mount(start, node, archive):
    task = start(node, SAVE_AND_WAIT, **RARELY)
    task.line()
    with open(node / "run/checkpoint-1/config.json"):
        task.proceed()
        assert "is busy, and stays mounted" in task.finish()[1]
    assert archive.files("run/checkpoint-1") == trainer_files(1)
    node.do("unmount")


def test_several_tasks_share_one_mount_and_one_join(start, node, archive):
    start(node, SAVE_TWICE).finish()
    script = "say(resume); input(); save(10 + int(sys.argv[1]))"
    tasks = [start(node, [*python(script), number], **RARELY) for number in range(6)]
    assert {task.line() for task in tasks} == {str(node / "run/checkpoint-2")}
    assert node.log().count("joined job") == 2
    for number, task in enumerate(tasks):
        assert node.is_mounted()
        task.proceed()
        assert task.finish() == ("", "")
        assert archive.keys(f"run/checkpoint-{10 + number}/")
    assert not node.is_mounted()


def test_tasks_that_come_and_go_at_once_leave_no_mount(start, node):
    for task in [start(node, ["sleep", f"0.{number}"]) for number in range(8)]:
        assert task.finish() == ("", "")
    assert not node.is_mounted()


def test_tasks_that_end_together_unmount_once(start, node):
    for _ in range(3):
        tasks = [start(node, ["sh", "-c", "echo; read line"]) for _ in range(8)]
        assert [task.line() for task in tasks] == [""] * 8
        for task in tasks:
            task.proceed()
        assert {task.finish() for task in tasks} == {("", "")}
        assert not node.is_mounted()


def test_another_job_cannot_take_a_run_that_is_in_use(start, node):
    task = start(node, SAVE_AND_WAIT)
    task.line()
    assert "another `ckptfs run` is using /run" in start(node, ["true"], job="other").finish(1)[1]
    task.proceed()
    task.finish()


def test_a_mount_of_another_archive_is_refused(start, mount, scratch):
    task = start(mount, ["true"], archive=scratch / "elsewhere")
    assert "is mounted already, from" in task.finish(1)[1]
    assert start(mount, ["true"], archive=mount.archive.url + "/").finish() == ("", "")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("RUN", "COMMAND is missing"),
        ("RUN python train.py", "COMMAND is missing"),
        ("RUN --", "COMMAND is missing"),
        ("-- true", "RUN is missing"),
        ("RUN extra -- true", "unexpected argument 'extra'"),
        ("RUN -- true", "give --archive and --mountpoint"),
        ("RUN --archive ./a -- true", "give --archive and --mountpoint"),
        ("RUN --archive ./a --mountpoint m -- true", "is not inside the mountpoint"),
        ("RUN --archive bucket --mountpoint . -- true", "s3://bucket"),
        ("RUN python -c pass", "put -- before COMMAND"),
        ("RUN --keep 0 -- true", "--keep: '0' is not"),
        ("RUN --foreground -- true", "unknown option"),
        ("RUN --peers=no -- true", "always peers"),
        ("RUN --nodes 2 -- true", "give --job"),
    ],
)
def test_bad_usage_makes_nothing(scratch, words, complaint):
    result = ckptfs("run", *words.split(), check=False, cwd=scratch)
    assert result.returncode == 2 and complaint in result.stderr
    assert not os.listdir(scratch)


@pytest.mark.root
def test_a_user_can_run_in_roots_mount(node, archive, scratch):
    node.mount(allow_other=True, **RARELY)
    save_trainer(node / "run", 1)
    words = [shutil.copy(BINARY, scratch), "run", node / "run", "--no-preload", "--", "sh", "-c"]
    script = 'cp -r "$CKPTFS_RESUME" "$CKPTFS_RUN/checkpoint-2"'
    assert "cannot write to" in Task(node, [*words, script], user=61001).finish(1)[1]
    os.chown(node / "run", 61001, 61001)
    Task(node, [*words, script], user=61001).finish()
    assert archive.files("run/checkpoint-2") == trainer_files(1)


@pytest.mark.framework
@pytest.mark.parametrize("outside", [True, False], ids=["around-torchrun", "under-torchrun"])
def test_a_worker_that_torchrun_restarts_resumes_from_the_newest(node, archive, scratch, outside):
    script = scratch / "train.py"
    script.write_text(
        python("""
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.write(1, f"{attempt} {Path(resume).name} {sys.prefix}\\n".encode())
ready = Path(__file__).with_name(f"ready{attempt}")
if os.environ["RANK"] == "1":
    ready.touch()
    time.sleep(60 if attempt < 2 else 0)
else:
    while not ready.exists():
        time.sleep(0.05)
    save(attempt + 1)
    sys.exit(attempt < 2)
""")[-1]
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=2"]
    torchrun += ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run = run_words(node, **RARELY)
    words = [*run, *torchrun] if outside else [*torchrun, "--no-python", *run, sys.executable]
    output, _ = Task(node, [*words, script]).finish()
    resumed = ["0 ", "1 checkpoint-1", "2 checkpoint-2"]
    assert output.splitlines() == [f"{line} {sys.prefix}" for line in resumed for _ in range(2)]
    assert archive.files("run/checkpoint-3") == trainer_files(3) and not node.is_mounted()
