"""Archives and saves that are malformed, oversized or meant to reach outside the tree."""

import base64
import io
import json
import os
import re
import stat
import struct
import zipfile
from pathlib import Path

import pytest

from harness.archives import record_key
from harness.checkpoints import read_files, save_trainer, trainer_files, write_files
from harness.system import BINARY, MIB, eventually

ATTRIBUTES = {"mode": 0o644, "uid": 0, "gid": 0, "mtime": 1}


def plant(archive, directory, entries, name="checkpoint-1", garbage=(), pointers=()):
    manifest = {"id": "1" * 32, "kind": "checkpoint", "state": "current", "expires": 0}
    manifest |= {"parts": [{"writer": "2" * 32}], "series": "checkpoint-#", "step": 1, "order": 1}
    manifest |= {"pinned": False, "entries": entries, "pointers": list(pointers)}
    record = {"version": 1, "directory": directory, "name": name, "sequence": 1}
    record |= {"manifests": [manifest], "garbage": list(garbage)}
    archive.write(f"{directory}/notes.txt", b"data")
    archive.write(record_key(directory, name), json.dumps(record).encode())


def folder(path="checkpoint-1"):
    return ATTRIBUTES | {"path": path, "type": "directory", "mode": 0o755}


def link(path, target):
    return ATTRIBUTES | {"path": path, "type": "symlink", "target": str(target)}


def file(path, key, **changes):
    stored = {"size": 4, "id": "3" * 32, "part": 0, "key": key, "block_size": 4 * MIB}
    return ATTRIBUTES | {"path": path, "type": "file"} | stored | changes


def assert_refused(node, directory, cause):
    with pytest.raises(OSError, match="Input/output error"):
        os.listdir(node / directory)
    assert re.search(cause, node.do("ls", directory, check=False).stderr), directory


def assert_peak_memory_below(node, limit):
    """A sanitizer's own memory would be counted too, so those builds are not measured."""
    if not re.search(rb"__[at]san_init", BINARY.read_bytes()):
        status = Path(f"/proc/{node.pid}/status").read_text()
        assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 < limit


@pytest.fixture
def outside(scratch):
    write_files(scratch / "outside", {"victim": b"mine"})
    yield scratch / "outside"
    assert read_files(scratch / "outside") == {"victim": b"mine"}


def test_records_that_reach_outside_are_refused(node, archive, outside):
    up = "../../../../outside/victim"
    cases = {
        "dots": ([file(up, "dots/notes.txt")], "not a plain relative path"),
        "absolute": ([file(f"{outside}/new", "absolute/notes.txt")], "not a plain relative path"),
        "parent": (
            [link("checkpoint-1", outside), file("checkpoint-1/victim", "parent/notes.txt")],
            "not inside a directory",
        ),
        "twice": ([folder(), link("checkpoint-1", outside)], "listed twice"),
        "key": ([file("checkpoint-1", "key/../../outside/victim")], "no key that is its own"),
        "rooted": ([file("checkpoint-1", f"{outside}/victim")], "no key that is its own"),
        "borrowed": ([file("checkpoint-1", "dots/notes.txt")], "no key that is its own"),
    }
    for directory, (entries, _) in cases.items():
        plant(archive, directory, entries)
    plant(archive, "garbage", [folder()], garbage=[{"key": "../outside/victim", "id": "3" * 32}])
    plant(archive, "pointer", [folder()], pointers=[link(up, "checkpoint-1")])
    node.mount()
    for directory, (_, cause) in cases.items():
        assert_refused(node, directory, cause)
    assert_refused(node, "garbage", "not its own")
    assert_refused(node, "pointer", "not a plain relative path")


def test_symlinks_lead_the_daemon_nowhere(node, archive, outside):
    # One record makes a symlink of the directory that another puts files in.
    plant(archive, "run", [link("checkpoint-1", outside)], name="../../../../outside/victim")
    plant(archive, "run/checkpoint-1", [file("victim", "run/checkpoint-1/notes.txt")])
    node.mount(trash=0)
    assert os.readlink(node / "run/checkpoint-1") == str(outside)
    for command in "fetch", "evict", "rm":
        node.do(command, "", "--timeout", 0.5, check=False)
    node.kill()


def test_a_symlink_in_a_directory_archive_is_not_followed(node, archive, scratch):
    files = save_trainer(node.mount(trash=0, archive_timeout=1) / "run", 1)
    node.do("evict", "run")
    (archive.root / "run/checkpoint-1").rename(scratch / "moved")
    (archive.root / "run/checkpoint-1").symlink_to(scratch / "moved")
    with pytest.raises(OSError, match="Input/output error"):
        (node / "run/checkpoint-1/model.safetensors").read_bytes()
    node.do("rm", "run/checkpoint-1", "--timeout", 1, check=False)
    node.kill()
    assert read_files(scratch / "moved") == files


def test_an_archive_grants_no_privilege(node, archive):
    value = base64.b64encode(struct.pack("<5I", 0x2000001, 1 << 7, 0, 0, 0)).decode()
    xattrs = dict.fromkeys(
        ["security.capability", "trusted.a", "user.ckptfs.mark", "user.a"], value
    )
    write_files(node.mount() / "run/checkpoint-1", trainer_files(1) | {"tool": b"data"})
    node.wait()
    node.lose()
    record = json.loads(archive.read(key := record_key("run", "checkpoint-1")))
    for entry in record["manifests"][0]["entries"][1:]:
        entry |= {"mode": 0o6755, "xattrs": xattrs}
    archive.write(key, json.dumps(record).encode())
    path = node.mount() / "run/checkpoint-1/tool"
    assert path.read_bytes() == b"data"
    for copy in path, node.cache / "tree/run/checkpoint-1/tool":
        assert stat.S_IMODE(copy.stat().st_mode) == 0o755
        assert not {"security.capability", "trusted.a"} & set(os.listxattr(copy))
    assert os.listxattr(path) == ["user.a"]
    assert os.statvfs(node.path).f_flag & os.ST_NOSUID


def test_records_past_a_limit_are_refused_in_little_memory(node, archive):
    cases = {
        "large": (b" " * (64 * MIB + 1), "larger than|too large"),
        "tiny-values": (b"[" + b"{}," * (21 * MIB) + b"{}]", "more values than a record may"),
        "deep": (b"[" * 500_000, "depth"),
    }
    for directory, (text, _) in cases.items():
        archive.write(f"{directory}/notes.txt", b"")
        archive.write(record_key(directory, "checkpoint-1"), text)
    node.mount()
    for directory, (_, cause) in cases.items():
        assert_refused(node, directory, cause)
    assert_peak_memory_below(node, 300 * MIB)


def zipped(pickled):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", pickled)
        archive.writestr("archive/version", b"3\n")
    return output.getvalue()


def test_files_past_a_limit_are_archived_unchecked_in_little_memory(node, archive):
    tiny_values = b'{"a":[' + b"{}," * (5 * MIB) + b"{}]}"
    deep = b'{"a":' * 100_000 + b"1" + b"}" * 100_000
    files = {
        "large.pt": zipped(b"\x80\x02" + b"N0" * (33 * MIB) + b"N."),
        "deep.pt": zipped(b"\x80\x02N" + b"\x85" * MIB + b"."),
        "many.pt": zipped(b"\x80\x02" + b"]" * (8 * MIB) + b"."),
        "deep.safetensors": struct.pack("<Q", len(deep)) + deep,
        "model.safetensors.index.json": tiny_values,
    }
    write_files(node.mount() / "run/checkpoint-1", files)
    node.wait()
    assert archive.files("run/checkpoint-1") == files
    assert_peak_memory_below(node, 300 * MIB)


def test_a_save_past_the_depth_limit_is_refused_and_kept(mount, archive):
    deep = {"d/" * 70 + "file": b"data"}
    files = save_trainer(mount / "run", 1) | write_files(mount / "run/checkpoint-1", deep)
    eventually(lambda: "64 levels deep" in mount.row("run/checkpoint-1").get("why", ""))
    assert "64 levels deep" in mount.do("wait", check=False).stderr
    assert read_files(mount / "run/checkpoint-1") == files
    assert not archive.keys("run")
    mount.kill()
