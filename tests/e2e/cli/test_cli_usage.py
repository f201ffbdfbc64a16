"""Help, and mistakes: each gives one line that names the cause, and leaves nothing mounted."""

import os
import re

import pytest

from harness.node import ckptfs
from harness.system import REPOSITORY, free_port

COMMANDS = """run mount unmount ls status latest wait mirror fetch evict pin unpin verify rm
    undelete restore join adopt export finish cost gc lifecycle doctor"""


def complaint(result, status=1):
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert re.fullmatch(r"ckptfs: .+\n", result.stderr), result.stderr
    return result.stderr


def refusal(node, archive=None, mountpoint=None, **options):
    arguments = node.mount_arguments(**options)
    arguments[1:3] = [archive or arguments[1], mountpoint or arguments[2]]
    result = node.run(*arguments, check=False)
    if result.returncode == 0:
        node.pid = node.status()["pid"]
    return complaint(result)


def test_every_command_has_help_and_every_flag_is_documented():
    overview = ckptfs("--help").stdout
    manual = (REPOSITORY / "docs/commands.md").read_text()
    assert re.findall(r"^  (\w+)  ", overview, re.MULTILINE) == COMMANDS.split()
    for command in COMMANDS.split():
        text = ckptfs(command, "--help").stdout
        assert text.startswith(f"Usage: ckptfs {command} ")
        assert text == ckptfs("help", command).stdout
        assert max(map(len, text.splitlines())) <= 100
        assert [flag for flag in re.findall(r"--[a-z-]+", text) if flag not in manual] == []
    assert re.fullmatch(r"ckptfs \d+\.\d+\.\d+\n", ckptfs("--version").stdout)
    bare = ckptfs(check=False)
    assert (bare.returncode, bare.stderr) == (2, overview)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("stauts /", "did you mean status?"),
        ("umount /", "did you mean unmount?"),
        ("ls", "PATH is missing"),
        ("ls a b", "unexpected argument 'b'"),
        ("ls / --jsno", "did you mean --json?"),
        ("wait / --timeout soon", "--timeout: 'soon' is not a duration"),
        ("mount /archive", "MOUNTPOINT is missing"),
        ("mount /a /b --keep 0", "--keep: '0' is not a whole number"),
        ("mount /a /b --config /missing.ini", "/missing.ini: No such file"),
        ("mount gs://bucket /b", "neither s3://BUCKET/PREFIX nor a directory"),
        ("ls / --\x1b[2J", "'--\\x1b[2J'"),
    ],
)
def test_bad_usage_exits_with_2(words, cause):
    line = complaint(ckptfs(*words.split(), check=False), status=2)
    assert cause in line and "--help" in line


def test_a_path_outside_any_mount(scratch):
    for command in [*COMMANDS.partition("join")[0].split()[2:], "finish"]:
        assert "is not in a ckptfs mount" in complaint(ckptfs(command, scratch, check=False))


def test_wrong_mountpoint(node, scratch):
    assert "does not exist; create it" in refusal(node, mountpoint=scratch / "missing")
    (scratch / "file").touch()
    assert "is not a directory" in refusal(node, mountpoint=scratch / "file")


def test_places_inside_one_another(node, scratch):
    (scratch / "link").symlink_to(node.path)
    assert "is inside the mountpoint" in refusal(node, cache=scratch / "link/cache")
    assert "is inside the mountpoint" in refusal(node, archive=node / "archive")
    assert "is inside the archive" in refusal(node, cache=node.archive.root / "cache")
    assert "is inside the cache" in refusal(node, cache=node.directory)
    assert "is also the" in refusal(node, cache=node.archive.root)
    assert os.listdir(node.path) == []


def test_wrong_cache_directory(node, scratch):
    (scratch / "file").touch()
    assert str(scratch / "file") in refusal(node, cache=scratch / "file")
    assert "/proc/ckptfs" in refusal(node, cache="/proc/ckptfs")


def test_a_live_mount_and_its_cache_are_left_alone(mount, new_node):
    assert "is mounted already" in refusal(mount)
    other = new_node()
    assert str(mount.cache) in refusal(other, cache=mount.cache)
    assert mount.status()["pid"] == mount.pid


@pytest.mark.s3
def test_wrong_bucket(node):
    assert "no-such-bucket" in refusal(node, archive="s3://no-such-bucket/prefix")


@pytest.mark.s3
@pytest.mark.minio
def test_wrong_key(node):
    node.env["AWS_SECRET_ACCESS_KEY"] = "mistyped-secret"
    line = refusal(node)
    assert "secret" in line.lower() and "mistyped-secret" not in line


@pytest.mark.s3
def test_wrong_endpoint(node):
    address = f"127.0.0.1:{free_port()}"
    assert address in refusal(node, endpoint=f"http://{address}", archive_timeout=1)


def test_config_file_with_flags_on_top(node, scratch):
    config = scratch / "ckptfs.ini"
    config.write_bytes(b"[mount]\r\nKeep = 7\r\nmirror_every = 4 # nightly\r\n")
    status = node.mount(config=config, keep=2).status()
    assert (status["keep"], status["mirror_every"]) == (2, 4)
