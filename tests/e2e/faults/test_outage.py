"""The S3 server goes away and comes back."""

import pytest

from harness.archives import S3Archive
from harness.checkpoints import read_files
from harness.scenes import (
    assert_eio,
    checkpoints,
    listing,
    save_sealed,
    save_steps,
    tiers_by_step,
)
from harness.system import eventually

pytestmark = pytest.mark.minio


@pytest.fixture
def archive(own_s3_server):
    return S3Archive(own_s3_server)


def test_saves_go_on_and_the_backlog_drains_afterwards(node, archive):
    saved = save_steps(node.mount(keep=1, archive_timeout=2), [1])
    with open(node / "run/train.log", "ab", buffering=0) as log:
        archive.server.stop()
        for step in (2, 3, 4):
            saved[step] = save_sealed(node, step)
            log.write(b"step %d\n" % step)
        assert node.latest("run") == node / "run/checkpoint-4"
        assert eventually(lambda: node.status()["last_error"])["message"]
        assert node.status()["backlog"]["items"] >= 3
        result = node.do("wait", "run", "--timeout", 1, check=False)
        assert result.returncode == 1
        assert "checkpoint-4" in result.stdout + result.stderr

        archive.server.start()
        log.write(b"done\n")
    node.wait("run")
    assert tiers_by_step(node) == {1: "archive", 2: "archive", 3: "archive", 4: "both"}
    for step, files in saved.items():
        assert archive.files(f"run/checkpoint-{step}") == files
    assert archive.read("run/train.log") == b"step 2\nstep 3\nstep 4\ndone\n"


def test_what_only_the_archive_has_gives_eio_never_an_empty_listing(node, archive):
    saved = save_steps(node.mount(archive_timeout=1), [1])
    assert listing(node.replace().path) == {"run"}
    archive.server.stop()
    assert_eio(lambda: listing(node / "run"))
    assert_eio((node / "run/checkpoint-1").stat)
    assert node.do("latest", "run", check=False).returncode == 1

    archive.server.start()
    assert listing(node / "run") == checkpoints(1)
    archive.server.stop()
    assert_eio((node / "run/checkpoint-1/model.safetensors").read_bytes)
    archive.server.start()
    assert read_files(node / "run/checkpoint-1") == saved[1]


def test_a_warm_cache_mounts_during_an_outage(node, archive):
    saved = save_steps(node.mount(archive_timeout=1), [1])
    node.kill()
    archive.server.stop()
    assert read_files(node.remount() / "run/checkpoint-1") == saved[1]
    files = save_sealed(node, 2)
    archive.server.start()
    node.wait("run")
    assert archive.files("run/checkpoint-2") == files
