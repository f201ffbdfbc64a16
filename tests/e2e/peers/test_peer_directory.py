"""The five rules of one directory, with no pause between a call and the next node's."""

import errno
import mmap
import os
import shutil
import subprocess

import pytest

from harness.checkpoints import noise, read_files, safetensors_bytes, torch_bytes, write_files
from harness.jobs import (
    await_contact,
    awaited,
    dcp_parts,
    join,
    join_as,
    peer_flags,
    peers_of,
    save_dcp,
    save_parts,
    settle,
    steps,
    together,
)
from harness.scenes import listing
from harness.system import KIB, MIB, eventually, free_port


def runs(nodes):
    return [node / "run" for node in nodes]


@pytest.mark.both_data_paths
def test_each_call_is_seen_at_once_whatever_the_kernel_had_cached(new_job):
    tops = runs(new_job(3, peers=True))

    def seen(name):
        (answer,) = {(top / name).read_bytes() if (top / name).exists() else None for top in tops}
        assert all((name in listing(top)) == (answer is not None) for top in tops)
        return answer

    for turn in range(12):
        writer, mover, remover = (tops[(turn + i) % 3] for i in range(3))
        size = 2 if turn % 2 else 20 * KIB
        assert seen("a") is None
        for version, top in enumerate([writer, writer, mover]):
            # The same size and mtime, so that only the bytes tell the versions apart.
            data = noise(size, (turn, version))
            (top / "a").write_bytes(data)
            os.utime(top / "a", (1, 1))
            assert seen("a") == data
        (remover / "a").rename(remover / "b")
        assert (seen("a"), seen("b")) == (None, data)
        (writer / "b").unlink()
        assert seen("b") is None


@pytest.mark.both_data_paths
def test_a_peers_file_is_read_by_ranges_mapped_and_followed_through_a_rename(new_job):
    nodes = new_job(3, peers=True)
    first, owner, reader = runs(nodes)
    data = noise(40 * MIB + 5)
    write_files(owner / "draft", {"data": data})
    assert os.getxattr(reader / "draft/data", "user.ckptfs.tier") == b"peer"
    with open(reader / "draft/data", "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 100, 21 * MIB) == data[21 * MIB :][:100]
        assert peers_of(nodes[2])["received_bytes"] <= 8 * MIB
        (first / "draft").rename(first / "final")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
            assert mapped[:] == data
    assert (reader / "final/data").read_bytes() == data
    assert peers_of(nodes[2])["received_bytes"] == len(data)


def test_a_file_that_is_rewritten_during_a_read_is_never_mixed(new_job):
    _, owner, reader = runs(new_job(3, peers=True))
    old, new = noise(40 * MIB, "old"), noise(40 * MIB, "new")
    (owner / "data").write_bytes(old)
    with open(reader / "data", "rb", buffering=0) as file:
        assert file.read(100) == old[:100]
        with open(owner / "data", "r+b") as rewritten:
            rewritten.write(new)
        with pytest.raises(OSError, match="Input/output error"):
            os.pread(file.fileno(), 100, 39 * MIB)
        assert (reader / "data").read_bytes() == new


def test_of_several_writers_of_one_name_one_version_wins_everywhere(new_job, archive):
    nodes = new_job(3, peers=True)
    tops = runs(nodes)
    for step in 1, 2, 3:
        versions = [{"model.pt": torch_bytes(seed=(step, rank))} for rank in range(3)]
        for name in f"step-{step}", "notes":
            jobs = zip((top / name for top in tops), versions, strict=True)
            together(lambda job: write_files(*job), jobs)
            won = read_files(tops[0] / name)
            assert won in versions and all(read_files(top / name) == won for top in tops)
        won = read_files(tops[0] / f"step-{step}")
        settle(nodes)
        assert archive.files(f"run/step-{step}") == won


def test_a_file_that_is_still_open_survives_what_others_do_to_its_directory(new_job):
    first, writer, _ = runs(new_job(3, peers=True))
    (first / "a").mkdir()
    with open(writer / "a/log", "wb", buffering=0) as file:
        file.write(b"one ")
        assert listing(writer / "a") == {"log"}
        (first / "a").rename(first / "b")
        assert listing(writer / "b") == {"log"}
        (first / "b").rmdir()
        file.write(b"two")
    assert read_files(first) == {"b/log": b"one two"}


def test_the_run_is_a_filesystem_of_its_own_to_rename_and_link(new_job):
    nodes = new_job(2, peers=True)
    write_files(nodes[1] / "elsewhere", {"a/b": b"moved"})
    with pytest.raises(OSError) as refusal:
        (nodes[1] / "elsewhere").rename(nodes[1] / "run/in")
    assert refusal.value.errno == errno.EXDEV
    subprocess.run(["mv", nodes[1] / "elsewhere", nodes[1] / "run/in"], check=True)
    os.link(nodes[1] / "run/in/a/b", nodes[1] / "run/linked")
    assert read_files(nodes[0] / "run") == {"in/a/b": b"moved", "linked": b"moved"}
    with pytest.raises(OSError, match="busy"):
        (nodes[0] / "run").rename(nodes[0] / "renamed")


def test_a_process_inside_a_directory_follows_another_nodes_rename(new_job):
    first, mover, inside = runs(new_job(3, peers=True))
    for top, name in (first, "a"), (inside, "b"):
        (mover / name).mkdir()
        fd = os.open(top / name, os.O_DIRECTORY)
        os.close(os.open("before", os.O_CREAT | os.O_WRONLY, dir_fd=fd))
        (mover / name).rename(mover / f"{name}.moved")
        os.close(os.open("after", os.O_CREAT | os.O_WRONLY, dir_fd=fd))
        assert set(os.listdir(fd)) == listing(mover / f"{name}.moved") == {"before", "after"}
        shutil.rmtree(mover / f"{name}.moved")
        with pytest.raises(OSError, match=r"Stale|No such"):
            os.open("late", os.O_CREAT | os.O_WRONLY, dir_fd=fd)
        os.close(fd)
    assert listing(first) == set()


def test_a_log_that_is_open_follows_its_rotation_by_another_node(new_job):
    first, writer = runs(new_job(2, peers=True))
    (writer / "log").write_bytes(b"1")
    with open(writer / "log", "ab", buffering=0) as log:
        log.write(b"2")
        (first / "log").rename(first / "log.1")
        assert listing(writer) == {"log.1"}
        log.write(b"3")
    assert read_files(first) == read_files(writer) == {"log.1": b"123"}


@pytest.mark.parametrize("mover", [0, 1])
def test_committed_saves_survive_the_renaming_of_what_holds_them(new_job, archive, mover):
    nodes = new_job(2, peers=True)
    top = nodes[mover] / "run"
    lone = write_files(nodes[1] / "run/out", {"model.pt": torch_bytes()})
    sharded = save_dcp(nodes, 1)
    nodes[0].wait("run", archived=True)
    (top / "out").rename(top / "kept")
    (top / "step-1").rename(top / "final")
    nodes[0].wait("run", archived=True)
    assert (archive.files("run/kept"), archive.files("run/final")) == (lone, sharded)
    assert all(read_files(other / "kept") == lone for other in runs(nodes))


def test_rank_0_waits_for_a_save_that_only_another_node_wrote(new_job, archive):
    nodes = new_job(2, peers=True)
    for seed, node in enumerate(nodes):
        saved = write_files(node / "run", {"last.ckpt": torch_bytes(seed=seed)})
        nodes[0].wait("run", archived=True)
        assert archive.files("run") == saved
    saved |= write_files(nodes[1] / "run", {"final.pt": torch_bytes()})
    nodes[0].unmount()
    assert archive.files("run") == saved


def test_commands_say_what_they_cannot_do(new_job):
    nodes = new_job(2, peers=True)
    for rank, node in enumerate(nodes, 1):
        write_files(
            node / "run/final", {f"model-0000{rank}-of-00002.safetensors": safetensors_bytes()}
        )
    (nodes[0] / "run/final/config.json").write_text("{}")
    result = nodes[0].do("wait", "run", "--archived")
    assert "run/final is not archived: it lacks" in result.stderr
    assert "run this on rank 0" in nodes[1].do("rm", "run/final", check=False).stderr


def test_dropped_saves_leave_every_node_and_the_trainers_own_rotation_survives(new_job, archive):
    nodes = new_job(3, peers=True, keep=1, mirror_every=3)
    for step in 1, 2, 3, 4:
        saved = save_dcp(nodes, step)
        settle(nodes)
    for top in runs(nodes):
        eventually(lambda top=top: listing(top) == steps(3, 4), "the first two are dropped")
        assert read_files(top / "step-4") == saved
    assert archive.names("run") == {"step-3"}
    shutil.rmtree(nodes[1] / "run/step-1")


def test_a_save_in_which_rank_0_writes_nothing_commits(new_job, archive):
    nodes = new_job(3, peers=True)
    for step in 1, 2:
        saved = save_parts(nodes[1:], f"step-{step}", dcp_parts(2, step))
        settle(nodes)
        assert archive.files(f"run/step-{step}") == saved
        assert read_files(nodes[0] / f"run/step-{step}") == saved


def test_a_node_that_adds_to_one_save_is_not_awaited_in_the_next(new_job, archive):
    nodes = new_job(3, peers=True)
    saved = save_dcp(nodes[:2], 1) | write_files(nodes[2] / "run/step-1", {"eval.json": b"{}"})
    later = save_dcp(nodes[:2], 2)
    settle(nodes)
    assert (archive.files("run/step-1"), archive.files("run/step-2")) == (saved, later)


def test_a_save_that_lacks_a_ranks_shard_does_not_commit(new_job, archive):
    nodes = new_job(2, peers=True)
    for step, writers in (1, nodes), (2, nodes[:1]):
        for rank, node in enumerate(writers):
            write_files(node / f"run/step-{step}", {f"rank{rank}.pt": torch_bytes(seed=rank)})
        if step == 1:
            settle(nodes)
    eventually(lambda: "rank 1 has no files in it" in awaited(nodes[0]), "the round stalls")
    assert join(nodes, "again", peers=True) == "step-1"


@pytest.mark.parametrize("driver", [0, 1, 2])
def test_rays_calls(new_job, archive, scratch, driver):
    """Rank 2 runs no worker."""
    nodes = new_job(3, peers=True)
    tops = [top / "experiment" for top in runs(nodes)]
    write_files(tops[driver], {".validate_storage_marker": b""})
    for index in range(3):
        name, saved = f"checkpoint_2026-01-01_00-00-0{index}.000000", {}
        for rank in 1, 0:
            assert (tops[rank] / ".validate_storage_marker").exists()
            own = {
                f"model-rank{rank}.pt": torch_bytes(seed=(index, rank)),
                "meta.json": b"%d" % rank,
            }
            saved |= write_files(scratch / f"{name}-{rank}", own)
            shutil.copytree(scratch / f"{name}-{rank}", tops[rank] / name, dirs_exist_ok=True)
        (tops[driver] / "checkpoint_manager_snapshot.json").write_text(name)
        assert read_files(tops[driver] / name) == saved
        settle(nodes)
        if index == 2:
            shutil.rmtree(tops[driver] / "checkpoint_2026-01-01_00-00-00.000000")
    settle(nodes)

    for node in nodes:
        node.replace()
    join(nodes, "again", peers=True)
    assert (tops[driver] / "checkpoint_manager_snapshot.json").read_text() == name
    assert len(list(tops[1].glob("checkpoint_2*"))) == 2
    assert all(read_files(top / name) == saved for top in tops)


@pytest.mark.parametrize("driver", [0, 1, 2])
def test_verls_calls(new_job, driver):
    """Rank 2 runs no worker. Rank 0 rotates by removing actor/ alone."""
    nodes = new_job(3, peers=True)
    tops = runs(nodes)
    for step in 10, 20, 30:
        name, saved = f"global_step_{step}", {}
        if step == 30:
            shutil.rmtree(tops[0] / "global_step_10/actor")
        for rank in 1, 0:
            own = {
                f"actor/{kind}_world_size_2_rank_{rank}.pt": torch_bytes(seed=(step, kind, rank))
                for kind in ("model", "optim", "extra_state")
            }
            saved |= write_files(tops[rank] / name, own)
        saved |= write_files(tops[0] / name, {"actor/huggingface/config.json": b"{}"})
        saved |= write_files(tops[driver] / name, {"data.pt": torch_bytes(KIB, step)})
        (tops[driver] / "latest_checkpointed_iteration.txt").write_text(str(step))
        settle(nodes)
    assert all(listing(top / "global_step_10") == {"data.pt"} for top in tops)

    for node in nodes:
        node.replace()
    assert join(nodes, "again", peers=True) == name
    assert (tops[driver] / "latest_checkpointed_iteration.txt").read_text() == "30"
    assert all(read_files(top / name) == saved for top in tops)


def test_all_nodes_must_ask_for_peers(new_node):
    nodes = [new_node().mount() for _ in range(2)]
    flags = [peer_flags(nodes[0]), []]
    for result in together(lambda rank: join_as(nodes[rank], rank, 2, *flags[rank]), range(2)):
        assert result.returncode == 1 and "rank 1 (node1) joined without --peers" in result.stderr


def test_a_fixed_port_passes_from_one_job_to_the_next(new_node):
    nodes = [new_node().mount() for _ in range(2)]
    for node in nodes:
        node.peer_address = f"127.0.0.1:{free_port()}"
    for job in "first", "second":
        join(nodes, job, peers=True)
        await_contact(nodes)
        assert [peers_of(node)["address"] for node in nodes] == [n.peer_address for n in nodes]
        (nodes[1] / "run" / job).write_bytes(noise(MIB))
        assert (nodes[0] / "run" / job).read_bytes() == noise(MIB)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--peer-address", "127.0.0.1"], "--peer-address needs --peers"),
        (["--peers", "--peer-address", "127.0.0.1:80"], "'80' is not a port from 1024"),
        (["--peers", "--peer-address", "0.0.0.0"], "other nodes cannot connect to it"),
    ],
)
def test_an_unusable_address_is_refused_with_its_cause(mount, flags, cause):
    result = join_as(mount, 0, 2, *flags)
    assert result.returncode != 0 and cause in result.stderr
