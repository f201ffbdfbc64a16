"""Requests, counted on sixteen daemons. tests/unit/job has a thousand simulated ones."""

import time

import pytest

from harness.jobs import join, save_dcp, together
from harness.scenes import listing
from harness.system import KIB, eventually

pytestmark = [pytest.mark.s3, pytest.mark.plain, pytest.mark.timeout(400)]

# Nodes look at the archive ever more rarely, and by then have reached their idle rate.
BACKED_OFF = 45
IDLE = 20


def requests(nodes):
    return sum(together(lambda node: node.status()["transfer"]["requests"], nodes))


def requests_of_a_save(nodes, step):
    """For each node. Nothing here waits through a command, which would make nodes poll."""
    before = requests(nodes)
    saved = save_dcp(nodes, step, size=80 * KIB)
    for node in nodes:
        # Read in the cache, since a listing of the mount is a reason to list the archive.
        tree = node.cache / f"tree/run/step-{step}"
        eventually(lambda tree=tree: listing(tree) == set(saved), "it has the union", timeout=120)
    return (requests(nodes) - before) / len(nodes)


@pytest.mark.long
def test_requests_grow_linearly_and_idle_nodes_make_few(new_node, long_run, tally):
    nodes = together(lambda node: node.mount(settle=2), [new_node() for _ in range(16)])
    join(nodes[:4], job="small")
    few = requests_of_a_save(nodes[:4], 1)
    assert join(nodes, job="large") == "step-1"
    many = requests_of_a_save(nodes, 2)
    tally.update({"requests a node for a save, of 4": few, "and of 16": many})
    # A quadratic term would give four times as many; a slow machine only adds some polls.
    assert many < 2 * few

    if long_run:
        time.sleep(BACKED_OFF)
    before, began = requests(nodes), time.monotonic()
    time.sleep(6 * IDLE if long_run else IDLE)
    each = (requests(nodes) - before) / len(nodes)
    minutes = (time.monotonic() - began) / 60
    if long_run:
        tally["requests a node in an idle minute"] = each / minutes
    assert each <= 3 * minutes + (1 if long_run else 7)
    together(lambda node: node.unmount(), nodes)
