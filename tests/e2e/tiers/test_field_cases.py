"""What goes wrong for people who save checkpoints on other mounts."""

import hashlib
import os
import signal
import subprocess
import sys

import pytest

from harness.checkpoints import (
    read_files,
    safetensors_bytes,
    save_trainer,
    torch_bytes,
    total_size,
    trainer_files,
    write_files,
)
from harness.node import LONG_SETTLE
from harness.scenes import (
    LARGE,
    TRICKLE,
    checkpoints,
    listing,
    save_steps,
    save_torn,
    seen_by_a_new_node,
)
from harness.system import KIB, MIB, eventually, throughout

# Python's mmap keeps a descriptor of its own, hence closerange().
MAP_AND_HASH_LATER = """
import hashlib, mmap, os, sys
fd = os.open(sys.argv[1], os.O_RDONLY)
mapping = mmap.mmap(fd, 0, getattr(mmap, sys.argv[2]), mmap.PROT_READ)
os.closerange(3, 100)
print(flush=True)
input()
print(hashlib.sha256(mapping).hexdigest())
"""

RENAME_ON_CUE = """
import os, sys
print(flush=True)
input()
try:
    os.rename(sys.argv[1], sys.argv[2])
    print("won", end=" ")
except FileNotFoundError:
    print("lost", end=" ")
print(os.path.exists(sys.argv[1]), len(os.listdir(sys.argv[2])))
"""

# The limit on file size kills the process at an exact point of the copy.
MOVE_AND_DIE_HALFWAY = """
import os, resource, shutil, signal, sys
half = os.path.getsize(sys.argv[1]) // 2
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (half, half))
shutil.move(sys.argv[1], sys.argv[2])
"""


def start(script, *args):
    """Returns when the script has printed its first line."""
    command = [sys.executable, "-c", script, *args]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "\n"
    return process


@pytest.mark.both_archives
def test_only_the_final_name_of_a_private_temporary_file_is_archived(mount, archive):
    write_files(mount / "run", {"model.safetensors": safetensors_bytes(seed="old")})
    mount.wait()
    data = safetensors_bytes(seed="new")
    temporary = mount / "run/.tmpAb12Cd"
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
    temporary.chmod(0o644)
    temporary.rename(mount / "run/model.safetensors")
    mount.wait()
    assert archive.files("run") == {"model.safetensors": data}
    assert (mount.replace() / "run/model.safetensors").stat().st_mode == 0o100644


@pytest.mark.both_data_paths
def test_a_file_grown_by_ftruncate_does_not_seal_until_it_is_filled(mount, archive):
    data = safetensors_bytes(MIB)
    name = "run/step-1.safetensors"
    (mount / "run").mkdir()
    with open(mount / name, "wb", buffering=0) as file:
        file.truncate(len(data))
        file.write(data[: 100 * KIB])
        throughout(lambda: mount.row(name).get("state") != "sealed", LONG_SETTLE + 0.5)
        assert archive.keys() == []
        file.write(data[100 * KIB :])
    mount.wait()
    assert archive.read(name) == data


def test_a_file_grown_by_ftruncate_and_abandoned_is_torn(mount, archive):
    data = safetensors_bytes(MIB)
    (mount / "run").mkdir()
    with open(mount / "run/step-1.safetensors", "wb") as file:
        file.truncate(len(data))
        file.write(data[: 100 * KIB])
    mount.await_state("run/step-1.safetensors", "torn")
    assert archive.keys() == []


@pytest.mark.both_data_paths
@pytest.mark.parametrize("tier", ["local", "archived"])
def test_mappings_outlive_their_descriptor_and_eviction(mount, tier):
    weights = save_steps(mount, [1], LARGE)[1]["model.safetensors"]
    if tier == "archived":
        mount.do("evict", "run")
    path = mount / "run/checkpoint-1/model.safetensors"
    readers = [start(MAP_AND_HASH_LATER, path, kind) for kind in ("MAP_PRIVATE", "MAP_SHARED")]
    mount.do("evict", "run")
    for reader in readers:
        assert reader.communicate("\n")[0].strip() == hashlib.sha256(weights).hexdigest()


@pytest.mark.both_data_paths
@pytest.mark.parametrize("name", ["ckpt_1.pt", "train.log"])
def test_writes_before_and_after_a_rename_are_archived_under_the_new_name(mount, archive, name):
    data = torch_bytes()
    (mount / "run").mkdir()
    with open(mount / "run/draft", "wb", buffering=0) as file:
        file.write(data[:1000])
        (mount / "run/draft").rename(mount / "run" / name)
        file.write(data[1000:])
    mount.wait()
    assert archive.files("run") == {name: data}


def test_renaming_a_temporary_directory_of_many_files_uploads_nothing_twice(mount, archive):
    files = {f"extra/{i}.dat": b"%4d" % i * KIB for i in range(1000)} | trainer_files(1)
    write_files(mount / "run/checkpoint-1.tmp", files)
    (mount / "run/checkpoint-1.tmp").rename(mount / "run/checkpoint-1")
    mount.wait()
    assert archive.names("run") == checkpoints(1)
    assert archive.files("run/checkpoint-1") == files
    assert mount.transferred("uploaded") < 1.25 * total_size(files)


def test_one_of_eight_renames_of_a_staging_directory_wins_and_all_see_it(mount, archive):
    files = write_files(mount / "run/tmp-checkpoint-1", trainer_files(1))
    paths = mount / "run/tmp-checkpoint-1", mount / "run/checkpoint-1"
    racers = [start(RENAME_ON_CUE, *paths) for _ in range(8)]
    for racer in racers:
        print(file=racer.stdin, flush=True)
    outcomes = sorted(racer.communicate()[0] for racer in racers)
    assert outcomes == [f"lost False {len(files)}\n"] * 7 + [f"won False {len(files)}\n"]
    mount.wait()
    assert archive.names("run") == checkpoints(1)
    assert archive.files("run/checkpoint-1") == files


@pytest.mark.both_data_paths
@pytest.mark.parametrize("name", ["last.ckpt", "epoch=0-step=1.ckpt"])
def test_a_move_onto_a_checkpoint_killed_halfway_keeps_the_old_one(mount, archive, scratch, name):
    previous = write_files(mount / "run", {name: torch_bytes(MIB, "old")})
    mount.wait()
    (scratch / "new.ckpt").write_bytes(torch_bytes(MIB, "new"))
    move = [sys.executable, "-c", MOVE_AND_DIE_HALFWAY, scratch / "new.ckpt", mount / "run" / name]
    assert subprocess.run(move).returncode == -signal.SIGXFSZ
    mount.await_state(f"run/{name}", "torn")
    assert archive.files("run") == previous

    mount.remount()
    before = mount.transferred("downloaded")
    assert read_files(mount / "run") == previous
    assert mount.transferred("downloaded") - before < MIB


def test_a_writer_killed_between_two_files_displaces_nothing(node, archive):
    saved = save_steps(node.mount(keep=1, mirror_every=2), [1])
    save_torn(node, 2)
    assert node.row("run/checkpoint-1")["tier"] == "local"
    assert archive.keys() == []
    assert read_files(node.latest("run")) == saved[1]
    save_steps(node, [3])
    assert archive.names("run") == checkpoints(3)


def test_a_torch_save_stopped_by_sigint_displaces_nothing(node, archive):
    good = write_files(node.mount(keep=1, mirror_every=2) / "run", {"ckpt_1.pt": torch_bytes()})
    node.wait()
    write_files(node / "run", {"ckpt_2.pt": torch_bytes(interrupted=True)})
    node.await_state("run/ckpt_2.pt", "torn")
    assert archive.keys() == []
    assert node.latest("run") == node / "run/ckpt_1.pt"
    assert read_files(node / "run") == good


@pytest.mark.both_archives
def test_a_node_lost_with_one_shard_to_go_shows_no_checkpoint_or_pointer(node, archive):
    def save(step, shard_size):
        shards = {
            f"global_step{step}/mp_rank_00_model_states.pt": torch_bytes(4 * KIB),
            f"global_step{step}/zero_pp_rank_0_mp_rank_00_optim_states.pt": torch_bytes(shard_size),
        }
        write_files(node / "run", shards | {"latest": f"global_step{step}".encode()})

    node.mount(max_bandwidth=TRICKLE)
    save(1, 4 * KIB)
    node.wait()
    save(2, LARGE)
    eventually(lambda: archive.keys("run/global_step2"), "the small shard is uploaded")
    assert listing(node.replace() / "run") == {"global_step1", "latest"}
    assert (node / "run/latest").read_text() == "global_step1"


@pytest.mark.both_archives
def test_unmount_archives_a_save_that_is_not_an_nth(node, archive):
    files = save_trainer(node.mount(mirror_every=10, settle=30) / "run", 1)
    node.unmount()
    assert archive.files("run/checkpoint-1") == files


def test_unmount_says_what_it_could_not_archive(node, new_node):
    save_trainer(node.mount(mirror_every=10, max_bandwidth=TRICKLE) / "run", 1, LARGE)
    result = node.unmount("--timeout", 1, check=False)
    assert result.returncode == 1
    assert "run/checkpoint-1" in result.stdout + result.stderr
    assert seen_by_a_new_node(new_node) == set()
    node.kill()
