"""Jobs whose nodes are slow, cut off or lost."""

import json
import pickle
import re
import shutil
import struct
from contextlib import ExitStack

import pytest

from harness.checkpoints import read_files, torch_bytes, write_files
from harness.clock import Clock
from harness.jobs import (
    awaited,
    dcp_parts,
    join,
    save_dcp,
    save_parts,
    save_settled,
    settle,
    steps,
)
from harness.node import flags
from harness.s3_proxy import Proxy, s3_error
from harness.scenes import listing, seen_by_a_new_node
from harness.system import MIB, eventually

pytestmark = pytest.mark.s3


class Link:
    """A node's way to the archive. It fails the requests whose line matches `blocked`."""

    blocked = None

    def __call__(self, request):
        if self.blocked is not None and re.match(self.blocked, f"{request.command} {request.path}"):
            return s3_error(503, "SlowDown")
        return request.forward()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def faulty_job(cleanup, new_node, archive):
    """Makes joined nodes, each with a `link`."""

    def make(count, **options):
        nodes = [new_node() for _ in range(count)]
        for node in nodes:
            node.link = Link()
            proxy = cleanup.enter_context(Proxy(archive.server.port, node.link))
            node.fixed_options = {"endpoint": proxy.endpoint, "archive_timeout": 1}
            node.mount(**options)
        assert join(nodes) is None
        return nodes

    return make


def await_key(archive, key):
    eventually(lambda: key in archive.all_keys(), f"{key} is uploaded")


def await_why(node, text):
    eventually(lambda: text in awaited(node), f"the node is waiting for {text}")


def only_upload_is_awaited(node, whose):
    """The others' parts are archived and confirmed."""
    eventually(lambda: awaited(node).endswith(f": waiting for the upload of {whose}"), whose)


def test_nothing_shows_while_a_shard_is_late(faulty_job, new_node, archive):
    """Field case 21."""
    nodes = faulty_job(2)
    observer = new_node().mount(read_only=True)
    save_settled(nodes, [1])
    nodes[1].link.blocked = "PUT .*step-2/__1_0.distcp"
    saved = save_dcp(nodes, 2)
    await_key(archive, "run/step-2/.metadata")
    for node in nodes:
        await_why(node, "run/step-2: waiting for the upload of rank 1 (node1)")
    assert seen_by_a_new_node(new_node) == steps(1)
    assert nodes[0].latest("run").name == observer.latest("run").name == "step-1"

    nodes[1].link.blocked = None
    eventually(lambda: listing(observer / "run") == steps(1, 2), "a reader sees it", timeout=60)
    assert read_files(observer / "run/step-2") == saved


def test_a_node_that_is_cut_off_holds_up_commits_and_loses_nothing(faulty_job, new_node, archive):
    nodes = faulty_job(3, keep=1)
    saved = save_settled(nodes, [1])
    nodes[2].link.blocked = ""
    saved |= {step: save_dcp(nodes, step) for step in (2, 3)}
    shutil.rmtree(nodes[0] / "run/step-1")
    await_why(nodes[0], "run/step-3: waiting for an answer from rank 2 (node2)")
    assert "rank 2 (node2)" in nodes[0].do("status").stdout
    refusal = nodes[0].do("wait", "run", "--timeout", 0.5, check=False)
    assert refusal.returncode == 1 and "rank 2 (node2)" in refusal.stderr
    assert seen_by_a_new_node(new_node) == steps(1)

    nodes[2].link.blocked = None
    settle(nodes)
    assert archive.names("run") == steps(2, 3)
    assert all(archive.files(f"run/step-{step}") == saved[step] for step in (2, 3))


@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_all_agree_when_a_node_is_lost_around_its_upload(faulty_job, archive, moment, lost):
    nodes = faulty_job(2)
    victim, survivor = nodes[lost], nodes[1 - lost]
    saved = save_settled(nodes, [1])
    if moment == "after":
        survivor.link.blocked = f"PUT .*step-2/__{1 - lost}_0.distcp"
    else:
        victim.link.blocked = "" if moment == "before" else f"PUT .*step-2/__{lost}_0.distcp"
    saved[2] = save_dcp(nodes, 2)
    if moment == "before":
        victim.await_state("run/step-2")
    else:
        slow = 1 - lost if moment == "after" else lost
        only_upload_is_awaited(nodes[0], f"rank {slow} (node{slow})")
    victim.lose()
    victim.link.blocked = survivor.link.blocked = None
    victim.remount()

    newest = 2 if moment == "after" else 1
    assert join(nodes) == f"step-{newest}"
    for node in nodes:
        assert listing(node / "run") == steps(*range(1, newest + 1))
        assert read_files(node / f"run/step-{newest}") == saved[newest]
    eventually(lambda: archive.names("run") == listing(survivor / "run"), "no part is left over")


def test_attempts_never_mix_and_a_returning_node_overwrites_nothing(faulty_job, new_node, archive):
    old = faulty_job(2)
    save_settled(old, [1])
    old[0].link.blocked = "PUT .*step-2/__0_0.distcp"
    save_dcp(old, 2, seed="first attempt")
    only_upload_is_awaited(old[0], "rank 0 (node0)")
    old[0].link.blocked = ""
    first = save_dcp(old, 3, seed="first attempt")

    new = [old[1], new_node().mount()]
    assert join(new) == "step-1"
    saved = save_settled(new, [2, 3])
    old[0].link.blocked = None
    eventually(lambda: listing(old[0] / "run") == steps(1, 2, 3) and not old[0].status()["jobs"])
    old[0].wait()
    for step, files in saved.items():
        assert archive.files(f"run/step-{step}") == files
        eventually(lambda s=step: old[0].tiers("run")[f"step-{s}"] == "archive", "it has followed")
    assert read_files(old[0] / "run/step-3") == saved[3]
    assert old[0].status()["conflicts"] == []
    set_aside = [path.read_bytes() for path in old[0].cache.glob("held/torn-*/step-3/*.distcp")]
    assert set_aside == [first["__0_0.distcp"]]


def test_two_saves_of_one_name_never_mix(faulty_job, archive):
    nodes = faulty_job(3)
    nodes[2].link.blocked = ""
    save_parts(nodes, "last", dcp_parts(3, "first"))
    eventually(lambda: awaited(nodes[0]).endswith("an answer from rank 2 (node2)"), "two are in")
    nodes[0].link.blocked = nodes[1].link.blocked = ""
    second = save_parts(nodes, "last", dcp_parts(3, "second"))
    for node in reversed(nodes):
        node.await_state("run/last")
    for node in reversed(nodes):
        node.link.blocked = None
    settle(nodes)
    eventually(lambda: archive.files("run/last") == second, "the second is in place")
    assert nodes[0].log().count("committed run/") == 1


def test_a_name_that_one_node_did_not_save_again_keeps_its_last_version(new_job, archive):
    nodes = new_job(2)
    saved = save_parts(nodes, "last", dcp_parts(2, "first"))
    settle(nodes)
    write_files(nodes[0] / "run/last", dcp_parts(2, "second")[0])
    await_why(nodes[0], "the files of rank 1 are still the previous save's")
    join(nodes)
    assert all(read_files(node / "run/last") == saved for node in nodes)
    eventually(lambda: archive.keys_of_size(len(saved[".metadata"])) == ["run/last/.metadata"])


@pytest.mark.parametrize("fault", ["absent", "short", "no marker"])
def test_a_save_that_is_torn_across_nodes_displaces_nothing(new_job, archive, fault):
    nodes = new_job(2, mirror_every=100)
    saved = save_settled(nodes, [1])
    parts = dcp_parts(2, "torn")
    if fault == "no marker":
        del parts[0][".metadata"]
    else:
        parts[1] = {} if fault == "absent" else {"__1_0.distcp": b"cut short"}
    save_parts(nodes, "step-2", parts)
    assert join(nodes) == "step-1"
    assert all(listing(node / "run") == steps(1) for node in nodes)
    assert archive.files("run") == {f"step-1/{name}": data for name, data in saved[1].items()}


def test_a_usual_writer_that_skips_a_save_tears_it_in_any_format(new_job, archive):
    nodes = new_job(2)
    parts = [{f"shard{rank}.pt": torch_bytes(seed=rank)} for rank in (0, 1)]
    save_parts(nodes, "step-1", parts)
    settle(nodes)
    write_files(nodes[0] / "run/step-2", parts[0])
    await_why(nodes[0], "run/step-2: waiting for an answer from rank 1")
    save_parts(nodes, "step-3", parts)
    settle(nodes)
    assert archive.names("run") == listing(nodes[0] / "run") == steps(1, 3)
    assert "the part of rank 1 (node1) is lost" in nodes[0].row("run/step-2")["why"]


def test_the_job_outlives_its_daemons(faulty_job, archive):
    nodes = faulty_job(2)
    nodes[1].link.blocked = "PUT .*step-1/__1_0.distcp"
    saved = save_dcp(nodes, 1)
    only_upload_is_awaited(nodes[0], "rank 1 (node1)")
    for node in nodes:
        node.kill()
        node.link.blocked = None
        node.remount()
    settle(nodes)
    assert archive.files("run/step-1") == saved
    assert save_settled(nodes, [2])[2] == read_files(nodes[1] / "run/step-2")


def test_rank_0_shows_again_what_its_rotation_hid(faulty_job):
    nodes = faulty_job(2)
    saved = save_settled(nodes, [1])
    nodes[1].link.blocked = ""
    save_dcp(nodes, 2)
    shutil.rmtree(nodes[0] / "run/step-1")
    nodes[1].lose()
    nodes[1].link.blocked = None
    nodes[1].remount()
    assert join(nodes) == "step-1"
    assert read_files(nodes[0] / "run/step-1") == saved[1]


def test_gc_purges_the_parts_of_a_job_that_died(faulty_job, new_node, archive):
    nodes = faulty_job(2)
    saved = save_settled(nodes, [1])
    nodes[1].link.blocked = "PUT .*step-2/__1_0.distcp"
    save_dcp(nodes, 2)
    only_upload_is_awaited(nodes[0], "rank 1 (node1)")
    for node in nodes:
        node.lose()
    left = archive.all_keys()

    collector = new_node()
    clock = Clock(collector)

    def purged():
        result = collector.run("gc", archive.url, *flags(archive.options), "--apply", "--json")
        return {item["path"] for item in json.loads(result.stdout)["items"] if item["purge"]}

    assert purged() == set() and archive.all_keys() == left
    clock.advance(days=8)
    assert purged() == {"run/step-2"}
    assert archive.files("run") == {f"step-1/{name}": data for name, data in saved[1].items()}
    assert [key for key in archive.all_keys() if "/rounds/" in key] == []
    assert join([new_node().mount()]) == "step-1"


def test_a_survivor_goes_on_alone(new_job, archive):
    survivor, lost = new_job(2)
    save_settled([survivor, lost], [1])
    lost.lose()
    assert survivor.do("join", "run", "--nodes", 1).stdout == f"{survivor.path}/run/step-1\n"
    assert save_settled([survivor], [2])[2] == archive.files("run/step-2")


def test_metadata_too_large_to_parse_still_names_what_is_missing(new_job):
    nodes = new_job(2)
    parts = dcp_parts(3, 0)[:2]
    padding = pickle.BINBYTES + struct.pack("<I", 33 * MIB) + bytes(33 * MIB) + pickle.APPEND
    listed = parts[0][".metadata"]
    parts[0][".metadata"] = listed[:3] + padding + listed[3:]
    save_parts(nodes, "step-1", parts)
    await_why(nodes[0], "no node has step-1/__2_0.distcp, which .metadata lists")


def test_a_save_that_is_still_settling_is_the_one_to_resume_from(node):
    node.mount(mirror_every=100, settle=1)
    save_dcp([node], 1)
    assert join([node]) == "step-1"


@pytest.mark.parametrize("leaving", [0, 1])
def test_an_unmount_gives_up_a_save_that_wait_found_cut_short(new_job, archive, leaving):
    nodes = new_job(2, peers=True, mirror_every=100)
    saved = save_settled(nodes, [1])
    write_files(nodes[1] / "run/step-2", dcp_parts(2, 2)[1])
    assert "step-2" in nodes[leaving].do("wait", "run", "--archived", check=False).stderr
    nodes[leaving].unmount()
    assert archive.files("run/step-1") == saved[1]
