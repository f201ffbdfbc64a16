"""Messages between peers, counted. `./run bench peers` counts them for a thousand."""

import asyncio
import time

import pytest

from harness.jobs import join, peers_of, save_dcp, together
from harness.scenes import listing
from harness.simulated_peers import SimulatedJob, simulate_save
from harness.system import KIB, eventually

pytestmark = [pytest.mark.plain, pytest.mark.timeout(300)]


def messages_of_a_save(nodes, step):
    """For each node, from the first call to the commit, less one a second to renew its lease."""

    def count():
        return peers_of(nodes[0])["requests_served"] / (len(nodes) - 1) - time.monotonic()

    before = count()
    saved = save_dcp(nodes, step, size=80 * KIB)
    for node in nodes:
        tree = node.cache / f"tree/run/step-{step}"
        eventually(lambda tree=tree: tree.exists() and listing(tree) == set(saved), timeout=120)
    return count() - before


def test_messages_grow_linearly_with_real_daemons(new_node, tally):
    nodes = together(lambda node: node.mount(), [new_node() for _ in range(16)])
    join(nodes[:4], "small", peers=True)
    few = messages_of_a_save(nodes[:4], 1)
    assert join(nodes, "large", peers=True) == "step-1"
    many = messages_of_a_save(nodes, 2)
    tally.update({"messages a peer for a save, of 4": few, "and of 16 peers": many})
    # A quadratic term would give four times as many.
    assert many < 2.5 * few
    together(lambda node: node.unmount(), nodes)


def test_rank_0_lists_the_files_of_a_hundred_simulated_nodes(mount, scratch):
    async def save():
        async with SimulatedJob(mount, 101, scratch) as peers:
            assert await simulate_save(mount, peers, "step-1") == 100

    asyncio.run(save())
    join([mount])
