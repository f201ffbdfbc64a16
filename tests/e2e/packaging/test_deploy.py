"""The files of `cmake --install`, each checked by the program that reads it."""

import os
import re
import subprocess

import pytest

from harness.node import ckptfs
from harness.package import PACKAGING, find_tool, run
from harness.system import BINARY, BUILD_DIR

# Sanitizers would only slow the many calls of --help.
pytestmark = pytest.mark.plain


def commands():
    return re.findall(r"^  ([a-z]+) ", ckptfs("--help").stdout, re.MULTILINE)


def flags_of(command):
    return re.findall(r"^  (?:-h, )?(--[a-z-]+)", ckptfs(command, "--help").stdout, re.MULTILINE)


def install(root, prefix):
    run("env", f"DESTDIR={root}", "cmake", "--install", BUILD_DIR, "--prefix", prefix)


def complete(*words):
    """What bash is offered for the last word. `files` stands for its own completion of paths."""
    script = """
        source "$1"; shift
        compopt() { echo files; }
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _ckptfs "$1" "${@: -1}" "${@: -2:1}"
        echo "${COMPREPLY[@]}"
    """
    return run("bash", "-c", script, "-", PACKAGING / "completion.bash", BINARY, *words).split()


def test_the_helpers_go_where_mount_looks(scratch):
    install(scratch / "local", "/usr/local")
    install(scratch / "system", "/usr")
    for name in "mount.ckptfs", "mount.fuse.ckptfs":
        assert os.readlink(scratch / "local/sbin" / name) == "/usr/local/bin/ckptfs"
        assert (scratch / "system/usr/sbin" / name).samefile(scratch / "system/usr/bin/ckptfs")
    assert (scratch / "local/usr/local/include/ckptfs_gpu.h").exists()


def test_the_man_page_has_every_command_and_flag(scratch):
    install(scratch, "/usr")
    page = scratch / "usr/share/man/man8/mount.ckptfs.8.gz"
    source = run("zcat", page)
    text = run(find_tool("mandoc"), "-Tascii", "-Wwarning", input=source)
    parts = re.split(r"^   ([a-z]+)\n", re.sub(".\b", "", text), flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert list(sections) == commands() and "mount" in sections
    for command, section in sections.items():
        tags = re.findall(r"(?:^\n|\A) {7}(?:-h, )?(--[a-z-]+)", section, re.MULTILINE)
        assert tags == flags_of(command)


def test_completion_follows_the_help():
    assert complete("") == [*commands(), "--help", "--version"]
    assert complete("unm") == complete("help", "unm") == ["unmount"]
    assert complete("mount", "--") == flags_of("mount")
    assert complete("mount", "--mirr") == ["--mirror-every"]
    assert complete("mount", "--when-full", "") == ["fail", "skip"]
    assert complete("mount", "--when-full", "=") == ["fail", "skip"]
    assert complete("mount", "--when-full", "=", "s") == ["skip"]
    assert complete("mount", "--keep", "") == complete("nonsense", "--") == []
    assert complete("mount", "--cache", "") == complete("ls", "--json", "") == ["files"]


def test_systemd_accepts_the_unit(scratch):
    unit = (PACKAGING / "systemd/ckptfs@.service").read_text()
    (scratch / "ckptfs@.service").write_text(unit.replace("=ckptfs mount -", f"={BINARY} mount -"))
    command = [find_tool("systemd-analyze"), "verify", "--man=no", "./ckptfs@ckpt.service"]
    result = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    # An unknown key is only a warning.
    assert result.returncode == 0 and "ckptfs" not in result.stderr, result.stderr


def test_the_alerts_fire_when_they_should():
    promtool = find_tool("promtool")
    run(promtool, "check", "config", PACKAGING / "prometheus/prometheus.yml")
    run(promtool, "test", "rules", PACKAGING / "prometheus/alerts_test.yml")
