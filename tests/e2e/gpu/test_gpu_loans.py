"""Descriptors lent by the daemon, and the GPU library on a mount with a fake device."""

import errno
import fcntl
import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness.checkpoints import noise
from harness.gpu import FAKE_CUDA, GPU_READ, HOST, Borrower, gpu_read
from harness.scenes import BLOCK, save_steps
from harness.system import KIB, MIB

WEIGHTS = "run/checkpoint-1/model.safetensors"
ALICE, BOB = 61001, 61002


def save_weights(node, size=MIB + 77):
    return save_steps(node, [1], size)[1]["model.safetensors"]


@pytest.fixture
def opened():
    with ExitStack() as descriptors:

        def open_until_the_end(path, flags=os.O_RDONLY):
            descriptors.callback(os.close, fd := os.open(path, flags))
            return fd

        yield open_until_the_end


def borrow(node, path, as_guest=False):
    with open(node / path, "rb") as file, Borrower(node.path, as_guest) as borrower:
        borrower.show(file.fileno())
        [fd] = borrower.received()
    return open(fd, "rb", buffering=0)


def refusal(node, fd):
    with Borrower(node.path) as borrower:
        with pytest.raises(OSError) as caught:
            borrower.show(fd)
        assert borrower.received() == []
    return caught.value.errno


@pytest.mark.both_data_paths
def test_cufile_reads_the_backing_file_with_unaligned_edges(mount, scratch):
    weights = save_weights(mount)
    for offset, length in (0, len(weights)), (4095, 2), (len(weights) - 5000, 5000):
        report = gpu_read(mount / WEIGHTS, scratch / "out", offset, length)
        assert report["bytes"] == weights[offset : offset + length]
        assert (report["borrowed"], report["cufile"]) == (1, length)


def test_a_lent_file_outlasts_eviction_removal_and_the_daemon(mount):
    weights = save_weights(mount)
    with borrow(mount, WEIGHTS) as lent:
        assert os.fstat(lent.fileno()).st_dev == mount.cache.stat().st_dev
        assert fcntl.fcntl(lent, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        mount.do("evict", "run")
        assert mount.tiers("run") == {"checkpoint-1": "archive"}
        assert os.pread(lent.fileno(), 2 * MIB, 0) == weights
        mount.do("rm", "run/checkpoint-1")
        mount.unmount()
        assert lent.read() == weights


def test_the_file_that_is_open_is_lent_whatever_has_its_name_now(mount, opened):
    weights = save_weights(mount)
    fd = opened(mount / WEIGHTS)
    mount.do("evict", "run")
    for change in (lambda: None), lambda: (mount / WEIGHTS).write_bytes(b"another"):
        change()
        with Borrower(mount.path) as borrower:
            borrower.show(fd)
            with open(borrower.received()[0], "rb") as lent:
                assert lent.read() == weights


def test_a_stub_is_not_lent_until_it_is_whole(mount, opened):
    weights = save_weights(mount, 8 * BLOCK)
    mount.replace()
    fd = opened(mount / WEIGHTS)
    assert refusal(mount, fd) == errno.ENODATA
    assert os.pread(fd, 10, 4 * BLOCK) == weights[4 * BLOCK :][:10]
    assert refusal(mount, fd) == errno.ENODATA
    mount.do("fetch", "run")
    with borrow(mount, WEIGHTS) as lent:
        assert lent.read() == weights


def test_only_a_readable_file_of_this_mount_is_proof(mount, new_node, scratch, opened):
    other = new_node().mount()
    for directory in mount.path, other.path, scratch:
        (directory / "file").write_bytes(b"secret")
    # A reader's open must not vouch for the others.
    opened(mount / "file")
    assert refusal(mount, opened(mount / "file", os.O_WRONLY)) == errno.EBADF
    assert refusal(mount, opened(mount / "file", os.O_PATH)) == errno.EBADF
    assert refusal(mount, opened(mount.path)) == errno.ENOTTY
    assert refusal(mount, opened(scratch / "file")) == errno.ENOTTY
    assert refusal(mount, opened(other / "file")) == errno.ENOKEY


def test_a_ticket_serves_once_and_a_writer_is_lent_no_more_than_reading(mount, opened):
    (mount / "file").write_bytes(b"bytes")
    fd = opened(mount / "file", os.O_RDWR)
    with Borrower(mount.path) as borrower:
        borrower.show(fd)
        with open(borrower.received()[0], "rb") as lent:
            assert fcntl.fcntl(lent, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        for ticket in borrower.ticket, b"", b"f" * 64:
            borrower.ticket = ticket
            with pytest.raises(OSError, match=os.strerror(errno.ENOKEY)):
                borrower.show(fd)


def test_a_waiting_borrower_does_not_hold_up_an_unmount(mount):
    with Borrower(mount.path) as borrower:
        mount.unmount()
        assert borrower.recv(1) == b""


@pytest.mark.both_archives
def test_an_archived_file_is_copied_as_it_is_fetched(mount, scratch):
    weights = save_weights(mount, 5 * BLOCK)
    mount.replace()
    part = gpu_read(mount / WEIGHTS, scratch / "out", 2 * BLOCK + 5 * MIB // 8, 100 * KIB)
    assert part["bytes"] == weights[2 * BLOCK + 5 * MIB // 8 :][: 100 * KIB]
    assert mount.transferred("downloaded") < len(weights)

    report = gpu_read(mount / WEIGHTS, scratch / "out")
    assert report["bytes"] == weights
    assert (report["borrowed"], report["buffered"]) == (0, len(weights))
    assert "being fetched" in report["why_not_borrowed"]
    mount.do("fetch", "run")
    assert gpu_read(mount / WEIGHTS, scratch / "out")["cufile"] == len(weights)


def test_a_damaged_object_is_an_error_and_never_zeros(mount, archive, scratch):
    save_weights(mount)
    mount.replace()
    archive.flip_bit(WEIGHTS, MIB // 2)
    for device in 0, HOST:
        report = gpu_read(mount / WEIGHTS, scratch / "out", device=device)
        assert report["errno"] == errno.EIO
        assert WEIGHTS in report["error"]


def test_a_file_is_read_through_the_mount_when_the_socket_is_out_of_reach(mount, scratch):
    (mount / "file").write_bytes(data := noise(100 * KIB))
    (socket := mount.cache / "control.sock").rename(aside := scratch / "aside")
    report = gpu_read(mount / "file", scratch / "out")
    aside.rename(socket)
    assert (report["bytes"], report["buffered"]) == (data, len(data))
    assert "cannot be reached" in report["why_not_borrowed"]


@pytest.mark.root
def test_another_user_borrows_what_it_can_open(node, scratch):
    weights = save_weights(node.mount(allow_other=True))
    os.chown(node / WEIGHTS, ALICE, ALICE)
    (node / WEIGHTS).chmod(0o600)
    # Other users may be unable to enter the build directory.
    program, cuda = (Path(shutil.copy(path, scratch)) for path in (GPU_READ, FAKE_CUDA))
    (output := scratch / "out").touch()
    output.chmod(0o666)

    def read_as(uid):
        ids = {"user": uid, "group": uid, "extra_groups": []}
        return gpu_read(node / WEIGHTS, output, program=program, cuda=cuda, cwd="/", **ids)

    report = read_as(ALICE)
    assert report["bytes"] == weights
    assert (report["borrowed"], report["cufile"]) == (1, len(weights))
    assert read_as(BOB)["errno"] == errno.EBADF


@pytest.mark.root
def test_a_guest_cannot_change_a_file_through_what_it_was_lent(node, scratch):
    weights = save_weights(node.mount(allow_other=True))
    with borrow(node, WEIGHTS, as_guest=True) as lent:
        fd = lent.fileno()
        for change in (
            lambda: os.open(f"/proc/self/fd/{fd}", os.O_WRONLY),
            lambda: os.removexattr(fd, "user.ckptfs.mark"),
            lambda: os.fchmod(fd, 0o777),
        ):
            with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
                change()
        node.do("evict", "run")
        assert lent.read() == weights
