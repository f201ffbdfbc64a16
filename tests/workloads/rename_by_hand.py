"""Rank 0 makes DIR/step-<step>.tmp, every rank writes a model of its own, and rank 0 renames it."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import common
import models
import ranks


def worker(rank: int, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(rank if options.mode == "save" else 100 + rank)
    model = models.perceptron(128)
    optimizer = torch.optim.AdamW(model.parameters())
    if options.mode == "resume":
        saved = torch.load(common.newest_step(options.dir) / f"rank{rank}.pt")
        model.load_state_dict(saved["model"])
    for step in range(1, 7) if options.mode == "save" else ():
        models.train_step(model, optimizer)
        if step % common.SAVE_EVERY:
            continue
        temporary = Path(options.dir, f"step-{step}.tmp")
        if rank == 0:
            temporary.mkdir()
        dist.barrier()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, temporary / f"rank{rank}.pt")
        dist.barrier()
        if rank == 0:
            temporary.rename(temporary.with_suffix(""))
    ranks.report(models.digest_of_shards(model.state_dict()))
    dist.destroy_process_group()


def main() -> None:
    ranks.main(__doc__, worker)


if __name__ == "__main__":
    main()
