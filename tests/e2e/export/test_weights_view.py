"""MOUNT/.weights/, which shows each save as `ckptfs export` would write it."""

import errno
import mmap
import os
import resource
import shutil
import signal
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from harness.checkpoints import read_files, write_files
from harness.jobs import settle, together
from harness.node import ckptfs
from harness.scenes import BLOCK, OVERHEAD, assert_eio, du, listing, tool
from harness.system import MIB, eventually
from harness.tensors import assert_exported, random_array, save_dcp, split, torch_save

WEIGHTS = random_array(1500, 1001)
CONFIG = b'{"model_type": "test", "dtype": "float32"}'
VIEW = ".weights/keep/run/step-1"


def save(directory, weights=WEIGHTS, dimension=1):
    boxes = split(weights.shape, 3, dimension)
    keys = [("model", "w"), ("optim", "exp_avg"), ("optim", "exp_avg_sq")]
    save_dcp(directory, dict.fromkeys(keys, (weights, boxes)))


def exported(source, scratch, dtype="keep"):
    shutil.rmtree(scratch / "out", ignore_errors=True)
    ckptfs("export", source, scratch / "out", "--dtype", dtype)
    return read_files(scratch / "out")


def exporters(node):
    tasks = Path(f"/proc/{node.pid}/task").glob("*/children")
    return [int(child) for task in tasks for child in task.read_text().split()]


@pytest.fixture
def saved(mount):
    save(mount / "run/step-1")
    write_files(mount / "run", {"config.json": CONFIG, "step-1/notes/a.txt": b"a"})
    mount.wait(archived=True)
    return mount


@pytest.mark.both_data_paths
@pytest.mark.parametrize("dtype", ["keep", "bf16", "fp16"])
def test_reads_maps_and_copies_give_what_export_writes(saved, scratch, dtype):
    view = saved / ".weights" / dtype / "run/step-1"
    wanted = exported(saved / "run/step-1", scratch, dtype)
    before = du(saved.cache)
    assert wanted.keys() == {"model.safetensors", "config.json", "notes/a.txt"}
    with (
        open(view / "model.safetensors", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped,
    ):
        assert mapped[:] == wanted["model.safetensors"]
    assert together(read_files, [view] * 12) == [wanted] * 12
    tool("cp", "-r", view, scratch / "copy")
    assert read_files(scratch / "copy") == wanted
    assert du(saved.cache) < before + MIB
    saved.unmount()


def test_it_is_unlisted_and_read_only_and_shows_only_saves(saved):
    (saved / "run/model-2.pt").write_bytes(torch_save({"w": WEIGHTS}))
    (saved / "run/best").symlink_to("step-1")
    saved.wait()
    assert listing(saved.path) == {"run"}
    assert listing(saved / ".weights") == {"keep", "bf16", "fp16"}
    assert listing(saved / ".weights/keep/run") == {"step-1", "model-2.pt", "best"}
    for name in "best", "model-2.pt":
        assert_exported(saved / ".weights/keep/run" / name, {"w": WEIGHTS})
    for missing in ".weights/fp8", ".weights/keep/run/step-2", f"{VIEW}/optimizer.pt":
        assert not (saved / missing).exists()
    file = saved / VIEW / "config.json"
    for change in file.unlink, file.touch, file.with_name("new").touch, lambda: file.open("a"):
        with pytest.raises(OSError, match="Read-only"):
            change()


def test_a_save_is_shown_as_soon_as_it_is_sealed(node):
    save(node.mount(settle=1) / "run/step-1")
    assert_exported(node / VIEW, {"w": WEIGHTS})


@pytest.mark.both_archives
@pytest.mark.parametrize("read_only", [False, True])
def test_a_new_node_fetches_only_the_weights(mount, read_only):
    weights = random_array(12, BLOCK // 4 - 1000)
    save(mount / "run/step-1", weights, dimension=0)
    mount.wait(archived=True)
    mount.replace(read_only=read_only)
    assert_exported(mount / VIEW, {"w": weights})
    assert weights.nbytes < mount.transferred("downloaded") < 12 * BLOCK + OVERHEAD


def test_another_tools_checkpoint_is_shown_without_adoption(node, archive):
    archive.write("run/step-1/model.pt", torch_save({"w": WEIGHTS}))
    assert_exported(node.mount() / VIEW, {"w": WEIGHTS})


def test_shards_are_read_from_peers(new_job, scratch):
    nodes = new_job(3, peers=True, mirror_every=100)
    save(scratch / "whole")
    for name, data in sorted(read_files(scratch / "whole").items(), reverse=True):
        write_files(nodes[name.startswith("__1")] / "run/step-1", {name: data})
    settle(nodes)
    for node in nodes:
        assert_exported(node / VIEW, {"w": WEIGHTS})
        assert node.transferred("downloaded") < OVERHEAD


@pytest.mark.both_data_paths
@pytest.mark.parametrize("change", ["evict", "rewrite", "rewrite in place", "remove"])
@pytest.mark.parametrize("local", [True, False], ids=["local", "archived"])
def test_an_open_file_keeps_its_generation_or_fails(saved, scratch, change, local):
    wanted = exported(saved / "run/step-1", scratch)["model.safetensors"]
    if not local:
        saved.replace()
    with open(saved / VIEW / "model.safetensors", "rb", buffering=0) as file:
        assert file.read(100) == wanted[:100]
        if change == "evict":
            saved.do("evict", "run/step-1", check=False)
        elif change == "remove":
            shutil.rmtree(saved / "run/step-1")
        elif change == "rewrite":
            save(saved / "run/step-1", -WEIGHTS)
        else:
            save(scratch / "next", -WEIGHTS)
            for name, data in read_files(scratch / "next").items():
                with open(saved / "run/step-1" / name, "r+b") as shard:
                    shard.write(data)
        saved.wait(archived=True)
        if "rewrite" in change:
            assert_exported(saved / VIEW, {"w": -WEIGHTS})
        try:
            same = file.read() == wanted[100:]
        except OSError as error:
            same = error.errno == errno.EIO and (
                change == "rewrite in place" or (change == "rewrite" and not local)
            )
        assert same


def test_a_config_that_changes_is_shown_anew(saved):
    assert (saved / VIEW / "config.json").read_bytes() == CONFIG
    (saved / "run/config.json").write_bytes(CONFIG + b"\n\n")
    assert (saved / VIEW / "config.json").read_bytes() == CONFIG + b"\n\n"
    (saved / "run/tokenizer.json").write_bytes(b"{}")
    eventually(lambda: "tokenizer.json" in listing(saved / VIEW), "it is shown")


def test_any_number_of_saves_can_be_visited_in_turn(mount):
    for step in range(24):
        write_files(mount / f"run{step}", {"step-1.pt": torch_save({"w": random_array(2)})})
    mount.wait()
    assert len(tool("find", mount / ".weights", "-type", "f").splitlines()) == 3 * 24


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"model.pt": torch_save({"G": {"w": WEIGHTS}, "D": {"w": WEIGHTS}})}, "G, D"),
        ({"mp_rank_00/model_optim_rng.pt": torch_save({})}, "Megatron"),
        ({"model.pt": torch_save({"w": WEIGHTS})[:-30]}, "torn"),
    ],
    ids=["ambiguous", "refused", "torn"],
)
def test_what_cannot_be_exported_is_an_error_with_its_reason_in_status(mount, files, reason):
    write_files(mount / "run/step-1", files)
    assert_eio(lambda: os.listdir(mount / VIEW))
    assert_eio((mount / VIEW / "model.safetensors").read_bytes)
    assert reason in mount.do("status", check=False).stdout


@pytest.mark.plain
def test_an_exporter_has_a_limit_on_its_memory(saved):
    assert listing(saved / VIEW)
    (child,) = exporters(saved)
    assert resource.prlimit(child, resource.RLIMIT_DATA) == (8 << 30, 8 << 30)


def test_a_killed_exporter_fails_open_files_and_is_replaced(saved):
    with open(saved / VIEW / "model.safetensors", "rb", buffering=0) as file:
        (child,) = exporters(saved)
        assert b"AWS" not in Path(f"/proc/{child}/environ").read_bytes()
        os.kill(child, signal.SIGKILL)
        assert_eio(file.read)
    assert_exported(saved / VIEW, {"w": WEIGHTS})


def test_exporters_end_with_a_daemon_that_is_killed_during_reads(saved):
    def read_until_it_fails():
        with suppress(OSError):
            while read_files(saved / VIEW):
                pass

    assert listing(saved / VIEW)
    (child,) = exporters(saved)
    reader = threading.Thread(target=read_until_it_fails)
    reader.start()
    saved.kill()
    reader.join()
    command = Path(f"/proc/{child}/cmdline")
    eventually(lambda: not command.exists() or not command.read_bytes(), "it has ended")
    assert_exported(saved.mount() / VIEW, {"w": WEIGHTS})
