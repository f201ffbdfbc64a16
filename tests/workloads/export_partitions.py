"""Three ranks save in several partitioned forms, and each must export as the live model.

DIR/NAME is the run, and DIR/live/NAME has the model as it was in memory.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import models
import ranks

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")
import deepspeed

BUCKET = 100_000


class Odd(torch.nn.Module):
    """No size divides by three. It has frozen and shared parameters, and buffers."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(37, 11)
        self.frozen = torch.nn.Linear(11, 13).requires_grad_(False)
        self.conv = torch.nn.Conv2d(1, 5, (7, 2), padding="same")
        self.register_buffer("scale", torch.rand(5, 1, 1))
        self.register_buffer("calls", torch.tensor(2**40 + 1))
        self.narrow = torch.nn.Linear(13, 11)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.head = torch.nn.Linear(11, 37, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.conv(self.frozen(self.embed(tokens))[:, None])
        hidden = (hidden * self.scale.to(hidden.dtype)).mean(1)
        return self.head(self.narrow(hidden) * self.gain).square().mean()


def keep_live(run: Path, state: dict[str, Any]) -> None:
    whole = {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).clone()
        for name, value in state.items()
    }
    if torch.distributed.get_rank() == 0:
        (folder := run.parent / "live" / run.name).mkdir(parents=True)
        safetensors.torch.save_file(whole, folder / "model.safetensors", {"format": "pt"})


def keep_gathered(run: Path, model: torch.nn.Module) -> None:
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        keep_live(run, model.state_dict())


def configure(stage: int, **zero: object) -> dict[str, Any]:
    sizes = {"reduce_bucket_size": BUCKET, "allgather_bucket_size": BUCKET, "sub_group_size": 100}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, **sizes, **zero},
    }


def save_zero(run: Path, config: dict[str, Any]) -> None:
    model = Odd()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": trained[::2]}, {"params": trained[1::2], "weight_decay": 0}]
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    for _ in range(2):
        engine.backward(engine(torch.randint(37, (2, 9))))
        engine.step()
    engine.save_checkpoint(run, client_state={"ema": {"gain": torch.full((2,), 0.5)}})
    # DeepSpeed leaves buffers in float32.
    model.scale = model.scale.to(model.gain.dtype)
    keep_gathered(run, model)


def save_with_trainer(run: Path) -> None:
    import transformers

    model = models.language_model()
    arguments = transformers.TrainingArguments(
        run,
        max_steps=2,
        save_steps=2,
        per_device_train_batch_size=2,
        report_to="none",
        disable_tqdm=True,
        optim="adamw_torch",
        deepspeed=configure(3),
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 12
    transformers.Trainer(model, arguments, train_dataset=data).train()
    keep_gathered(run, model)


def save_with_lightning(run: Path) -> None:
    import pytorch_lightning as pl

    class OnCpu(pl.strategies.DeepSpeedStrategy):  # type: ignore[misc]
        """Skips only the checks for a GPU."""

        setup_environment = pl.strategies.DDPStrategy.setup_environment

        def setup_distributed(self) -> None:
            self.set_world_ranks()

        def _setup_model_and_optimizer(self, model: Any, optimizer: Any, *_: Any) -> Any:
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    class Wrapper(pl.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.net = Odd()

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.net(batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(p for p in self.parameters() if p.requires_grad)

    model = Wrapper()
    trainer = pl.Trainer(
        max_steps=2,
        accelerator="cpu",
        devices=3,
        strategy=OnCpu(config=configure(2)),
        callbacks=pl.callbacks.ModelCheckpoint(run, every_n_train_steps=2),
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.randint(37, (12, 9)), batch_size=2))
    keep_gathered(run, model)


def save_fsdp(run: Path, step: str, mesh: dict[str, int], file: str) -> None:
    path = run / step
    model = Odd()
    fully_shard(model, mesh=init_device_mesh("cpu", (*mesh.values(),), mesh_dim_names=(*mesh,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randint(37, (2, 9))).backward()
    optimizer.step()
    rank = torch.distributed.get_rank()
    (path / "huggingface").mkdir(parents=True, exist_ok=True)
    (path / "huggingface/config.json").write_text('{"model_type": "odd"}')
    extra = {"rng": {"cpu": torch.get_rng_state()}}
    for kind, state in ("optim", optimizer.state_dict()), ("extra_state", extra):
        torch.save(state, path / file.format(kind, rank))
    torch.save(model.state_dict(), path / file.format("model", rank))
    keep_live(run, model.state_dict())


def save_flawed(top: Path) -> None:
    """Saves that must not pass for the whole model."""
    rank = torch.distributed.get_rank()
    shared = distribute_tensor(torch.ones(6, 6), init_device_mesh("cpu", (3,)), [Shard(0)])
    for name, state in {
        "experts": {"w": shared, "expert.weight": torch.full((2, 2), float(rank))},
        "statistics": {"w": shared, "norm.running_mean": torch.full((2,), float(rank))},
        "two-steps": {"model": {"w": shared}, "step": 1 + rank // 2},
    }.items():
        (top / name / "step-2").mkdir(parents=True, exist_ok=True)
        torch.save(state, top / name / f"step-2/model-{rank:05}-of-00003.pt")

    model = Odd()
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    config = configure(2) | {"bf16": {"enabled": True}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(2):
        engine.backward(engine(torch.randint(37, (2, 9))))
        engine.step()
        engine.save_checkpoint(top / "no-frozen", exclude_frozen_parameters=True)
    model.narrow.weight.data.mul_(2)
    engine.save_checkpoint(top / "edited")


def save_tensor_parallel(path: Path) -> None:
    mesh = init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "tp"))
    state = {"w": distribute_tensor(torch.ones(6, 6), mesh, [Replicate(), Shard(1)])}
    path.mkdir(parents=True, exist_ok=True)
    torch.save(state, path / f"model_rank{torch.distributed.get_rank()}.pt")


def worker(_: int, options: argparse.Namespace) -> None:
    # Otherwise it compiles an all-reduce over shared memory.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    top = Path(options.dir)
    for stage in 0, 1, 2, 3:
        save_zero(top / f"zero-{stage}", configure(stage))
    for stage in 1, 2, 3:
        save_zero(top / f"zero-{stage}-bf16", configure(stage) | {"bf16": {"enabled": True}})
    save_zero(top / "aligned", configure(2, parameter_alignment=True))
    save_fsdp(top / "verl", "global_step_2/actor", {"fsdp": 3}, "{}_world_size_3_rank_{}.pt")
    save_fsdp(top / "hsdp", "step-2", {"ddp": 3, "fsdp": 1}, "{}-{:02}.pt")
    save_tensor_parallel(top / "tensor-parallel/step-2")
    save_flawed(top)
    save_with_lightning(top / "lightning")
    save_with_trainer(top / "trainer")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main() -> None:
    ranks.main(__doc__, worker)


if __name__ == "__main__":
    main()
