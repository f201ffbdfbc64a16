"""The small PyTorch models that the workloads train."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import common


def seed(mode: str) -> None:
    """A resumed run starts from other weights, so only a real load can give the same digest."""
    torch.set_num_threads(1)
    torch.manual_seed(0 if mode == "save" else 1)


def perceptron(width: int = 512) -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1)
    )


def language_model() -> Any:
    from transformers import (  # slow, and most workloads need none
        GPT2Config,
        GPT2LMHeadModel,
    )

    sizes = {"vocab_size": 512, "n_positions": 16, "n_embd": 96, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train_step(model: Any, optimizer: torch.optim.Optimizer) -> float:
    optimizer.zero_grad()
    loss = model(torch.randn(8, 64)).sub(1).square().mean()
    loss.backward()
    optimizer.step()
    return float(loss.item())


def digest(state: Mapping[str, torch.Tensor]) -> str:
    return common.digest({name: tensor.detach().numpy() for name, tensor in state.items()})


def digest_of_shards(own: Mapping[str, Any]) -> str:
    """Of the tensors of all ranks together."""
    shards: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(shards, dict(own))
    return digest({f"{r}.{name}": t for r, shard in enumerate(shards) for name, t in shard.items()})
