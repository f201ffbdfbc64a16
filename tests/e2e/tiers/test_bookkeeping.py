"""ckptfs's own work leaks no space, is not done twice, and does not show in files' times."""

import itertools
import json
import mmap
import os
import shutil
import subprocess

import pytest

from harness.checkpoints import noise, read_files, save_trainer, trainer_files, write_files
from harness.clock import Clock
from harness.scenes import (
    BLOCK,
    LARGE,
    OVERHEAD,
    TRICKLE,
    await_upload_start,
    checkpoints,
    du,
    save_sealed,
    save_steps,
    save_torn,
)
from harness.stories import unfinished_uploads
from harness.system import MIB, eventually, remove_tree

WEIGHTS = "run/checkpoint-1/model.safetensors"


def test_an_eviction_that_was_cut_between_its_two_renames_is_finished(node):
    files = save_steps(node.mount(), [1], LARGE)[1]
    node.unmount()
    whole = node.cache.with_name("whole")
    subprocess.run(["cp", "-a", node.cache / "tree" / WEIGHTS, whole], check=True)
    node.remount().do("evict", "run")
    node.kill()
    # held/ has the stub, and the tree still has the bytes.
    whole.replace(node.cache / "tree" / WEIGHTS)

    assert node.remount().row("run/checkpoint-1")["local_bytes"] >= LARGE
    assert json.loads(node.do("evict", "run", "--json").stdout)["bytes"] >= LARGE
    assert du(node.cache) < LARGE + du(node.cache / "ballast") - MIB
    assert read_files(node / "run/checkpoint-1") == files


def test_what_was_fetched_before_a_crash_is_released_for_room(node):
    save_steps(node.mount(), [1], LARGE)
    node.do("evict", "run")
    node.unmount()
    index = shutil.copytree(node.cache / "index", node.cache.with_name("index"))
    read_files(node.remount() / "run")
    node.kill()
    remove_tree(node.cache / "index")
    index.rename(node.cache / "index")
    node.remount(cache_size="2M")
    eventually(lambda: du(node.cache / "tree") < 2 * MIB)


def test_a_save_that_was_set_aside_is_listed_without_the_index(node):
    save_steps(node.mount(), [1])
    torn = save_torn(node, 2)
    node.latest("run")
    node.unmount()
    remove_tree(node.cache / "index")
    assert node.remount().row("run/checkpoint-2")["state"] == "torn"
    node.do("undelete", "run/checkpoint-2")
    assert read_files(node / "run/checkpoint-2") == torn


@pytest.mark.both_archives
def test_a_sparse_save_reserves_what_it_takes_and_rm_stops_its_upload(node):
    node.mount(max_bandwidth="4M")
    write_files(node / "sparse/checkpoint-1", {"table.dat": b""} | trainer_files(1))
    os.truncate(node / "sparse/checkpoint-1/table.dat", 1 << 40)
    await_upload_start(node, "sparse/checkpoint-1")
    assert node.status()["space"]["reserve_bytes"] < 2 * MIB
    files = save_trainer(node / "run", 1)
    node.do("rm", "sparse/checkpoint-1", "--timeout", 60)
    node.wait()
    assert node.archive.files("run/checkpoint-1") == files
    assert node.archive.keys("sparse") == []
    assert not unfinished_uploads(node.archive)


@pytest.mark.parametrize("removed", [False, True])
def test_a_checkpoint_whose_run_is_renamed_again_and_again_is_sent_once(node, removed):
    node.mount(max_bandwidth=TRICKLE)
    save_trainer(node / "blocker", 1, LARGE)
    await_upload_start(node, "blocker/checkpoint-1")
    save_sealed(node, 1, LARGE)
    names = ["run", "a", "b", "c", "d"]
    for old, new in itertools.pairwise(names):
        os.rename(node / old, node / new)
        node.await_state(f"{new}/checkpoint-1")
    if removed:
        shutil.rmtree(node / "d/checkpoint-1")
    node.do("pin", "blocker")  # writes the index
    node.kill()
    node.remount(max_bandwidth=None).wait()
    assert node.transferred("uploaded") < 2 * (LARGE + 4 * OVERHEAD)
    assert [node.archive.names(name) for name in names] == [set()] * 4 + [checkpoints(1)]


@pytest.mark.both_archives
@pytest.mark.parametrize(
    "renames",
    [
        [("run/checkpoint-1", "run/checkpoint-5")],
        [("run", "second"), ("second", "third")],
        [("run/data.dat", "run/data.old")],
    ],
    ids=["checkpoint", "run twice", "loose file"],
)
def test_a_reader_on_another_node_survives_a_rename(new_node, renames):
    writer = new_node().mount()
    data = save_steps(writer, [1], 40 * BLOCK // 2)[1]["model.safetensors"]
    path = WEIGHTS
    if renames[0][0].endswith(".dat"):
        path = renames[0][0]
        (writer / path).write_bytes(data := noise(20 * BLOCK))
        writer.wait()
    with open(new_node().mount(read_only=True) / path, "rb", buffering=0) as file:
        assert file.read(99) == data[:99]
        for old, new in renames:
            os.rename(writer / old, writer / new)
            writer.wait()
        assert path not in writer.archive.all_keys()
        assert os.pread(file.fileno(), MIB, 15 * BLOCK) == data[15 * BLOCK :][:MIB]
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
            assert mapping[:] == data

    kept = writer.run("gc", writer.path, "--apply", "--json").stdout
    assert "moved" not in kept and any("/moved/" in key for key in writer.archive.record_keys())
    Clock(writer).advance(days=8)
    writer.run("gc", writer.path, "--apply")
    assert not any("/moved/" in key for key in writer.archive.record_keys())


def ctimes(top):
    """Asked of the daemon, not of the kernel's cache."""
    paths = [top, *sorted(top.rglob("*"))]
    return subprocess.check_output(["stat", "--cached=never", "-c", "%n %z", *paths], text=True)


@pytest.mark.both_data_paths
def test_sealing_evicting_and_fetching_change_no_ctime(node):
    node.mount(settle=1)
    save_trainer(node / "run", 1)
    (node / "run/notes.txt").write_bytes(noise(MIB))
    (node / WEIGHTS).chmod(0o600)
    before = ctimes(node / "run")
    for step in (
        node.wait,
        lambda: node.do("evict", "run"),
        lambda: read_files(node / "run"),
        lambda: os.close(os.open(node / WEIGHTS, os.O_RDWR)),
        node.wait,
    ):
        step()
        assert ctimes(node / "run") == before
    (node / WEIGHTS).chmod(0o644)
    assert ctimes(node / "run") != before


def test_tar_sees_no_change_in_a_file_that_is_sealed_while_it_reads(node):
    node.mount(settle=1)
    save_trainer(node / "run", 1, LARGE)
    command = ["tar", "-cf", "-", "-C", node.path, WEIGHTS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tar:
        tar.stdout.read(MIB)
        node.await_state("run/checkpoint-1")
        ctimes(node / WEIGHTS)
        assert tar.communicate()[1] == b""
    assert tar.returncode == 0
