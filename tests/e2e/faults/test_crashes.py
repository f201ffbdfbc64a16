"""Stops the daemon, or cuts the power, at the steps of each story: a few, or with --long all."""

import random
from contextlib import suppress

import pytest

from harness.archives import DirectoryArchive, S3Archive
from harness.crashes import NEVER, DiskCountdown, PowerCountdown, RequestCountdown, counting
from harness.stories import STORIES, check_archive, check_promises, finish, prepare, saves_in


def tell(story, kind, node, observer, step):
    """Returns how many steps the story took, or None if it was stopped at `step`."""
    with counting(kind, node) as countdown:
        prepare(story, node)
        countdown.left = step
        with suppress(OSError, AssertionError):
            story.act(node)
        finished = node.do("wait", "", "--timeout", 60, check=False).returncode == 0
        steps, stopped = step - countdown.left, countdown.left <= 0
        countdown.left = -1
        assert finished or stopped
        node.kill(expect_running=False)
        countdown.after_crash()

        check_promises(story, saves_in(observer.mount(read_only=True)), "on a new node", False)
        observer.lose()
        check_promises(story, saves_in(node.remount()), "after a restart", True)
        if not stopped:
            assert saves_in(node) == story.after
        finish(story, node)
        check_archive(story, node.archive)
        return None if stopped else steps


@pytest.mark.long
@pytest.mark.parametrize("name", STORIES)
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(DiskCountdown, id="kill"),
        pytest.param(RequestCountdown, id="request", marks=pytest.mark.minio),
        pytest.param(PowerCountdown, id="power", marks=pytest.mark.root),
    ],
)
def test_a_crash_at_any_step_keeps_the_promises(
    request, new_node, scratch, long_run, tally, kind, name
):
    def attempt(step):
        if kind is RequestCountdown:
            archive = S3Archive(request.getfixturevalue("s3_server"))
        else:
            archive = DirectoryArchive(scratch / f"archive{step}")
        print("stopping at step", step)
        return tell(STORIES[name], kind, new_node(archive), new_node(archive), step)

    steps = range(1, attempt(NEVER) + 1)
    for step in steps if long_run else random.Random(name).sample(steps, min(1, len(steps))):
        tally["crashes at a chosen step"] += attempt(step) is None
