"""fio's verify mode: on what it has just written, and again on what comes back from the archive."""

import json
import os
import shutil
import subprocess

import pytest

from harness.system import MIB

pytestmark = [
    pytest.mark.both_data_paths,
    pytest.mark.skipif(not shutil.which("fio"), reason="needs fio"),
]

SIZE = 6 * MIB
JOBS = {
    "sync": ["--ioengine=sync", "--bsrange=1k-256k"],
    "direct": ["--ioengine=psync", "--direct=1", "--bs=64k"],
    "mmap": ["--ioengine=mmap", "--bs=16k"],
}


def fio(directory, scratch, *options):
    """Returns how many bytes each job has read and checked."""
    jobs = [word for name, words in JOBS.items() for word in (f"--name={name}", *words)]
    shared = ["--rw=randwrite", f"--size={SIZE}", "--verify=crc32c", "--verify_fatal=1", "--thread"]
    result = subprocess.run(
        ["fio", "--output-format=json", f"--directory={directory}", *shared, *options, *jobs],
        cwd=scratch,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr + result.stdout[:2000]
    return [job["read"]["io_bytes"] for job in json.loads(result.stdout)["jobs"]]


def test_fio_verifies_before_and_after_eviction(mount, scratch):
    (data := mount / "data").mkdir()
    assert fio(data, scratch) == [SIZE] * len(JOBS)
    mount.do("evict", "data")
    assert {os.getxattr(path, "user.ckptfs.tier") for path in data.iterdir()} == {b"archive"}
    assert fio(data, scratch, "--verify_only") == [SIZE] * len(JOBS)
    assert mount.transferred("downloaded") >= SIZE * len(JOBS)
