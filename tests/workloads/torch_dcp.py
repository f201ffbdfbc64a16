"""torch.distributed.checkpoint with gloo ranks on loopback: DIR/step-<step>/.

Resume takes the highest step that has its metadata, as torchtitan does.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import common
import models
import ranks


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(options: argparse.Namespace, root: Path, model: Any, optimizer: Any) -> None:
    group = dist.new_group(backend="gloo")
    write: Any = dcp.async_save if options.async_save else dcp.save
    extra = {"use_collectives": False} if options.no_collectives else {}
    pending = None
    for step in range(1, options.steps + 1):
        models.train_step(model, optimizer)
        if step % common.SAVE_EVERY:
            continue
        if pending:
            pending.result()
        dist.barrier()
        if dist.get_rank() == 0:
            common.run_hook(options.after_save)
            if options.keep and (stale := step - (options.keep + 1) * common.SAVE_EVERY) > 0:
                shutil.rmtree(root / f"step-{stale}")
        dist.barrier()
        result = write(
            state_of(model, optimizer),
            checkpoint_id=root / f"step-{step}",
            process_group=group,
            **extra,
        )
        pending = result if options.async_save else None
    if pending:
        pending.result()


def resume(root: Path, model: Any, optimizer: Any) -> None:
    chosen = [0]
    if dist.get_rank() == 0:
        marked = (path.parent.name for path in root.glob("step-*/*.metadata"))
        chosen = [max(int(name.removeprefix("step-")) for name in marked)]
        print("resuming step", chosen[0], flush=True)
    dist.broadcast_object_list(chosen)
    state = state_of(model, optimizer)
    dcp.load(state, checkpoint_id=root / f"step-{chosen[0]}")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def worker(rank: int, options: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    root = Path(options.dir)
    models.seed(options.mode)
    model: Any = fully_shard(
        models.perceptron(options.width), mesh=init_device_mesh("cpu", (options.ranks,))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    if options.mode == "save":
        save(options, root, model, optimizer)
    else:
        resume(root, model, optimizer)
    full = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    dist.barrier()
    dist.destroy_process_group()
    if options.mounts:
        ranks.report(models.digest(full))
    elif rank == 0:
        print(models.digest(full), flush=True)


def main() -> None:
    parser = common.command_line(__doc__)
    parser.add_argument("--async-save", action="store_true", help="use dcp.async_save")
    parser.add_argument("--no-collectives", action="store_true", help="use_collectives=False")
    parser.add_argument("--keep", type=int, help="before each save, remove all but this many")
    parser.add_argument("--width", type=int, default=512, help="of the hidden layers")
    parser.add_argument("--steps", type=int, default=common.STEPS)
    ranks.add_options(parser, 2)
    ranks.launch(worker, parser.parse_args())


if __name__ == "__main__":
    main()
