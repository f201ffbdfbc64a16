"""Names, attributes and permissions behave as on a local disk."""

import ctypes
import errno
import os
import stat
import subprocess
import tempfile
import time

import pytest

pytestmark = pytest.mark.both_data_paths

AT_FDCWD = -100
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
NOBODY = 65534
# How long the kernel may answer from its own cache, and a little more.
KERNEL_CACHE = 1.1


def renameat2(old, new, flags):
    libc = ctypes.CDLL(None, use_errno=True)
    failed = libc.renameat2(AT_FDCWD, bytes(old), AT_FDCWD, bytes(new), flags)
    return ctypes.get_errno() if failed else 0


def errno_of(call, *args):
    with pytest.raises(OSError) as failure:
        call(*args)
    return failure.value.errno


def as_nobody(script, directory):
    ids = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    command = ["sh", "-c", f'cd "$0" && {script}', directory]
    return subprocess.run(command, capture_output=True, **ids).returncode == 0


def test_open_files_and_directories_follow_a_rename(mount):
    (mount / "a/inner").mkdir(parents=True)
    directory = os.open(mount / "a/inner", os.O_DIRECTORY)
    with open(mount / "a/inner/file", "wb", buffering=0) as file:
        file.write(b"one ")
        os.rename(mount / "a", mount / "b")
        os.rename("file", "moved", src_dir_fd=directory, dst_dir_fd=directory)
        file.write(b"two")
        os.fchmod(file.fileno(), 0o600)
    os.mkdir("new", dir_fd=directory)
    os.close(directory)
    assert sorted(os.listdir(mount / "b/inner")) == ["moved", "new"]
    assert (mount / "b/inner/moved").read_bytes() == b"one two"
    assert (mount / "b/inner/moved").stat().st_mode == 0o100600
    assert os.listdir(mount.path) == ["b"]


def test_rename_flags(mount):
    (mount / "file").write_text("file")
    (mount / "directory").mkdir()
    (mount / "directory/inner").write_text("inner")
    assert renameat2(mount / "file", mount / "directory/inner", RENAME_NOREPLACE) == errno.EEXIST
    assert renameat2(mount / "file", mount / "directory", RENAME_EXCHANGE) == 0
    assert (mount / "directory").read_text() == "file"
    assert (mount / "file/inner").read_text() == "inner"
    assert renameat2(mount / "directory", mount / "free", RENAME_NOREPLACE) == 0
    assert sorted(os.listdir(mount.path)) == ["file", "free"]


def test_hard_links_are_one_file_even_after_a_remount(mount):
    (mount / "a").write_text("one")
    os.link(mount / "a", mount / "b")
    mount.remount()
    assert os.path.samefile(mount / "a", mount / "b")
    assert (mount / "a").stat().st_nlink == 2
    with open(mount / "b", "a") as file:
        file.write(" two")
    assert (mount / "a").stat().st_size == 7
    os.unlink(mount / "b")
    assert ((mount / "a").read_text(), (mount / "a").stat().st_nlink) == ("one two", 1)


def test_symlinks_fifos_and_odd_names(mount):
    os.symlink("../nowhere", mount / "link")
    os.utime(mount / "link", ns=(1, 2), follow_symlinks=False)
    assert (os.readlink(mount / "link"), os.lstat(mount / "link").st_mtime_ns) == ("../nowhere", 2)

    os.mkfifo(mount / "fifo")
    fifo = os.open(mount / "fifo", os.O_RDWR)
    os.unlink(mount / "fifo")
    os.write(fifo, b"x")
    assert os.read(fifo, 1) == b"x" and stat.S_ISFIFO(os.fstat(fifo).st_mode)
    os.close(fifo)

    names = ["a b", "new\nline", "é", "-", "%2F", "x" * 255]
    for name in names:
        (mount / name).write_bytes(os.fsencode(name))
    assert sorted(os.listdir(mount.path)) == sorted([*names, "link"])
    assert all((mount / name).read_bytes() == os.fsencode(name) for name in names)
    assert errno_of(os.mkdir, mount / ("x" * 256)) == errno.ENAMETOOLONG
    assert errno_of(os.mkdir, mount / os.fsdecode(b"\xff")) == errno.EILSEQ


def test_a_long_listing_has_each_entry_once_with_its_type(mount):
    names = {f"entry-{number:0{number % 100}}" for number in range(1000)}
    for name in names:
        os.symlink("target", mount / name)
    with os.scandir(mount.path) as entries:
        found = [entry.name for entry in entries if entry.is_symlink()]
    assert sorted(found) == sorted(names)
    mount.kill()


def test_modes_times_and_xattrs_last(mount):
    (mount / "directory").mkdir()
    (mount / "file").write_text("text")
    for name in ("directory", "file"):
        path = mount / name
        os.setxattr(path, "user.kept", b"\0value")
        os.setxattr(path, "user.gone", b"")
        os.removexattr(path, "user.gone")
        assert errno_of(os.setxattr, path, "user.kept", b"", os.XATTR_CREATE) == errno.EEXIST
        assert errno_of(os.getxattr, path, "user.gone") == errno.ENODATA
        path.chmod(0o1751)
        os.utime(path, ns=(1_000_000_001, 1_700_000_000_123_456_789))
    mount.remount()
    for name in ("directory", "file"):
        status = (mount / name).stat()
        assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (
            0o1751,
            1_700_000_000_123_456_789,
        )
        assert os.listxattr(mount / name) == ["user.kept"]
        assert os.getxattr(mount / name, "user.kept") == b"\0value"
    os.utime(mount / "file")
    assert abs((mount / "file").stat().st_mtime - time.time()) < 60


def test_reserved_xattrs_and_acls_are_refused(mount):
    (mount / "file").touch()
    for name in ("user.ckptfs.control", "user.ckptfs.tier"):
        assert errno_of(os.setxattr, mount / "file", name, b"x") in (errno.EPERM, errno.EACCES)
    assert errno_of(os.getxattr, mount / "file", "system.posix_acl_access") == errno.EOPNOTSUPP


def test_the_callers_umask_applies(mount):
    subprocess.run(
        "umask 0; touch a; mkdir b; umask 077; touch c", shell=True, cwd=mount.path, check=True
    )
    assert [stat.S_IMODE((mount / name).stat().st_mode) for name in "abc"] == [0o666, 0o777, 0o600]


def test_a_removed_directory_can_still_be_examined(mount):
    (mount / "directory").mkdir()
    fd = os.open(mount / "directory", os.O_DIRECTORY)
    (mount / "directory").rmdir()
    time.sleep(KERNEL_CACHE)
    status = os.fstat(fd)
    os.close(fd)
    assert stat.S_ISDIR(status.st_mode) and status.st_nlink == 0


def test_statfs_and_mount_flags(mount):
    space, disk = os.statvfs(mount.path), os.statvfs(mount.cache)
    assert space.f_blocks * space.f_frsize == disk.f_blocks * disk.f_frsize
    assert 0 < space.f_bavail <= space.f_blocks and space.f_namemax == 255
    assert space.f_flag & os.ST_NOSUID and space.f_flag & os.ST_NODEV
    assert not space.f_flag & os.ST_RDONLY


@pytest.mark.root
def test_other_users_are_kept_out_by_default(mount):
    assert as_nobody("ls", mount.directory)
    assert not as_nobody("ls", mount.path)


@pytest.mark.root
def test_allow_other_enforces_modes_and_gives_files_to_their_makers(node):
    mount = node.mount(allow_other=True)
    mount.path.chmod(0o1777)
    (mount / "private").write_text("secret")
    (mount / "private").chmod(0o600)
    (mount / "team").mkdir()
    os.chown(mount / "team", -1, 1234)
    (mount / "team").chmod(0o2777)

    assert as_nobody("echo x > file && mkdir dir && ln -s x link && touch team/file", mount.path)
    for name in ("file", "dir", "link"):
        assert (os.lstat(mount / name).st_uid, os.lstat(mount / name).st_gid) == (NOBODY, NOBODY)
    assert (mount / "team/file").stat().st_gid == 1234
    for forbidden in ("cat private", "echo >> private", "rm -f private", "chown 0 file"):
        assert not as_nobody(forbidden, mount.path), forbidden

    (mount / "private").chmod(0o4777)
    assert as_nobody("echo >> private", mount.path)
    time.sleep(KERNEL_CACHE)
    assert stat.S_IMODE((mount / "private").stat().st_mode) == 0o777


@pytest.mark.both_data_paths
def test_a_file_made_without_a_name_can_be_linked_in(mount, archive):
    (mount / "run").mkdir()
    try:
        fd = os.open(mount / "run", os.O_TMPFILE | os.O_RDWR, 0o640)
    except OSError as error:
        assert error.errno == errno.EOPNOTSUPP
        pytest.skip("O_TMPFILE needs Linux 6.1 and libfuse 3.14")
    with open(fd, "r+b", buffering=0) as file, tempfile.TemporaryFile(dir=mount / "run") as other:
        file.write(b"before ")
        other.write(b"never named")
        assert os.fstat(fd).st_nlink == 0 and os.listdir(mount / "run") == []
        directory = os.open(mount / "run", os.O_RDONLY)
        os.link(f"/proc/self/fd/{fd}", "log.txt", dst_dir_fd=directory)
        os.close(directory)
        mount.wait()
        file.write(b"and after")
        assert os.fstat(fd).st_nlink == 1
    mount.wait()
    assert archive.files("run") == {"log.txt": b"before and after"}
    assert (mount.replace() / "run/log.txt").stat().st_mode & 0o777 == 0o640
