"""Jobs of many nodes, each with its own cache, while all goes well."""

import os
import shutil

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, trainer_files, write_files
from harness.jobs import (
    dcp_parts,
    join,
    join_as,
    save_dcp,
    save_parts,
    save_settled,
    settle,
    steps,
    together,
    union,
)
from harness.scenes import BLOCK, OVERHEAD, du, listing, save_steps, seen_by_a_new_node
from harness.system import KIB, eventually

pytestmark = pytest.mark.s3


@pytest.mark.both_archives
def test_parts_become_one_checkpoint_that_any_nodes_resume(new_job, new_node, archive):
    nodes = new_job(2)
    saved = save_dcp(nodes, 1, size=BLOCK)
    settle(nodes)
    assert archive.files("run/step-1") == saved
    assert [key for key in archive.all_keys() if "/rounds/" in key or "/data/" in key] == []
    for rank, node in enumerate(nodes):
        assert listing(node / "run/step-1") == set(saved)
        assert BLOCK <= node.row("run/step-1")["local_bytes"] < 2 * BLOCK
        assert node.status()["jobs"] == [
            {"run": "run", "job": "job", "rank": rank, "nodes": 2, "waiting": []}
        ]
        node.lose()

    fresh = [new_node().mount() for _ in range(3)]
    assert join(fresh) == "step-1"
    for rank in 0, 1:
        shard = f"__{rank}_0.distcp"
        assert (fresh[rank] / "run/step-1" / shard).read_bytes() == saved[shard]
        assert fresh[rank].transferred("downloaded") < BLOCK + OVERHEAD
    assert read_files(fresh[2] / "run/step-1") == saved


def test_a_committed_checkpoint_that_is_renamed_out_of_its_series_is_archived(new_job, archive):
    nodes = new_job(2)
    saved = save_dcp(nodes, 1)
    settle(nodes)
    (nodes[0] / "run/step-1").rename(nodes[0] / "run/final")
    nodes[0].wait("run", archived=True)
    assert archive.files("run/final") == saved


def test_rank_0_decides_for_all(new_job, archive):
    nodes = new_job(2, keep=2, mirror_every=3)
    nodes[1].kill()
    nodes[1].mount(keep=1, mirror_every=1)
    saved = save_settled(nodes, [1, 2, 3, 4, 5])
    assert archive.names("run") == steps(3)
    for node in nodes:
        eventually(lambda node=node: listing(node / "run") == steps(3, 4, 5), "skips are dropped")
        assert [row["part"] for row in node.ls("run")] == [False, True, True]
        assert node.row("run/step-3")["local_bytes"] < 64 * KIB
        assert node.latest("run").name == "step-3"
    assert "dropped run/step-2: rank 0 has" in nodes[1].log()

    nodes[1].do("mirror", "run/step-4", "--timeout", 60)
    assert archive.files("run/step-4") == saved[4]
    nodes[1].wait("run", archived=True)
    assert archive.files("run/step-5") == saved[5]


@pytest.mark.parametrize("restart", ["daemons stay", "daemons killed", "ranks swapped"])
def test_a_restart_on_the_same_nodes_resumes_from_the_newest(new_job, archive, restart):
    nodes = new_job(2, mirror_every=2)
    saved = save_settled(nodes, [1, 2, 3])
    write_files(nodes[1] / "run/step-4", dcp_parts(2, "interrupted")[1])
    assert archive.names("run") == steps(2)
    if restart == "daemons killed":
        for node in nodes:
            node.kill()
            node.remount()
    if restart == "ranks swapped":
        nodes.reverse()

    assert join(nodes) == "step-3"
    for node in nodes:
        assert listing(node / "run") == steps(2, 3)
        assert read_files(node / "run/step-3") == saved[3]
    again = save_dcp(nodes, 4, seed="second attempt")
    nodes[0].wait("run", archived=True)
    assert archive.files("run/step-4") == again


@pytest.mark.parametrize("order", ["rank 0 first", "rank 0 last", "together"])
def test_unmounting_archives_the_newest_and_ends_the_job(new_job, archive, order):
    nodes = new_job(3, mirror_every=100)
    saved = save_dcp(nodes[:2], 1)
    if order == "together":
        together(lambda node: node.unmount(), nodes)
    else:
        for node in nodes if order == "rank 0 first" else nodes[::-1]:
            node.unmount()
    assert archive.files("run/step-1") == saved

    alone = nodes[0].remount(mirror_every=1)
    eventually(lambda: alone.status()["jobs"] == [], "the job is over")
    assert save_steps(alone, [2])[2] == archive.files("run/checkpoint-2")


def test_nodes_that_write_little_or_nothing(new_job, archive):
    nodes = new_job(4)
    parts = [trainer_files(1), {"rng_state_1.pth": torch_bytes(KIB)}, {"loader.json": b"{}"}, {}]
    saved = save_parts(nodes, "checkpoint-1", parts)
    settle(nodes)
    assert archive.files("run") == {f"checkpoint-1/{name}": data for name, data in saved.items()}
    assert all(read_files(node / "run/checkpoint-1") == saved for node in nodes)


def test_a_save_that_rank_0_has_no_part_in_is_archived(new_job, archive):
    nodes = new_job(2, mirror_every=100)
    saved = write_files(nodes[1] / "run", {"stage-1/ckpt_5.pt": torch_bytes()})
    settle(nodes)
    assert archive.files("run") == saved
    eventually(lambda: read_files(nodes[0] / "run") == saved, "rank 0 shows it")


def test_a_file_for_each_rank(new_job, archive):
    nodes = new_job(2)
    parts = [{f"model_step5_rank{rank}.pt": torch_bytes(seed=rank)} for rank in (0, 1)]
    saved = save_parts(nodes, "", parts)
    settle(nodes)
    assert all(read_files(node / "run") == saved for node in nodes)
    eventually(lambda: archive.files("run") == saved, "each is at its own path")


def test_pointers_appear_everywhere_with_their_checkpoint(new_job, new_node):
    nodes = new_job(2)
    parts = [
        {"mp_rank_00_model_states.pt": torch_bytes()},
        {"zero_pp_rank_1_mp_rank_00_optim_states.pt": torch_bytes(seed=1)},
    ]
    for step in 1, 2:
        save_parts(nodes, f"global_step{step}", parts)
        (nodes[0] / "run/latest").write_text(f"global_step{step}")
        settle(nodes)
        assert (nodes[1] / "run/latest").read_text() == f"global_step{step}"
    assert (new_node().mount() / "run/latest").read_text() == "global_step2"


def test_one_name_saved_again_and_again(new_job, archive):
    nodes = new_job(2)
    for generation in range(3):
        saved = save_parts(nodes, "last", dcp_parts(2, generation))
        settle(nodes)
        eventually(lambda saved=saved: archive.files("run/last") == saved, "it is in place")
        assert all(read_files(node / "run/last") == saved for node in nodes)


def test_one_node_adds_to_a_committed_checkpoint(new_job, archive):
    nodes = new_job(2)
    saved = save_settled(nodes, [1])[1]
    for rank in 1, 0:
        saved |= write_files(nodes[rank] / "run/step-1", {f"eval-{rank}.json": b"{}"})
        settle(nodes)
        assert archive.files("run/step-1") == saved
        assert all(read_files(node / "run/step-1") == saved for node in nodes)


@pytest.mark.parametrize("mirror_every", [1, 2])
def test_rotation_on_rank_0_frees_every_part(new_job, new_node, archive, mirror_every):
    nodes = new_job(2, keep=10, mirror_every=mirror_every)
    save_settled(nodes, [1, 2, 3, 4])
    for step in 1, 2, 3:
        shutil.rmtree(nodes[0] / f"run/step-{step}")
    settle(nodes)
    eventually(lambda: listing(nodes[1] / "run") == steps(4), "the other node has followed")
    eventually(lambda: du(nodes[1].cache / "held") < 2 * 256 * KIB, "its space is free")
    assert archive.names("run") == seen_by_a_new_node(new_node) == steps(4)

    nodes[0].do("undelete", "run/step-2")
    settle(nodes)
    assert listing(nodes[1] / "run") == steps(2, 4)


def test_two_nodes_writing_the_same_path_lose_nothing(new_job, archive):
    nodes = new_job(3)
    parts = dcp_parts(3, 0)
    theirs = noise(5000, "rank 2")
    for rank, part in enumerate(parts):
        part["same.json"] = b'{"step": 1}'
        part["state.bin"] = theirs if rank == 2 else noise(4000)
    save_parts(nodes, "step-1", parts)
    settle(nodes)
    saved = union(reversed(parts))
    assert all(read_files(node / "run/step-1") == saved for node in nodes)
    assert archive.files("run/step-1") == saved
    (key,) = archive.keys_of_size(len(theirs))
    assert archive.read(key) == theirs and key in nodes[0].log()
    assert len(archive.keys_of_size(4000)) == 1
    assert all(node.status()["conflicts"] == ["run/step-1"] for node in nodes)

    save_settled(nodes, [2])
    shutil.rmtree(nodes[0] / "run/step-1")
    settle(nodes)
    assert nodes[0].status()["conflicts"] == []
    nodes[0].do("undelete", "run/step-1")
    assert read_files(nodes[0] / "run/step-1") == saved


@pytest.mark.parametrize(
    "part",
    [
        *dcp_parts(2, 0),
        {
            "__1_0.distcp": noise(KIB),
            "__1.metadata": dcp_parts(1, 0, 0)[0][".metadata"][:2] + b"].",
        },
        {"zero_pp_rank_1_mp_rank_00_optim_states.pt": torch_bytes()},
    ],
    ids=["dcp rank 0", "dcp rank 1", "dcp without collectives", "deepspeed"],
)
def test_without_join_a_part_never_commits(mount, archive, part):
    write_files(mount / "run/step-1", part)
    mount.await_state("run/step-1", "torn")
    result = mount.do("wait", "run", "--archived", check=False)
    assert result.returncode == 1 and "run `ckptfs join` on each" in result.stderr
    assert archive.keys("run") == []
    assert "run `ckptfs join` on each" in mount.log()


def test_a_single_nodes_newest_is_where_a_larger_job_starts(new_node):
    nodes = [new_node().mount(mirror_every=100) for _ in range(2)]
    saved = save_steps(nodes[1], [1, 2])
    assert join(nodes) == "checkpoint-2"
    assert read_files(nodes[0] / "run/checkpoint-2") == saved[2]


def test_join_times_out_naming_the_missing_ranks(new_node):
    first, second = new_node().mount(), new_node().mount()
    for node, rank, missing in (first, 0, "ranks 1, 2, 3"), (second, 2, "ranks 0, 1, 3"):
        result = join_as(node, rank, 4, "--timeout", 1)
        assert (result.returncode, result.stdout) == (1, "")
        assert f"timed out waiting for {missing} to join" in result.stderr
    assert first.status()["jobs"] == []


def test_a_join_that_fails_leaves_the_running_job_alone(new_job, new_node, archive):
    nodes = new_job(2)
    assert join_as(new_node().mount(), 0, 2, "--timeout", 0.5, job="mistake").returncode == 1
    assert save_settled(nodes, [1])[1] == archive.files("run/step-1")


@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_JOB_ID", "SLURM_JOB_NUM_NODES", "SLURM_NODEID"),
        ("TORCHELASTIC_RUN_ID", "GROUP_WORLD_SIZE", "GROUP_RANK"),
    ],
    ids=["slurm", "torchrun"],
)
def test_defaults_come_from_the_launcher(new_node, monkeypatch, names):
    for name in os.environ:
        if name.startswith(("SLURM_", "GROUP_", "PET_", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    nodes = [new_node().mount() for _ in range(2)]
    assert "give --nodes" in nodes[0].do("join", "run", check=False).stderr
    for rank, node in enumerate(nodes):
        node.env |= dict(zip(names, ["4711", "2", str(rank)], strict=True))
    assert together(lambda node: node.do("join", "run").stdout, nodes) == ["", ""]
    assert "4711 on /run: rank 1 of 2 nodes" in nodes[1].do("status").stdout

    refusal = nodes[0].do("join", "run", "--rank", 2, check=False)
    assert refusal.returncode == 2 and "from 0 to 1" in refusal.stderr
