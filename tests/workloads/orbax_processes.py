"""Orbax's CheckpointManager with its default options, in several JAX processes: DIR/<step>/."""

import argparse
import os
from typing import Any

import common
import ranks

os.environ["JAX_PLATFORMS"] = "cpu"


def worker(rank: int, options: argparse.Namespace) -> None:
    # JAX does not survive a fork, so each rank imports it.
    import jax
    import numpy as np

    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        options.ranks,
        rank,
        local_device_ids=[0],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    import orbax.checkpoint as ocp
    from jax.experimental import multihost_utils
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()), ("x",))
    dice = np.random.default_rng(0 if options.mode == "save" else 1)

    def spread(shape: tuple[int, ...], *axes: str | None) -> Any:
        whole = dice.standard_normal(shape, np.float32)
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(shape, sharding, lambda index: whole[index])

    weights = {"rows": spread((256, 256), "x"), "columns": spread((128, 256), None, "x")}
    weights["bias"] = spread((128,))
    rotation = ocp.CheckpointManagerOptions(max_to_keep=options.keep or None)
    with ocp.CheckpointManager(options.dir, options=rotation) as manager:
        if options.mode == "resume":
            shapes = ocp.checkpoint_utils.construct_restore_args(weights)
            wanted = ocp.args.PyTreeRestore(weights, restore_args=shapes)
            weights = manager.restore(manager.latest_step(), args=wanted)
        train = jax.jit(lambda tree: jax.tree.map(lambda w: w * 0.5 + 1, tree))
        for step in (2, 4, 6) if options.mode == "save" else ():
            weights = train(weights)
            manager.save(step, args=ocp.args.PyTreeSave(weights))
    gather = multihost_utils.process_allgather
    digest = common.digest({name: np.asarray(gather(w, tiled=True)) for name, w in weights.items()})
    jax.distributed.shutdown()
    ranks.report(digest)


if __name__ == "__main__":
    ranks.main(__doc__, worker, keep=0)
