"""Megatron-Core's dist_checkpointing: DIR/iter_<step>/ and a tracker file.

Megatron-LM's training loop needs a GPU, so rank 0 makes the directory and the tracker here.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

import models
import ranks


def worker(rank: int, options: argparse.Namespace) -> None:
    def sharded(step: int) -> dict[str, Any]:
        make = dist_checkpointing.ShardedTensor.from_rank_offsets
        model = {name: make(name, t, (0, rank, options.ranks)) for name, t in weights.items()}
        return {"model": model, "iteration": step}

    dist.init_process_group("gloo")
    torch.manual_seed(rank if options.mode == "save" else 100 + rank)
    weights = {f"decoder.layers.{i}.weight": torch.randn(256, 128) for i in range(2)}
    tracker = Path(options.dir, "latest_checkpointed_iteration.txt")
    if options.mode == "resume":
        step = int(tracker.read_text())
        weights = dist_checkpointing.load(sharded(step), f"{options.dir}/iter_{step:07d}")["model"]
    for step in (2, 4, 6) if options.mode == "save" else ():
        weights = {name: tensor + torch.randn_like(tensor) for name, tensor in weights.items()}
        directory = Path(options.dir, f"iter_{step:07d}")
        if rank == 0:
            directory.mkdir()
        dist.barrier()
        dist_checkpointing.save(sharded(step), str(directory))
        if rank == 0:
            tracker.write_text(str(step))
        dist.barrier()
    ranks.report(models.digest_of_shards(weights))
    dist.destroy_process_group()


def main() -> None:
    ranks.main(__doc__, worker)


if __name__ == "__main__":
    main()
