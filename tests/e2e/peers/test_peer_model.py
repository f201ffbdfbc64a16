"""Seeded random calls on three peers, with kills, compared with one plain directory."""

import errno
import os
import random
import shutil
import stat
import time

import pytest

from harness.checkpoints import noise, write_files
from harness.jobs import dcp_parts, join, restart, settle
from harness.node import LONG_SETTLE, SETTLE
from harness.system import KIB

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]

NAMES = ["a", "b", "c", "log.txt"]
SIZES = [0, 1, 100, 9 * KIB, 100 * KIB]


def throw(error):
    raise error


def snapshot(top, xattrs=True):
    found = {}
    for parent, directories, files in os.walk(top, onerror=throw):
        for name in directories + files:
            path = os.path.join(parent, name)
            found[os.path.relpath(path, top)] = describe(path, xattrs)
    return found


def describe(path, xattrs=True):
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return os.readlink(path)
    if stat.S_ISDIR(mode):
        return oct(mode)
    with open(path, "rb") as file:
        data = file.read()
    return oct(mode), os.lstat(path).st_size, hash(data), xattrs and sorted(os.listxattr(path))


def outcome(call, root):
    try:
        return call(root)
    except OSError as error:
        return errno.errorcode.get(error.errno, "refused")


def write(path, mode, data):
    with open(path, mode) as file:
        file.write(data)


class Story:
    def __init__(self, nodes, plain, seed, with_saves):
        self.nodes, self.plain = nodes, plain
        self.dice = random.Random(seed)
        self.with_saves = with_saves
        self.step = 0

    def do(self, what, call, rank=None):
        rank = self.dice.randrange(len(self.nodes)) if rank is None else rank
        print(f"rank {rank}: {what}")
        assert outcome(call, self.nodes[rank] / "run") == outcome(call, self.plain), what

    def path(self):
        """Mostly one that exists, or is new in a directory that does."""
        known = [p for p in snapshot(self.plain) if not p.startswith(("step-", "latest"))]
        parents = ["", *(p for p in known if (self.plain / p).is_dir() and p.count("/") < 2)]
        if known and self.dice.random() < 0.6:
            return self.dice.choice(sorted(known))
        return os.path.join(self.dice.choice(sorted(parents)), self.dice.choice(NAMES))

    def call(self):
        dice = self.dice
        path, other = self.path(), self.path()
        data = noise(dice.choice(SIZES), dice.random())
        mode = dice.choice([0o700, 0o750, 0o755])
        calls = {
            "mkdir": (4, lambda root: os.mkdir(root / path, mode)),
            "write": (6, lambda root: write(root / path, "wb", data)),
            "create": (1, lambda root: write(root / path, "xb", data)),
            "append": (2, lambda root: write(root / path, "ab", data)),
            "patch": (1, lambda root: write(root / path, "r+b", data[:50])),
            "truncate": (1, lambda root: os.truncate(root / path, len(data))),
            "symlink": (1, lambda root: os.symlink("nowhere/at/all", root / path)),
            "rename": (5, lambda root: os.rename(root / path, root / other)),
            "unlink": (2, lambda root: os.unlink(root / path)),
            "rmdir": (1, lambda root: os.rmdir(root / path)),
            "rmtree": (1, lambda root: shutil.rmtree(root / path)),
            "chmod": (1, lambda root: os.chmod(root / path, mode)),
            "setxattr": (1, lambda root: os.setxattr(root / path, "user.note", b"x")),
            "describe": (4, lambda root: describe(root / path)),
            "list": (2, lambda root: sorted(os.listdir(root / os.path.dirname(path)))),
        }
        (name,) = dice.choices(list(calls), [weight for weight, _ in calls.values()])
        self.do(f"{name} {path} {other if name == 'rename' else len(data)}", calls[name][1])

    def write_parts(self, name):
        parts = dcp_parts(len(self.nodes), self.dice.random(), 70 * KIB)
        for rank, part in reversed(list(enumerate(parts))):
            self.do(f"write {name}", lambda root, p=part: bool(write_files(root / name, p)), rank)

    def rename(self, name, other):
        self.do(f"rename {name} {other}", lambda root: os.rename(root / name, root / other))

    def save(self):
        self.step += 1
        name = f"step-{self.step}"
        first = self.dice.choice([name, f"{name}.tmp"])
        self.do(f"mkdir {first}", lambda root: os.mkdir(root / first))
        self.write_parts(first)
        if self.dice.random() < 0.2:
            self.kill()
        if first != name:
            self.rename(first, name)
        self.do("point", lambda root: write(root / "latest", "w", name))

    def change_save(self):
        """Any but the newest, which the pointer names."""
        saves = sorted(p.name for p in self.plain.glob("step-*") if p.name != f"step-{self.step}")
        if not saves:
            return
        name = self.dice.choice(saves)
        action = self.dice.choice(["remove", "rename", "add", "again"])
        if action == "remove":
            self.do(f"rmtree {name}", lambda root: shutil.rmtree(root / name))
        elif action == "rename":
            self.rename(name, f"step-{self.dice.randrange(1000, 100000)}")
        elif action == "add":
            self.do(f"add to {name}", lambda root: write(root / name / "eval.json", "w", "{}"))
        else:
            self.write_parts(name)

    def kill(self):
        rank = self.dice.randrange(len(self.nodes))
        print(f"kill rank {rank}")
        restart(self.nodes[rank])

    def pause(self):
        print("pause")
        time.sleep(self.dice.choice([0.3, 0.3, 1, LONG_SETTLE + 0.5]))

    def play(self, length):
        acts = {self.call: 80, self.kill: 1, self.pause: 3}
        if self.with_saves:
            acts |= {self.call: 20, self.save: 6, self.change_save: 6}
        for act in self.dice.choices(list(acts), list(acts.values()), k=length):
            act()

    def check(self):
        nodes, plain = self.nodes, self.plain
        expected = snapshot(plain)
        for node in nodes:
            assert snapshot(node / "run") == expected

        settle(nodes)
        for node in nodes:
            assert snapshot(node / "run") == expected
            assert node.status()["conflicts"] == []
        for node in nodes:
            node.unmount()
        # The archive does not keep a loose file's extended attributes.
        assert snapshot(nodes[0].replace() / "run", xattrs=False) == snapshot(plain, xattrs=False)
        assert join(nodes[:1]) == ((plain / "latest").read_text() if "latest" in expected else None)


def seeds(config):
    return range(int(os.environ.get("CKPTFS_SEEDS", 20 if config.getoption("long") else 1)))


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc.config))
    if "kills" in metafunc.fixturenames:
        variants = {"calm": False} | ({"kills": True} if metafunc.config.getoption("long") else {})
        metafunc.parametrize("kills", variants.values(), ids=list(variants))


@pytest.mark.parametrize("with_saves", [False, True], ids=["names", "saves"])
def test_three_peers_act_as_one_directory(new_job, scratch, seed, with_saves, tally):
    nodes = new_job(3, peers=True)
    plain = scratch / "plain"
    plain.mkdir()
    length = 60 if with_saves else 250
    story = Story(nodes, plain, seed, with_saves)
    story.play(length)
    tally["steps on three peers"] += length
    story.check()


def test_a_save_may_be_renamed_at_any_moment_of_its_commit(new_job, scratch, seed, kills):
    nodes = new_job(3, peers=True)
    plain = scratch / "plain"
    plain.mkdir()
    story = Story(nodes, plain, seed, with_saves=True)
    for step in range(1, 16):
        story.do(f"mkdir step-{step}", lambda root, s=step: os.mkdir(root / f"step-{s}"))
        story.write_parts(f"step-{step}")
        time.sleep(SETTLE + story.dice.uniform(0, 0.4))
        story.rename(f"step-{step}", f"step-{step + 1000}")
        if kills:
            time.sleep(story.dice.uniform(0, 0.2))
            story.kill()
    story.do("point", lambda root: write(root / "latest", "w", "step-1015"))
    story.check()
