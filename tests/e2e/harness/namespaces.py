"""Mount namespaces for tests that run beside others."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.system import BUILD_DIR, REPOSITORY

USER = 65534
UNSHARE = ["unshare", "--mount", "--propagation", "private"]
# A new namespace has a copy of every mount, and each copy keeps its daemon from ending.
DROP_COPIES = """
umount --all --types fuse.ckptfs --lazy --no-canonicalize --no-mtab 2>/dev/null
exec "$@"
"""


def in_mount_namespace(*flags: str) -> list[str]:
    """The words to put before a command. `flags` go to unshare."""
    words = [*UNSHARE, *flags]
    if os.geteuid() == 0:
        # First, because a user namespace may not remove the mounts that it inherits.
        words = [*UNSHARE, "sh", "-c", DROP_COPIES, "sh", *words]
    if subprocess.run([*words, "true"], capture_output=True).returncode != 0:
        pytest.skip("this system allows no such namespace")
    return words


def _reveal(places: set[Path]) -> list[str]:
    """Commands that cover each private directory above `places`, such as /root, with one that holds
    only them."""
    private = {up for place in places for up in place.parents if not up.stat().st_mode & 1}
    hidden = sorted(place for place in places if not private.isdisjoint(place.parents))
    commands = [["mount", "-ro", "bind,X-mount.mkdir", p, f"/mnt{p}"] for p in hidden]
    commands += [
        ["mount", "-t", "tmpfs", "-o", "X-mount.mkdir", "none", p] for p in sorted(private)
    ]
    commands += [["mount", "-o", "bind,X-mount.mkdir", f"/mnt{p}", p] for p in hidden]
    return [shlex.join(map(str, command)) for command in commands]


def as_ordinary_user(home: Path, setup: str = "") -> list[str]:
    """The words to put before a command, for root to run it as USER, in `home`. That user can
    mount, and can read the project and this Python. The machine's own FUSE device stays as it is.
    Root first runs the shell commands `setup`."""
    script = [
        "mount -t tmpfs none /mnt && mknod -m 666 /mnt/fuse c 10 229",
        "mount --bind /mnt/fuse /dev/fuse",
        *_reveal({Path(sys.prefix).resolve(), REPOSITORY, BUILD_DIR.resolve()}),
        f"export HOME={shlex.quote(str(home))} && cd && unset XDG_CACHE_HOME",
    ]
    become = f'exec setpriv --reuid {USER} --regid {USER} --clear-groups "$@"'

    def words(*lines: str) -> list[str]:
        return [*in_mount_namespace(), "sh", "-ec", "\n".join([*script, *lines, become]), "sh"]

    probe = ': <> /dev/fuse && test -u "$(command -v fusermount3)"'
    tried = subprocess.run([*words(), "sh", "-c", probe], capture_output=True, text=True)
    if tried.returncode != 0:
        pytest.skip(f"no FUSE device for users, or no setuid fusermount3: {tried.stderr}")
    return words(setup)
