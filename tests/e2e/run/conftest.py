import os
import signal
from contextlib import suppress

import pytest

from harness.runs import Task, daemon_of, run_words


@pytest.fixture
def start(new_node):
    """Starts a command under `ckptfs run`, and at the end leaves no task or daemon of it."""
    tasks = []

    def make(node, command, popen=None, **options):
        tasks.append(Task(node, [*run_words(node, **options), *map(str, command)], **popen or {}))
        return tasks[-1]

    yield make
    for task in tasks:
        task.kill()
        if task.node.is_mounted() and not task.node.pid:
            with suppress(AssertionError):
                os.kill(daemon_of(task.node), signal.SIGKILL)
