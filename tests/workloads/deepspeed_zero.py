"""DeepSpeed ZeRO on its CPU accelerator: DIR/global_step<step>/ and DIR/latest."""

import argparse
import os

import torch

import common
import models
import ranks

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
import deepspeed

BUCKET = 100_000


def worker(rank: int, options: argparse.Namespace) -> None:
    # Otherwise it compiles an all-reduce over shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    models.seed(options.mode)
    model = models.perceptron(options.width)
    zero = {"stage": options.stage, "reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero},
    )
    if options.mode == "resume":
        found, _ = engine.load_checkpoint(options.dir)
        assert found, "DeepSpeed only warns when there is no checkpoint"
    torch.manual_seed(rank)
    for step in range(1, options.steps + 1) if options.mode == "save" else ():
        engine.backward(engine(torch.randn(8, 64)).square().mean())
        engine.step()
        if step % common.SAVE_EVERY == 0:
            engine.save_checkpoint(options.dir)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=options.stage == 3):
        ranks.report(models.digest(dict(model.named_parameters())))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main() -> None:
    ranks.main(__doc__, worker, stage=2, steps=6, width=128)


if __name__ == "__main__":
    main()
