"""Saves that outlast a node without the archive."""

import os
import shutil
import signal
from contextlib import closing

import pytest

from harness.checkpoints import noise, read_files, torch_bytes, write_files
from harness.crashes import LoopDisk
from harness.jobs import (
    dcp_parts,
    join,
    join_as,
    peers_of,
    replicate,
    restart,
    save_dcp,
    save_parts,
    settle,
    together,
)
from harness.scenes import listing
from harness.system import KIB, MIB, eventually, throughout

RARELY = {"mirror_every": 100}
# No upload of a part ends within a test.
SLOW = {"max_bandwidth": "40K"}
LARGE = 5 * MIB


def replica_bytes(node):
    return node.status()["space"]["replica_bytes"]


def sets_of(node):
    return {save["path"]: save["safe"] for save in peers_of(node)["replicas"]["saves"]}


def held_file(node, data):
    (path,) = [p for p in (node.cache / "held").iterdir() if p.is_file() and p.read_bytes() == data]
    return path


def damage(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


def abandon(nodes):
    """For a test that ends with uploads that would take long."""
    for node in nodes:
        if node.pid:
            node.kill()


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_job_loses_a_node_and_no_save(new_job, lost):
    nodes = new_job(3, peers=True, **RARELY, **SLOW)
    for step in 1, 2:
        saved = save_dcp(nodes, step, size=LARGE)
        replicate(nodes[step])
    nodes[lost].replace()
    said = []
    assert join(nodes, "next", peers=True, said=said) == "step-2"
    assert said == []
    for node in nodes:
        assert listing(node / "run") == {"step-2"}
        assert read_files(node / "run/step-2") == saved
        assert node.transferred("downloaded") < MIB
    abandon(nodes)


def test_each_node_is_lost_in_turn_and_the_ranks_move(new_job):
    nodes = new_job(4, peers=True, **RARELY, **SLOW)
    saved = save_dcp(nodes, 1, size=LARGE)
    for turn in range(4):
        replicate(nodes[0])
        nodes[turn].replace()
        nodes = nodes[1:] + nodes[:1] if turn % 2 else nodes[::-1]
        assert join(nodes, f"job-{turn}", peers=True) == "step-1"
    assert all(read_files(node / "run/step-1") == saved for node in nodes)
    abandon(nodes)


def test_a_restart_waits_for_no_upload_and_fetches_no_replica_again(new_job):
    nodes = new_job(2, peers=True, **SLOW)
    saved = save_dcp(nodes, 1, size=LARGE)
    replicate(nodes[0])
    assert join(nodes, "next", peers=True) == "step-1"
    replicate(nodes[1])
    assert [peers_of(node)["replicas"]["received_bytes"] for node in nodes] == [0, 0]
    assert read_files(nodes[1] / "run/step-1") == saved
    abandon(nodes)


def test_due_uploads_are_finished_from_the_replicas(new_job, new_node):
    nodes = new_job(2, peers=True, **SLOW)
    saved = {}
    for step in 1, 2:
        saved[step] = save_dcp(nodes, step, size=LARGE)
        replicate(nodes[0])
    nodes[0].lose()
    nodes[1].kill()
    for node in nodes:
        node.remount(max_bandwidth=None)
    assert join(nodes, "next", peers=True) == "step-2"
    settle(nodes)
    reader = new_node().mount()
    assert {step: read_files(reader / f"run/step-{step}") for step in saved} == saved
    eventually(lambda: not any(map(replica_bytes, nodes)), "archived saves need no replicas")


@pytest.mark.parametrize("lost", [0, 1])
def test_the_best_checkpoint_outlasts_a_node_too(new_job, archive, lost):
    nodes = new_job(2, peers=True, **RARELY)
    best = save_dcp(nodes, 1)
    (nodes[0] / "run/best").symlink_to("step-1")
    for step in (2, 3):
        save_dcp(nodes, step)
    eventually(lambda: sets_of(nodes[1]) == {"run/step-1": True, "run/step-3": True})
    nodes[lost].replace()
    assert join(nodes, "next", peers=True) == "step-3"
    assert read_files(nodes[lost] / "run/step-1") == best
    settle(nodes)
    assert archive.files("run/step-1") == best


@pytest.mark.parametrize("alone", [False, True], ids=["with-a-new-node", "alone"])
def test_a_node_that_writes_nothing_is_a_standby(new_job, new_node, alone):
    trainer, standby = new_job(2, peers=True, **RARELY)
    for step in 1, 2:
        saved = write_files(trainer / "run", {f"step-{step}.pt": torch_bytes(LARGE, step)})
        replicate(trainer)
    trainer.lose()
    nodes = [standby] if alone else [trainer.remount(), standby]
    assert join(nodes, "next", peers=True) == "step-2.pt"
    assert read_files(nodes[0] / "run") == saved
    settle(nodes)
    assert read_files(new_node().mount() / "run") == saved


def test_pointers_links_and_modes_come_back_with_the_save(new_job):
    nodes = new_job(2, peers=True, **RARELY, **SLOW)
    (nodes[0] / "run/step-1/empty").mkdir(parents=True, mode=0o750)
    (nodes[0] / "run/step-1/link").symlink_to("__1_0.distcp")
    save_dcp(nodes, 1, size=LARGE)
    (nodes[0] / "run/step-1/__0_0.distcp").chmod(0o600)
    (nodes[1] / "run/latest").write_text("step-1")

    def describe(top):
        return {
            p.name: (p.lstat().st_mode, p.is_file() and p.stat().st_mtime_ns) for p in top.iterdir()
        }

    before = describe(nodes[1] / "run/step-1")
    replicate(nodes[1])
    nodes[0].replace()
    assert join(nodes, "next", peers=True) == "step-1"
    for node in nodes:
        assert describe(node / "run/step-1") == before
        assert (node / "run/latest").read_text() == "step-1"
    abandon(nodes)


def test_a_name_that_is_saved_again_resumes_from_its_newest_generation(new_job, new_node):
    nodes = new_job(2, peers=True)
    save_parts(nodes, "last", dcp_parts(2, 1, LARGE))
    settle(nodes)
    for node in nodes:
        node.kill()
        node.remount(**SLOW)
    saved = save_parts(nodes, "last", dcp_parts(2, 2, LARGE))
    replicate(nodes[0])
    nodes[1].replace()
    assert join(nodes, "next", peers=True) == "last"
    assert all(read_files(node / "run/last") == saved for node in nodes)
    for node in nodes:
        node.kill()
        node.remount(max_bandwidth=None)
    settle(nodes)
    assert read_files(new_node().mount() / "run/last") == saved


def test_a_slow_link_skips_saves_and_keeps_the_last_that_is_safe(new_node):
    nodes = [new_node().mount(keep=1, **RARELY) for _ in range(2)]
    join(nodes, peers=True, peer_bandwidth="1M")
    saved = save_dcp(nodes, 1, size=200 * KIB)
    replicate(nodes[0])
    for step in 2, 3, 4:
        save_dcp(nodes, step, size=60 * MIB if step == 2 else 200 * KIB)
        eventually(lambda step=step: f"run/step-{step}" in sets_of(nodes[0]))
    wanted = {"run/step-1": True, "run/step-2": False, "run/step-4": False}
    eventually(lambda: sets_of(nodes[0]) == wanted and listing(nodes[0] / "run") == {"step-4"})
    assert "step-4: waiting for the replica on rank" in replicate(nodes[1], 1, check=False).stderr

    nodes[1].replace()
    said = []
    assert join(nodes, "next", peers=True, said=said) == "step-1"
    assert "step-4 could not be committed: the part of rank 1 is lost" in "\n".join(said)
    assert read_files(nodes[1] / "run/step-1") == saved


@pytest.mark.parametrize(("replicas", "resumed"), [(1, "step-1"), (2, "step-2")])
def test_two_partners_are_lost(new_node, replicas, resumed):
    nodes = [new_node().mount(**RARELY) for _ in range(4)]
    join(nodes, peers=True, replicas=replicas)
    saved = {"step-1": save_dcp(nodes, 1)}
    nodes[0].wait("run", archived=True)
    saved["step-2"] = save_dcp(nodes, 2)
    replicate(nodes[0])
    together(lambda node: node.replace(), nodes[2:])
    said = []
    assert join(nodes, "next", peers=True, said=said) == resumed
    lost = "step-2 could not be committed: the part of ranks 2, 3 is lost"
    assert (lost in "\n".join(said)) == (replicas == 1)
    assert all(read_files(node / "run" / resumed) == saved[resumed] for node in nodes)


def test_a_damaged_replica_is_never_read_or_archived(new_job, new_node):
    nodes = new_job(2, peers=True, **RARELY)
    older = save_dcp(nodes, 1)
    nodes[0].wait("run", archived=True)
    shard = save_dcp(nodes, 2, size=LARGE)["__1_0.distcp"]
    replicate(nodes[0])
    nodes[1].replace()
    damage(held_file(nodes[0], shard), LARGE - 1)

    assert join(nodes, "next", peers=True) == "step-2"
    for node in nodes:
        with pytest.raises(OSError, match="Input/output error"):
            (node / "run/step-2/__1_0.distcp").read_bytes()
    assert "its replica on this disk is damaged" in nodes[0].log()
    assert join(nodes, "third", peers=True) == "step-1"
    assert read_files(nodes[1] / "run/step-1") == older
    assert listing(new_node().mount() / "run") == {"step-1"}


def test_a_replica_that_has_gone_is_fetched_again(new_job):
    nodes = new_job(2, peers=True, **RARELY)
    shard = save_dcp(nodes, 1, size=LARGE)["__0_0.distcp"]
    replicate(nodes[0])
    nodes[1].kill()
    held_file(nodes[1], shard).unlink()
    nodes[1].remount()
    replicate(nodes[0])
    assert held_file(nodes[1], shard)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_daemon_that_restarts_keeps_its_replicas(new_job, victim):
    nodes = new_job(2, peers=True, **RARELY)
    saved = save_dcp(nodes, 1, size=LARGE)
    replicate(nodes[0])
    restart(nodes[victim])
    replicate(nodes[1])
    assert peers_of(nodes[victim])["replicas"]["received_bytes"] == 0
    nodes[1 - victim].replace()
    assert join(nodes, "next", peers=True) == "step-1"
    assert read_files(nodes[0] / "run/step-1") == saved


def test_a_save_that_is_cut_short_displaces_no_replica(new_job):
    nodes = new_job(2, peers=True, **RARELY)

    def parts(step):
        return [{f"rank{rank}.pt": torch_bytes(100 * KIB, (step, rank))} for rank in range(2)]

    saved = save_parts(nodes, "step-1", parts(1))
    replicate(nodes[0])
    write_files(nodes[0] / "run/step-2", parts(2)[0])
    nodes[0].await_state("run/step-2")
    assert "step-2" in replicate(nodes[0], 1, check=False).stderr
    nodes[1].replace()
    assert join(nodes, "next", peers=True) == "step-1"
    assert read_files(nodes[1] / "run/step-1") == saved


def test_writing_to_a_save_in_place_leaves_its_replica_set_whole(new_job):
    nodes = new_job(2, peers=True, **RARELY)
    saved = save_dcp(nodes, 1, size=LARGE)
    replicate(nodes[0])
    nodes[1].lose()
    with (nodes[0] / "run/step-1/__0_0.distcp").open("r+b", buffering=0) as file:
        file.write(noise(KIB, "other"))
    nodes[1].remount()
    assert join(nodes, "next", peers=True) == "step-1"
    assert read_files(nodes[1] / "run/step-1") == saved


@pytest.mark.parametrize("older", [False, True], ids=["the-only-one", "to-go-back"])
def test_the_newest_save_is_removed(new_job, older):
    nodes = new_job(2, peers=True, **RARELY)
    saved = {}
    for step in (1, 2) if older else (2,):
        saved[f"step-{step}"] = save_dcp(nodes, step)
        replicate(nodes[0])
    shutil.rmtree(nodes[1] / "run/step-2")
    resumed = "step-1" if older else "step-2"
    eventually(lambda: sets_of(nodes[0]) == {f"run/{resumed}": True})
    nodes[0].replace()
    assert join(nodes, "next", peers=True) == resumed
    assert read_files(nodes[0] / "run" / resumed) == saved[resumed]


def test_nodes_that_come_back_bring_no_save_of_an_earlier_job(new_job, new_node):
    early = new_job(2, peers=True, **RARELY)
    save_dcp(early, 1)
    replicate(early[0])
    abandon(early)
    assert join([new_node().mount(), new_node().mount()], "others", peers=True) is None
    assert join([node.remount() for node in early], "back", peers=True) is None
    eventually(lambda: not any(map(replica_bytes, early)))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_join_without_peers_does_not_give_up_the_only_copy_of_a_save(new_job, lost):
    nodes = new_job(2, peers=True, **RARELY)
    saved = save_dcp(nodes, 1)
    replicate(nodes[0])
    nodes[lost].replace()
    for result in together(lambda rank: join_as(nodes[rank], rank, 2, job="plain"), range(2)):
        assert result.returncode == 1 and "to resume from it, join with --peers" in result.stderr
    said = []
    assert join(nodes, "next", peers=True, said=said) == "step-1"
    assert read_files(nodes[lost] / "run/step-1") == saved
    assert not [line for line in said if "could not be committed" in line]


def test_a_join_without_peers_archives_a_save_whose_nodes_are_all_there(new_job):
    nodes = new_job(2, peers=True, **RARELY)
    save_dcp(nodes, 1)
    replicate(nodes[0])
    assert join(nodes, "plain") == "step-1"


def test_ls_status_and_metrics_tell_the_three_kinds_of_safety(new_node):
    nodes = [new_node().mount(**RARELY) for _ in range(2)]
    join(nodes, peers=True)
    node = nodes[0]

    def shows(safety, at_risk, unreplicated):
        status = node.status()
        return (
            node.row("run/step-1").get("safety") == safety
            and status["safety"] == {"disk": 0, "replicated": 0, "archived": 0, safety: 1}
            and status["at_risk"]["checkpoints"] == at_risk
            and status["unreplicated"]["checkpoints"] == unreplicated
            and f'ckptfs_saves{{safety="{safety}"}} 1'
            in node.do("status", "", "--prometheus").stdout
            and f" {safety} " in node.do("ls", "run").stdout
        )

    save_dcp(nodes, 1, size=LARGE)
    replicate(node)
    eventually(lambda: shows("replicated", 1, 0))
    assert LARGE <= replica_bytes(node) <= node.status()["space"]["used_bytes"] - LARGE
    assert "would survive the loss of a node" in node.do("status").stdout

    os.kill(nodes[1].pid, signal.SIGSTOP)
    try:
        eventually(lambda: node.status()["unreplicated"]["checkpoints"] == 1)
        assert "on this disk only" in node.do("status").stdout
        assert "no word from rank 1" in replicate(node, 1, check=False).stderr
    finally:
        os.kill(nodes[1].pid, signal.SIGCONT)
    node.wait("run", archived=True)
    eventually(lambda: shows("archived", 0, 0) and replica_bytes(node) == 0)


@pytest.mark.parametrize("options", [{}, {"peers": True, "replicas": 0}], ids=["plain", "none"])
def test_without_replicas_only_the_archive_makes_a_save_safe(new_node, options):
    nodes = [new_node().mount(**RARELY) for _ in range(2)]
    join(nodes, **options)
    saved = save_dcp(nodes, 1)
    replicate(nodes[0])
    assert read_files(new_node().mount() / "run/step-1") == saved


def test_a_partner_without_room_says_so(new_node):
    nodes = [new_node().mount(**RARELY), new_node().mount(cache_size="8M", **RARELY)]
    join(nodes, peers=True)
    save_dcp(nodes, 1, size=LARGE)
    eventually(
        lambda: (
            "rank 1 (node1): its cache has no room" in replicate(nodes[0], 1, check=False).stderr
        )
    )
    assert nodes[0].row("run/step-1")["safety"] == "disk"


@pytest.fixture
def small_disk(scratch):
    with closing(LoopDisk(scratch, "140M")) as disk:
        yield disk.path


@pytest.mark.root
@pytest.mark.parametrize(("free", "size"), [(20, 30), (30, 40)], ids=["ahead", "as-it-grows"])
def test_replicas_give_way_to_a_save(small_disk, new_node, free, size):
    nodes = [new_node(), new_node()]
    nodes[1].cache = small_disk / "cache"
    join([node.mount(**RARELY) for node in nodes], peers=True)
    save_dcp(nodes, 1, size=20 * MIB)
    replicate(nodes[0])
    (small_disk / "other").write_bytes(bytes(shutil.disk_usage(small_disk).free - free * MIB))
    # The reserve is a quarter more than the last save.
    if free < 25:
        eventually(lambda: shutil.disk_usage(small_disk).free > size * MIB)
    else:
        throughout(lambda: replica_bytes(nodes[1]) >= 20 * MIB, 1)
    (nodes[1] / "run/step-2").mkdir()
    with (nodes[1] / "run/step-2/__1_0.distcp").open("wb", buffering=0) as file:
        for piece in range(size):
            file.write(noise(MIB, piece))
            eventually(lambda: shutil.disk_usage(small_disk).free > 2 * MIB, timeout=10)
    assert "space is short" in nodes[1].log()
    eventually(lambda: nodes[0].row("run/step-1")["safety"] == "disk")
    abandon(nodes)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--replicas", 2], "--replicas needs --peers"),
        (["--peer-bandwidth", "1G"], "--peer-bandwidth needs --peers"),
        (["--peers", "--replicas", 8], "not a whole number from 0 to 7"),
        (["--peers", "--peer-bandwidth", "fast"], "--peer-bandwidth"),
    ],
)
def test_bad_flags(mount, words, complaint):
    result = join_as(mount, 0, 2, *words)
    assert result.returncode == 2 and complaint in result.stderr
