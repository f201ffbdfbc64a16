"""Everything that is not a checkpoint: logs, links, directories and other tools' objects."""

import os
import shutil

import pytest

from harness.archives import S3Archive
from harness.checkpoints import noise, read_files, trainer_files, write_files
from harness.scenes import checkpoints, listing, save_steps, tiers_by_step
from harness.server import MINIO
from harness.system import MIB, eventually

ODD_NAMES = [
    "with space",
    "a+b=c&d?e#f",
    "100%25 sure%",
    "<xml>&amp;'\"",
    "back\\slash",
    "résumé 模型 🙂",
    "-rf",
    ".hidden",
    "ends with dot.",
    "tab\there",
    "line\nbreak",
    "n" * 255,
]


def await_archived(archive, key, data):
    eventually(lambda: key in archive.all_keys() and archive.read(key) == data, f"{key} archived")


@pytest.mark.both_archives
def test_loose_files_are_mirrored_whatever_the_policy(node, archive):
    node.mount(keep=1, mirror_every=10)
    files = {"config.yaml": b"lr: 1\n", "empty": b"", "logs/a/b.txt": noise(9 * MIB)}
    write_files(node / "run", files)
    node.wait("run")
    assert archive.files("run") == files
    assert node.ls("run") == []
    assert read_files(node.replace() / "run") == files


@pytest.mark.both_archives
def test_the_archive_follows_rewrites_renames_and_removals(mount, archive):
    write_files(mount / "run", {"a.txt": b"old and long", "b.txt": b"b", "c.txt": b"c"})
    mount.wait()
    (mount / "run/a.txt").write_bytes(b"new")
    (mount / "run/b.txt").rename(mount / "run/renamed.txt")
    (mount / "run/c.txt").unlink()
    mount.wait()
    expected = {"a.txt": b"new", "renamed.txt": b"b"}
    assert archive.files("run") == expected
    assert read_files(mount.replace() / "run") == expected


@pytest.mark.both_data_paths
def test_an_open_log_is_mirrored_and_delays_no_checkpoint(mount, archive):
    (mount / "run").mkdir()
    with open(mount / "run/events.out.tfevents.0", "ab", buffering=0) as log:
        log.write(b"one\n")
        save_steps(mount, [1])
        assert tiers_by_step(mount) == {1: "both"}
        await_archived(archive, "run/events.out.tfevents.0", b"one\n")
        log.write(b"two\n")
        await_archived(archive, "run/events.out.tfevents.0", b"one\ntwo\n")


@pytest.mark.both_archives
def test_a_new_node_appends_to_an_archived_log(mount, archive):
    before = noise(MIB)
    write_files(mount / "run", {"metrics.csv": before})
    mount.wait()
    with open(mount.replace() / "run/metrics.csv", "ab") as log:
        log.write(b"more")
    mount.wait()
    assert archive.read("run/metrics.csv") == before + b"more"


@pytest.mark.both_archives
def test_symlinks_and_empty_directories_are_recovered(mount):
    links = {"relative": "../data/file", "absolute": "/nowhere/at all", "directory": "empty"}
    (mount / "run/empty/inner").mkdir(parents=True)
    for name, target in links.items():
        (mount / "run" / name).symlink_to(target)
    mount.wait()
    mount.replace()
    assert {name: os.readlink(mount / "run" / name) for name in links} == links
    assert listing(mount / "run/empty") == {"inner"}
    assert listing(mount / "run/empty/inner") == set()


@pytest.mark.both_archives
def test_a_removed_directory_does_not_come_back(mount):
    write_files(mount / "logs", {"a/b.txt": b"b"})
    (mount / "logs/empty").mkdir()
    (mount / "logs/link").symlink_to("a")
    mount.wait()
    shutil.rmtree(mount / "logs")
    mount.wait()
    assert listing(mount.replace().path) == set()


@pytest.mark.both_archives
def test_odd_names_are_archived_as_they_are(mount, archive):
    if isinstance(archive, S3Archive) and not MINIO:
        pytest.skip("needs MinIO: moto cannot store a key with a line break")
    odd = {name: name.encode() for name in ODD_NAMES}
    files = {f"notes/{name}": data for name, data in odd.items()}
    files |= {f"checkpoint-1/{name}": data for name, data in (odd | trainer_files(1)).items()}
    run = "run 1/lr=1e-4+é%41"
    write_files(mount / run, files)
    mount.wait()
    assert archive.files(run) == files
    assert read_files(mount.replace() / run) == files


def test_a_name_that_is_not_utf8_is_refused_or_recovered(mount):
    name = os.fsdecode(b"caf\xe9.txt")
    try:
        (mount / name).write_bytes(b"latin-1")
    except OSError:
        assert listing(mount.path) == set()
    else:
        mount.wait()
        assert read_files(mount.replace().path) == {name: b"latin-1"}


@pytest.mark.both_archives
def test_objects_from_other_tools_are_readable_and_left_alone(node, archive):
    files = {"README": b"hello", "data/train.bin": noise(5 * MIB)}
    for step in (1, 2, 3):
        files |= {f"checkpoint-{step}/{name}": data for name, data in trainer_files(step).items()}
    for name, data in files.items():
        archive.write(f"run/{name}", data)

    node.mount(keep=1, mirror_every=10, trash=0)
    assert read_files(node / "run") == files
    save_steps(node, [4, 5])
    assert listing(node / "run") == {"README", "data"} | checkpoints(1, 2, 3, 5)
    assert archive.files("run") == files


def test_latest_finds_a_checkpoint_from_another_tool(node, archive):
    for step in (9, 10):
        for name, data in trainer_files(step).items():
            archive.write(f"run/checkpoint-{step}/{name}", data)
    assert node.mount().latest("run") == node / "run/checkpoint-10"


def test_latest_sees_what_another_node_has_committed(mount, new_node):
    save_steps(mount, [1])
    reader = new_node().mount(read_only=True)
    assert listing(reader / "run") == checkpoints(1)
    saved = save_steps(mount, [2])
    assert reader.latest("run") == reader / "run/checkpoint-2"
    assert read_files(reader / "run/checkpoint-2") == saved[2]
