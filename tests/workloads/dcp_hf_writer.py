"""DCP's Hugging Face writer, in which rank 0 merges every rank's shards: DIR/step-<step>/."""

import argparse
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import common
import models
import ranks


def worker(rank: int, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    models.seed(options.mode)
    model: Any = fully_shard(models.perceptron(128), mesh=init_device_mesh("cpu", (options.ranks,)))
    optimizer = torch.optim.AdamW(model.parameters())
    if options.mode == "resume":
        state = get_model_state_dict(model)
        reader = dcp.HuggingFaceStorageReader(str(common.newest_step(options.dir)))
        dcp.load(state, storage_reader=reader)
        set_model_state_dict(model, state)
    for step in range(1, 7) if options.mode == "save" else ():
        models.train_step(model, optimizer)
        if step % common.SAVE_EVERY == 0:
            writer = dcp.HuggingFaceStorageWriter(
                f"{options.dir}/step-{step}", save_distributed=True, enable_consolidation=True
            )
            dcp.save(get_model_state_dict(model), storage_writer=writer)
    full = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    ranks.report(models.digest(full))
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    ranks.main(__doc__, worker)


if __name__ == "__main__":
    main()
