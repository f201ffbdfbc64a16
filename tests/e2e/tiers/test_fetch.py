"""Reading what only the archive has, and what happens when that is damaged."""

import mmap
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import noise, read_files, write_files
from harness.s3_proxy import Proxy, Request
from harness.scenes import BLOCK, OVERHEAD, assert_eio, du, save_steps
from harness.system import KIB, MIB, eventually

WEIGHTS = "run/checkpoint-1/model.safetensors"
READ_UNTIL_SIGUSR1 = """
import signal, sys
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
open(sys.argv[1], "rb").read()
"""


def archived_weights(node, size):
    """Leaves `node` as a replacement that has fetched nothing."""
    weights = save_steps(node, [1], size)[1]["model.safetensors"]
    node.replace()
    return weights


@pytest.mark.both_archives
def test_a_small_read_fetches_a_small_part(mount):
    weights = archived_weights(mount, 24 * BLOCK)
    offset = 10 * BLOCK + 12345
    with open(mount / WEIGHTS, "rb", buffering=0) as file:
        assert os.pread(file.fileno(), 100, offset) == weights[offset : offset + 100]
    assert BLOCK <= mount.transferred("downloaded") < len(weights) / 2
    assert BLOCK <= du(mount / WEIGHTS) < len(weights) / 2


@pytest.mark.both_archives
@pytest.mark.both_data_paths
def test_any_range_reads_right_and_is_fetched_once(mount):
    weights = archived_weights(mount, 5 * BLOCK + 777)
    dice = random.Random(1)
    ranges = [(len(weights) - 10, 100), (len(weights), 1), (BLOCK - 1, 2), (BLOCK, 2 * BLOCK + 1)]
    ranges += [(dice.randrange(len(weights)), dice.randrange(MIB)) for _ in range(40)]
    with open(mount / WEIGHTS, "rb", buffering=0) as file:
        for offset, length in ranges:
            assert os.pread(file.fileno(), length, offset) == weights[offset : offset + length]
    assert (mount / WEIGHTS).read_bytes() == weights
    assert mount.transferred("downloaded") < len(weights) + OVERHEAD


@pytest.mark.both_data_paths
def test_a_mapping_fetches_what_it_touches(mount):
    weights = archived_weights(mount, 3 * BLOCK)
    with (
        open(mount / WEIGHTS, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping,
    ):
        assert mapping[-KIB:] == weights[-KIB:]
        assert mapping[:] == weights
        mapping[:4] = b"mine"
    assert (mount / WEIGHTS).read_bytes() == weights


@pytest.mark.both_archives
@pytest.mark.both_data_paths
def test_concurrent_readers_share_one_fetch(mount):
    weights = archived_weights(mount, 6 * BLOCK)

    def read_from(start):
        with open(mount / WEIGHTS, "rb") as file:
            file.seek(start)
            tail = file.read()
            file.seek(0)
            return file.read(start) + tail

    with ThreadPoolExecutor(8) as pool:
        for data in pool.map(read_from, [i // 2 * BLOCK for i in range(8)]):
            assert data == weights
    assert len(weights) <= mount.transferred("downloaded") < len(weights) + OVERHEAD


@pytest.mark.both_data_paths
def test_a_file_opens_again_while_its_first_reader_is_fetching_it(mount):
    weights = archived_weights(mount, 2 * BLOCK)
    with open(mount / WEIGHTS, "rb") as first:
        assert first.read(10) == weights[:10]
        mount.do("fetch", "run")
        assert (mount / WEIGHTS).read_bytes() == weights
        mount.do("evict", "run")
        assert (mount / WEIGHTS).read_bytes() == weights
        assert first.read() == weights[10:]


def test_fetched_data_outlives_a_remount(mount):
    weights = archived_weights(mount, 3 * BLOCK)
    (mount / WEIGHTS).read_bytes()
    assert (mount.remount() / WEIGHTS).read_bytes() == weights
    assert mount.transferred("downloaded") < OVERHEAD


def test_a_partly_fetched_file_reads_right_after_a_crash(mount):
    weights = archived_weights(mount, 12 * BLOCK)
    with open(mount / WEIGHTS, "rb", buffering=0) as file:
        os.pread(file.fileno(), 1, 5 * BLOCK)
    mount.kill()
    assert (mount.remount() / WEIGHTS).read_bytes() == weights


@pytest.mark.both_data_paths
def test_writing_into_an_archived_file_keeps_the_rest_of_it(mount, archive):
    weights = archived_weights(mount, 2 * BLOCK)
    with open(mount / WEIGHTS, "r+b") as file:
        file.seek(BLOCK)
        file.write(b"patch")
    expected = weights[:BLOCK] + b"patch" + weights[BLOCK + 5 :]
    assert (mount / WEIGHTS).read_bytes() == expected
    mount.wait("run")
    assert archive.read(WEIGHTS) == expected


DAMAGE = {
    "flipped bit": lambda archive: archive.flip_bit(WEIGHTS, BLOCK + 5),
    "cut short": lambda archive: archive.write(WEIGHTS, archive.read(WEIGHTS)[:BLOCK]),
    "replaced": lambda archive: archive.write(WEIGHTS, noise(len(archive.read(WEIGHTS)))),
    "deleted": lambda archive: archive.delete(WEIGHTS),
}


@pytest.mark.both_archives
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_object_gives_eio_and_verify_names_it(node, archive, damage):
    saved = save_steps(node.mount(archive_timeout=3), [1, 2], 2 * BLOCK)
    node.do("verify", "run")
    node.do("evict", "run")
    DAMAGE[damage](archive)

    assert_eio((node / WEIGHTS).read_bytes)
    assert "model.safetensors" in node.status()["last_error"]["message"]
    result = node.do("verify", "run", check=False)
    assert result.returncode == 1
    assert WEIGHTS in result.stdout + result.stderr
    assert "checkpoint-2" not in result.stdout + result.stderr
    assert node.do("fetch", "run/checkpoint-1", check=False).returncode == 1
    assert read_files(node / "run/checkpoint-2") == saved[2]


def test_a_damaged_loose_file_gives_eio(node, archive):
    write_files(node.mount(archive_timeout=3) / "run", {"train.log": noise(MIB)})
    node.wait()
    node.replace()
    archive.flip_bit("run/train.log", 1000)
    assert_eio((node / "run/train.log").read_bytes)


def test_verify_finds_damage_on_the_local_disk(mount):
    save_steps(mount, [1])
    with open(mount.cache / "tree" / WEIGHTS, "r+b") as backing:
        before = os.fstat(backing.fileno())
        os.pwrite(backing.fileno(), b"rot", 1000)
        os.utime(backing.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
    result = mount.do("verify", "run", check=False)
    assert result.returncode == 1
    assert WEIGHTS in result.stdout + result.stderr


@pytest.mark.s3
@pytest.mark.minio
def test_a_handled_signal_ends_a_read_from_a_dead_archive(mount, archive):
    if [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]] < [6, 6]:
        pytest.skip("before Linux 6.6, stubs are read through the page cache")
    archived_weights(mount, BLOCK)
    with Proxy(archive.server.port, Request.forward) as proxy:
        (mount.replace(endpoint=proxy.endpoint, archive_timeout="1h") / WEIGHTS).stat()
        asked = []
        proxy.rule = lambda request: asked.append(request.path.endswith(WEIGHTS))
        command = [sys.executable, "-c", READ_UNTIL_SIGUSR1, mount / WEIGHTS]
        with subprocess.Popen(command) as reader:
            try:
                eventually(lambda: any(asked), "the read reaches the archive")
                reader.send_signal(signal.SIGUSR1)
                assert reader.wait(timeout=30) == 7
            finally:
                proxy.rule = Request.forward
        mount.unmount()
