"""Jobs in which some nodes run the last release without replicas, built from the history."""

import subprocess
import time

import pytest

from harness.checkpoints import read_files
from harness.jobs import join, join_as, peer_flags, peers_of, replicate, save_dcp, together
from harness.package import run, using
from harness.system import BUILD_DIR, REPOSITORY, eventually

pytestmark = [pytest.mark.long, pytest.mark.only_long, pytest.mark.parametrize("old", [0, 1])]

RELEASE = "2647f9c"


@pytest.fixture(scope="module")
def old_binary(tmp_path_factory):
    source = tmp_path_factory.mktemp("release")
    tar = subprocess.run(["git", "-C", REPOSITORY, "archive", RELEASE], capture_output=True)
    if tar.returncode != 0:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", source], input=tar.stdout, check=True)
    build = source / BUILD_DIR.name
    run("cmake", "-S", source, "-B", build, "-DBUILD_TESTING=OFF", "-DCMAKE_BUILD_TYPE=Debug")
    run("cmake", "--build", build, "--target", "ckptfs", "--parallel", 2)
    return build / "ckptfs"


def test_a_job_with_an_old_node_archives_instead(new_node, old_binary, archive, old):
    nodes = [new_node(), new_node()]
    nodes[1 - old].mount(mirror_every=100)
    with using(old_binary):
        nodes[old].mount(mirror_every=100)
    said = []
    join(nodes, peers=True, said=said)
    assert old == 0 or "too old for them on rank 1" in "".join(said)
    saved = save_dcp(nodes, 1)
    replicate(nodes[1 - old])
    assert archive.files("run/step-1") == saved


def test_an_old_replacement_loses_no_replica(new_job, old_binary, old):
    nodes = new_job(2, peers=True, mirror_every=100)
    saved = save_dcp(nodes, 1)
    replicate(nodes[0])
    with using(old_binary):
        nodes[old].replace()
    results = together(
        lambda rank: join_as(nodes[rank], rank, 2, *peer_flags(nodes[rank], 8), job="mixed"), [0, 1]
    )
    assert [result.returncode for result in results] == [1, 1]
    assert "upgrade" in results[1 - old].stderr
    nodes[old].replace()
    assert join(nodes, "upgraded", peers=True) == "step-1"
    assert read_files(nodes[old] / "run/step-1") == saved


def test_a_node_that_is_downgraded_leaves_the_save_unsafe(new_job, old_binary, old):
    nodes = new_job(2, peers=True, mirror_every=100)
    save_dcp(nodes, 1)
    replicate(nodes[0])
    nodes[old].kill()
    with using(old_binary):
        nodes[old].remount()
    new = nodes[1 - old]
    eventually(lambda: not peers_of(new)["trouble"] and new.row("run/step-1")["safety"] == "disk")
    served = peers_of(nodes[0])["requests_served"]
    time.sleep(1)
    assert peers_of(nodes[0])["requests_served"] - served < 200
    assert new.row("run/step-1")["safety"] == "disk"
