"""Exports seeded random checkpoints, and compares each tensor with what PyTorch loads.

DCP's own writers save them, given the plans that any number of ranks would have made. DIR is the
top of a mount, whose .weights/ must show the same bytes as the export.
"""

import argparse
import contextlib
import itertools
import math
import os
import random
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import default_planner, metadata, planner

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
OTHERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
NEWER = [torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64]
TARGETS = {"keep": None, "bf16": torch.bfloat16, "fp16": torch.float16}

State = dict[str, torch.Tensor]
Box = tuple[slice, ...]


def bits(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype.itemsize == 1:
        return tensor.view(torch.uint8).flatten()
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1).view(torch.uint8)


def check(ckptfs: str, source: Path, loaded: Mapping[str, torch.Tensor], *flags: str) -> None:
    """The first flag is the dtype."""
    output = source.with_name("exported")
    subprocess.run(
        [ckptfs, "export", source, output, "--dtype", *flags], check=True, stdout=subprocess.DEVNULL
    )
    found: State = {}
    for path in output.glob("*.safetensors"):
        found |= safetensors.torch.load_file(path)
    assert sorted(found) == sorted(loaded), (sorted(found), sorted(loaded))
    for name, tensor in loaded.items():
        got, wanted = found[name], tensor.detach()
        if TARGETS[flags[0]] and tensor.dtype in FLOATS:
            wanted = wanted.to(TARGETS[flags[0]])
            # The bits that PyTorch gives a NaN depend on the processor and the tensor's layout.
            wanted = torch.where(wanted.isnan() & got.isnan(), got, wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        assert torch.equal(bits(got), bits(wanted)), name
    shutil.rmtree(output)


def check_view(ckptfs: str, dice: random.Random, mount: Path, source: Path, dtype: str) -> None:
    view = mount / ".weights" / dtype / source.relative_to(mount)
    with tempfile.TemporaryDirectory() as output:
        command = [ckptfs, "export", str(source), output, "--dtype", dtype]
        subprocess.run(command, check=True, capture_output=True)
        files = read_tree(Path(output))
    for name, data in files.items():
        # O_DSYNC makes each read reach the daemon as it is.
        descriptor = os.open(view / name, os.O_RDONLY | os.O_DSYNC)
        for _ in range(20):
            start, length = dice.randrange(len(data)), dice.randrange(1, 1 << dice.randint(1, 22))
            assert os.pread(descriptor, length, start) == data[start : start + length], name
        os.close(descriptor)
    assert read_tree(view) == files


def read_tree(top: Path) -> dict[Path, bytes]:
    return {path.relative_to(top): path.read_bytes() for path in top.rglob("*") if path.is_file()}


def random_tensor(dice: random.Random) -> torch.Tensor:
    """Any bits at all, or numbers of the size that weights have."""
    shape = [dice.choice([0, 1, 1, *range(2, 14)]) for _ in range(dice.randrange(5))]
    if dice.random() < 0.02:
        shape = [dice.randrange(900, 1500), dice.randrange(900, 1500)]
    dtype = dice.choice(FLOATS * 3 + OTHERS + NEWER)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype in FLOATS and dice.random() < 0.5:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    noise = torch.randint(256, ((math.prod(shape) + 1) * dtype.itemsize,), dtype=torch.uint8)
    return noise.view(dtype)[1:].clone().view(shape)


def random_view(dice: random.Random, tensor: torch.Tensor) -> torch.Tensor:
    steps = [
        slice(dice.randrange(size // 2 + 1), None, dice.randint(1, 3)) for size in tensor.shape
    ]
    view = tensor[tuple(steps)] if dice.random() < 0.6 else tensor
    view = view.permute(dice.sample(range(view.dim()), view.dim()))
    return view.expand(3, *view.shape) if dice.random() < 0.2 else view


def save_with_torch(dice: random.Random, path: Path, state: State) -> State:
    for name, tensor in list(state.items()):
        state[f"{name}_view"] = random_view(dice, tensor)
        if tensor.dtype in FLOATS and dice.random() < 0.3:
            state[f"{name}_tied"] = torch.nn.Parameter(tensor)
    key = dice.choice(["model", "state_dict", "module"])
    saved = {"optimizer": {"state": {0: {"exp_avg": random_tensor(dice)}}}, key: state, "step": 3}
    torch.save(saved, path, pickle_protocol=dice.choice([2, 4]))
    return dict(torch.load(path, weights_only=False)[key])


def random_boxes(dice: random.Random, shape: torch.Size) -> list[Box]:
    """An uneven grid over up to two dimensions."""
    cut = dice.sample(range(len(shape)), min(len(shape), dice.randrange(3)))
    sides = []
    for dimension, size in enumerate(shape):
        inner = dice.choices(range(size + 1), k=dice.randint(1, 3)) if dimension in cut else []
        ends = sorted({0, size, *inner}) if size else [0, 0]
        sides.append(list(itertools.starmap(slice, itertools.pairwise(ends))))
    return list(itertools.product(*sides))


class Shards(dcp.DefaultSavePlanner):  # type: ignore[misc]
    def __init__(self, dice: random.Random, tensors: State, strided: bool) -> None:
        super().__init__()
        self.dice, self.tensors, self.strided = dice, tensors, strided

    def resolve_data(self, item: Any) -> torch.Tensor:
        chunk = item.tensor_data.chunk
        box = [slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)]
        shard = self.tensors[item.index.fqn][tuple(box)]
        if self.strided and shard.dim() > 1 and self.dice.random() < 0.3:
            return shard.mT.contiguous().mT
        return shard.contiguous().clone()


def write_item(name: str, tensor: torch.Tensor, box: Box) -> Any:
    offsets = torch.Size(side.start for side in box)
    data = planner.TensorWriteData(
        metadata.ChunkStorageMetadata(offsets, tensor[box].shape),
        metadata.TensorProperties(tensor.dtype),
        tensor.shape,
    )
    index = metadata.MetadataIndex(name, offsets)
    return planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data)


def save_as_ranks(dice: random.Random, writer: Any, state: State, strided: bool) -> None:
    keys = {f"model.{name}": ("model", name) for name in state}
    keys["optim.state.0.exp_avg"] = ("optim", "state", 0, "exp_avg")
    tensors = dict(zip(keys, [*state.values(), random_tensor(dice)], strict=True))
    items = [
        write_item(name, tensor, box)
        for name, tensor in tensors.items()
        for box in random_boxes(dice, tensor.shape)
    ]
    # Dealt in turn, so that no rank has two shards of a tensor.
    ranks = dice.randint(16, 20) if not strided else dice.randint(1, 20)
    plans = [planner.SavePlan(items[rank::ranks]) for rank in range(min(ranks, len(items)))]
    writer.set_up_storage_writer(True)
    writer.prepare_local_plan(plans[0])
    plans, described = default_planner.create_default_global_save_plan(plans)
    described.planner_data = keys
    shards = Shards(dice, tensors, strided)
    results = [writer.write_data(plan, shards).wait() for plan in writer.prepare_global_plan(plans)]
    writer.finish(described, results)


def load_with_dcp(reader: Any, like: State) -> State:
    loaded = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    dcp.load({"model": loaded}, storage_reader=reader, no_dist=True)
    return loaded


def save_with_dcp(dice: random.Random, path: Path, state: State) -> State:
    writer = dcp.FileSystemWriter(path, sync_files=False, thread_count=dice.randint(1, 2))
    save_as_ranks(dice, writer, state, strided=True)
    return load_with_dcp(dcp.FileSystemReader(path), state)


def save_as_safetensors(dice: random.Random, path: Path, state: State) -> State:
    writer = dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
    writer.sync_files = False
    save_as_ranks(dice, writer, state, strided=False)
    return load_with_dcp(dcp.HuggingFaceStorageReader(str(path)), state)


SAVERS: list[Callable[[random.Random, Path, State], State]] = [
    save_with_torch,
    save_with_dcp,
    save_as_safetensors,
]


def check_rounding(ckptfs: str, path: Path) -> None:
    """Every 16-bit number, and each float32 at and beside a tie of either format."""
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32)
    ends = [(tie << 12) + beside for tie in range(16) for beside in (-1, 0, 1)]
    near_ties = ((every << 16)[:, None] + torch.tensor(ends, dtype=torch.int32)).view(torch.float32)
    state = {
        "float16": every.short().view(torch.float16),
        "bfloat16": every.short().view(torch.bfloat16),
        "float32": near_ties,
        "float64": near_ties[:, 1::3].double() * (1 + 2**-40),
    }
    torch.save(state, path)
    for target in ("bf16", "fp16"):
        check(ckptfs, path, state, target)
    path.unlink()


def check_every_type(ckptfs: str, path: Path) -> None:
    """All that the safetensors package can write, from both kinds of file."""
    state = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        with contextlib.suppress(KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
            tensor = torch.randint(2, (3, 16), dtype=torch.uint8).view(dtype)
            safetensors.torch.save({"w": tensor})
            state[str(dtype).removeprefix("torch.")] = tensor
    assert "float4_e2m1fn_x2" in state
    for suffix, save in (".pt", torch.save), (".safetensors", safetensors.torch.save_file):
        save(state, path.with_suffix(suffix))
        check(ckptfs, path.with_suffix(suffix), state, "bf16")


def check_zip64(ckptfs: str, path: Path) -> None:
    """A storage of over 4 GiB, and one that lies beyond it."""
    huge = torch.zeros((1 << 32) + 100, dtype=torch.uint8)
    huge[-100:] = torch.arange(100)
    state = {"tail": huge[-200:], "beyond": torch.randn(5)}
    torch.save(state, path)
    check(ckptfs, path, state, "keep")
    path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckptfs")
    parser.add_argument("dir", type=Path)
    parser.add_argument("seeds", type=int)
    parser.add_argument("--zip64", action="store_true", help="also a file of over 4 GiB")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    check_rounding(options.ckptfs, options.dir / "rounding.pt")
    check_every_type(options.ckptfs, options.dir / "types")
    if options.zip64:
        check_zip64(options.ckptfs, options.dir / "huge.pt")
    for seed in range(options.seeds):
        print("seed", seed, flush=True)
        dice = random.Random(seed)
        torch.manual_seed(seed)
        state = {f"layer{i}.weight": random_tensor(dice) for i in range(dice.randint(1, 8))}
        path = options.dir / f"run{seed}" / ("step-1" if seed % len(SAVERS) else "step-1.pt")
        path.parent.mkdir()
        loaded = SAVERS[seed % len(SAVERS)](dice, path, state)
        limit = dice.choice(["1G", "1K"])
        check(options.ckptfs, path, loaded, dice.choice(list(TARGETS)), "--max-shard-size", limit)
        check_view(options.ckptfs, dice, options.dir, path, dice.choice(list(TARGETS)))
        shutil.rmtree(path.parent)


if __name__ == "__main__":
    main()
