"""What reading costs, in bytes and requests. Times are the benchmark's business."""

import json
import mmap
import os
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import pytest

from harness.checkpoints import noise, safetensors_bytes, write_files
from harness.s3_proxy import Proxy
from harness.scale import fetched_at_rest
from harness.scenes import BLOCK, OVERHEAD, TRICKLE, save_sealed
from harness.system import KIB, MIB, eventually

WEIGHTS = "run/checkpoint-1/model.safetensors"
# No two blocks are alike, since this length does not divide theirs.
PATTERN = noise(MIB + 1)


def archive_tensors(node, sizes):
    """Gives the file's bytes and the offsets between its tensors, and leaves a new node."""
    edges = [0, *accumulate(sizes)]
    tensors = {
        f"t{i}": {"dtype": "U8", "shape": [size], "data_offsets": edges[i : i + 2]}
        for i, size in enumerate(sizes)
    }
    header = json.dumps(tensors).encode()
    data = b"".join([struct.pack("<Q", len(header)), header, *[PATTERN] * (edges[-1] // MIB)])
    data = data[: 8 + len(header) + edges[-1]]
    write_files(node / "run/checkpoint-1", {"model.safetensors": data, "trainer_state.json": b"{}"})
    node.wait()
    node.replace()
    return data, [8 + len(header) + edge for edge in edges]


def touch(mapping, data, start, end):
    for at in range(start, end, 32 * KIB):
        assert mapping[at : min(at + 64, end)] == data[at : min(at + 64, end)]


def test_one_tensor_fetches_at_most_its_size_and_32_mib(mount):
    data, edges = archive_tensors(mount, [14 * MIB, 7 * MIB, 130 * MIB, 53 * MIB])
    for start, end in (edges[1:3], edges[2:4]):
        with (
            open(mount / WEIGHTS, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapping,
        ):
            touch(mapping, data, 0, edges[0])
            touch(mapping, data, start, end)
            assert end - start <= fetched_at_rest(mount) <= end - start + 32 * MIB
        mount.replace()


def test_four_threads_that_fault_far_apart_fetch_the_file_once(mount):
    data, _ = archive_tensors(mount, [24 * BLOCK])
    quarter = len(data) // 4
    with (
        open(mount / WEIGHTS, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
        memoryview(mapping) as view,
        ThreadPoolExecutor(4) as pool,
    ):
        # Unlike a slice, a checksum lets go of Python's lock while it faults.
        def digest(source, i):
            return zlib.crc32(source[i * quarter : (i + 1) * quarter])

        found = list(pool.map(digest, [view] * 4, range(4)))
        assert found == [digest(data, i) for i in range(4)]
        assert 4 * quarter <= fetched_at_rest(mount) < len(data) + OVERHEAD


def test_a_reader_that_skips_fetches_little_else(mount):
    data, _ = archive_tensors(mount, [36 * BLOCK])
    read = 0
    with open(mount / WEIGHTS, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for start in range(0, 36 * BLOCK, 12 * BLOCK):
            assert os.pread(file.fileno(), 5 * BLOCK, start) == data[start : start + 5 * BLOCK]
            read += 5 * BLOCK
        assert read < fetched_at_rest(mount) < 1.25 * read + 3 * BLOCK


def test_a_reader_that_opens_with_o_dsync_gets_nothing_ahead(mount):
    data, _ = archive_tensors(mount, [8 * BLOCK])
    with open(os.open(mount / WEIGHTS, os.O_RDONLY | os.O_DSYNC), "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        assert file.read(5 * BLOCK) == data[: 5 * BLOCK]
        assert fetched_at_rest(mount) < 5 * BLOCK + OVERHEAD


@pytest.mark.s3
@pytest.mark.minio
def test_the_first_block_of_a_read_comes_over_several_connections(mount, archive):
    data, _ = archive_tensors(mount, [2 * BLOCK])
    together = threading.Barrier(4, timeout=30)

    def hold_until_there_are_four(request):
        if request.command == "GET" and request.path.endswith(WEIGHTS):
            together.wait()
        return request.forward()

    with Proxy(archive.server.port, hold_until_there_are_four) as proxy:
        with open(mount.replace(endpoint=proxy.endpoint) / WEIGHTS, "rb", buffering=0) as file:
            assert file.read(100) == data[:100]
        assert not together.broken
        assert mount.transferred("downloaded") < BLOCK + OVERHEAD
        mount.unmount()


@pytest.mark.s3
@pytest.mark.minio
def test_a_read_whose_reply_is_late_is_sent_again_and_is_no_fault(mount, archive):
    data, _ = archive_tensors(mount, [2 * BLOCK])
    stalled = []

    def stall_one(request):
        if request.headers.get("range", "").startswith(f"bytes={BLOCK}-") and not stalled:
            stalled.append(request.headers["range"])
            return request.stall()
        return request.forward()

    with Proxy(archive.server.port, stall_one) as proxy:
        assert (mount.replace(endpoint=proxy.endpoint) / WEIGHTS).read_bytes() == data
        status = mount.status()
        assert stalled and status["transfer"]["retries"] == status["errors"] == 0
        mount.unmount()


def test_only_a_reader_that_takes_the_shards_in_turn_gets_the_next_one_started(mount):
    shard = safetensors_bytes(4 * BLOCK)
    names = [f"model-0000{i}-of-00004.safetensors" for i in range(1, 5)]
    write_files(mount / "run/checkpoint-1", dict.fromkeys(names, shard))
    write_files(mount / "run/checkpoint-1", {"trainer_state.json": b"{}"})
    mount.wait()

    def fetched_beyond(*indices):
        mount.replace()
        for index in indices:
            assert (mount / "run/checkpoint-1" / names[index]).read_bytes() == shard
        return fetched_at_rest(mount) - len(indices) * len(shard)

    assert fetched_beyond(0) < OVERHEAD
    assert fetched_beyond(1, 2) < OVERHEAD
    assert fetched_beyond(0, 1) <= len(shard) / 2 + OVERHEAD
    eventually(lambda: mount.transferred("downloaded") >= 2 * len(shard) + BLOCK)


def test_only_the_threads_of_a_large_upload_give_way(node):
    def niceness():
        values = []
        for thread in Path(f"/proc/{node.pid}/task").iterdir():
            with suppress(ProcessLookupError):
                values.append(os.getpriority(os.PRIO_PROCESS, int(thread.name)))
        return set(values)

    own = os.getpriority(os.PRIO_PROCESS, 0)
    save_sealed(node.mount(max_bandwidth=TRICKLE), 1, 5 * BLOCK)
    eventually(lambda: niceness() == {own, max(own, 10)}, "the upload is under way")
    node.kill()
    node.remount(max_bandwidth=None).wait()
    eventually(lambda: niceness() == {own}, "no thread stays behind")
