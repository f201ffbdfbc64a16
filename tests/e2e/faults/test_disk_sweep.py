"""Fails the daemon's first call to the disk, then its second, and so on, through each story.

CI takes a seeded sample of the steps, and --long takes all.
"""

import errno
import json
import random
from contextlib import suppress
from dataclasses import dataclass

import pytest

from harness.archives import DirectoryArchive
from harness.crashes import NEVER
from harness.faults import FREES, READS, TAKES, Faults
from harness.stories import STORIES, check_archive, check_promises, finish, prepare, saves_in
from harness.system import remove_tree


@dataclass
class Fault:
    kinds: int
    error: int
    lasting: bool = False
    in_archive: bool = False


FAULTS = {
    "eio-once": Fault(TAKES | FREES, errno.EIO),
    "eio-from-then-on": Fault(TAKES | FREES, errno.EIO, lasting=True),
    "enospc-once": Fault(TAKES, errno.ENOSPC),
    "enospc-from-then-on": Fault(TAKES, errno.ENOSPC, lasting=True),
    "read-eio-once": Fault(READS, errno.EIO),
    "archive-eio-once": Fault(TAKES | FREES, errno.EIO, in_archive=True),
}


def check_no_wrong_byte(story, node):
    """A file gives an error, or bytes that were written to it, up to where its writer stopped."""
    written = [
        data
        for tree in (story.before, story.after)
        for files in tree.values()
        for data in files.values()
    ]
    written += story.also_writes
    for path in (node / "run").rglob("*"):
        with suppress(OSError):
            data = path.read_bytes()
            assert any(whole.startswith(data) for whole in written), f"{path} has wrong bytes"


def remount_the_disk(node):
    """As an operator does with a filesystem that has gone read-only."""
    node.kill()
    state = node.cache / "cache.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"running_since_boot": "earlier"}))
    node.remount()


def tell(story, fault, node, observer, step):
    """Returns the faults, which know how many calls were made and how many failed."""
    faults = Faults(node, node.archive.root if fault.in_archive else None)
    prepare(story, node, archive_timeout=0.3 if fault.lasting else 20)

    faults.fail(fault.kinds, step, fault.error, fault.lasting)
    acted = False
    with suppress(OSError, AssertionError):
        story.act(node)
        acted = True
    patience = [] if fault.lasting else ["--timeout", 30]
    waiting = node.do("wait", "", "--archived", *patience, check=False)
    waited = waiting.returncode == 0
    if not fault.lasting:
        faults.heal()
    assert "timed out" not in waiting.stderr, "one failed call stopped the work for good"
    assert (acted and waited) or faults.failures
    assert acted or not fault.in_archive or story.reads_archive, "the archive failed a save"
    check_no_wrong_byte(story, node)

    seen = saves_in(observer.mount(read_only=True))
    observer.lose()
    faults.heal()
    # A newer save does not wait long for a rename of the older one that the disk holds up.
    replaced = {
        name for name in seen if seen[name] == story.after.get(name) != story.before.get(name)
    }
    check_promises(story, seen, "on a new node", not acted, excused=() if waited else replaced)
    if acted and waited:
        assert all(seen.get(name) == files for name, files in story.after.items())

    if fault.lasting and step % 2:
        remount_the_disk(node)
    node.do("latest", "run", check=False)
    check_promises(story, saves_in(node), "once the disk works again", True)
    finish(story, node)
    check_archive(story, node.archive)
    node.unmount()
    return faults


@pytest.mark.long
@pytest.mark.parametrize("name", STORIES)
@pytest.mark.parametrize("kind", FAULTS)
def test_a_failure_of_any_call_keeps_the_promises(new_node, scratch, long_run, tally, kind, name):
    def attempt(step):
        print("failing step", step)
        archive = DirectoryArchive(scratch / f"archive{step}")
        node = new_node(archive)
        faults = tell(STORIES[name], FAULTS[kind], node, new_node(archive), step)
        remove_tree(node.cache)
        remove_tree(archive.root)
        return faults

    steps = range(1, attempt(NEVER).calls + 1)
    dice = random.Random(kind + name)
    for step in steps if long_run else dice.sample(steps, min(1, len(steps))):
        tally[f"disk faults at a chosen step: {kind}"] += attempt(step).failures > 0
