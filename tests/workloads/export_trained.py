"""Saves with the real frameworks, exports, and checks that from_pretrained gives the same logits.

With --pretrained, that model is trained by two FSDP ranks. Without, a tiny one is saved every way.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import models

RANKS = 2
TOKENS = torch.arange(8).view(1, 8)


def logits(model: Any) -> Any:
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def compare(folder: Path, expected: torch.Tensor, name: str) -> None:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    assert torch.equal(logits(model), expected), name
    print("same logits:", name)


def export(ckptfs: str, checkpoint: Path, expected: torch.Tensor, *flags: object) -> Path:
    output = checkpoint.with_name(f"{checkpoint.name}-exported")
    subprocess.run([ckptfs, "export", checkpoint, output, *map(str, flags)], check=True)
    compare(output, expected, checkpoint.name)
    return output


def train_rank(rank: int, rendezvous: str, model: Any, root: Path, every_way: bool) -> None:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    # FSDP splits only the first dimension unevenly.
    placement = (lambda parameter: Shard(parameter.dim() - 1)) if every_way else None
    for part in (*model.transformer.h, model):
        fully_shard(part, mesh=mesh, shard_placement_fn=placement)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
    model.train()(TOKENS + rank, labels=TOKENS + rank).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(root / "fsdp", sync_files=False))
    if every_way:
        dcp.save(state, checkpoint_id=root / "no-collectives", use_collectives=False)
        writer = dcp.HuggingFaceStorageWriter(str(root / "per-rank"), save_distributed=True)
        del weights["lm_head.weight"]  # tied, which this writer refuses
        dcp.save(weights, storage_writer=writer)
    trained = logits(model)
    if rank == 0:
        torch.save(trained, root / "logits")
    dist.destroy_process_group()


def train_with_fsdp(model: Any, root: Path, every_way: bool) -> Any:
    """The logits of the trained model."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"file://{scratch}/store", model, root, every_way)
        torch.multiprocessing.start_processes(train_rank, arguments, RANKS, start_method="fork")
    return torch.load(root / "logits")


def check_pretrained(ckptfs: str, root: Path, original: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    trained = train_with_fsdp(model, root, every_way=False)
    assert not torch.equal(trained, logits(model)), "training changed nothing"
    output = export(
        ckptfs, root / "fsdp", trained, "--config", original, "--max-shard-size", "200M"
    )
    tokenizers = [transformers.AutoTokenizer.from_pretrained(path) for path in (output, original)]
    assert tokenizers[0].encode("Hello, world") == tokenizers[1].encode("Hello, world") != []


def save_with_trainer(model: Any, root: Path) -> Path:
    arguments = transformers.TrainingArguments(
        root, max_steps=1, save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return root / "checkpoint-1"


def save_with_accelerate(model: Any, root: Path) -> Path:
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    return Path(accelerator.save_state(str(root / "accelerate")))


def save_with_lightning(model: Any, root: Path) -> Path:
    import pytorch_lightning as pl

    class Wrapper(pl.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.loss = torch.nn.CrossEntropyLoss(weight=torch.rand(model.config.vocab_size))

        def training_step(self, batch: torch.Tensor) -> Any:
            return self.loss(self.model(batch).logits.transpose(1, 2), batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_steps=1, accelerator="cpu", **quiet)
    trainer.fit(Wrapper(), torch.utils.data.DataLoader(TOKENS))
    trainer.save_checkpoint(root / "lightning.ckpt")
    return root / "lightning.ckpt"


def check_every_way(ckptfs: str, root: Path) -> None:
    model = models.language_model()
    model.config.dtype = torch.float32
    model.config.save_pretrained(root)
    trained = train_with_fsdp(model, root, every_way=True)
    for name in ("fsdp", "no-collectives", "per-rank"):
        export(ckptfs, root / name, trained)
    shutil.copytree(root / "fsdp", root / "nested/pytorch_model_fsdp_0")
    export(ckptfs, root / "nested", trained)

    savers: list[Callable[[Any, Path], Path]] = [
        save_with_trainer,
        save_with_accelerate,
        save_with_lightning,
    ]
    for save in savers:
        checkpoint = save(model, root)
        shutil.rmtree(export(ckptfs, checkpoint, logits(model)))
    export(ckptfs, checkpoint, logits(model.bfloat16()), "--dtype", "bf16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ckptfs")
    parser.add_argument("dir", type=Path)
    parser.add_argument("--pretrained", type=Path)
    parser.add_argument("--load", type=Path, help="only compare this with the logits in DIR")
    options = parser.parse_args()
    models.seed("save")
    if options.load:
        compare(options.load, torch.load(options.dir / "logits"), options.load.name)
    elif options.pretrained:
        check_pretrained(options.ckptfs, options.dir, options.pretrained)
    else:
        check_every_way(options.ckptfs, options.dir)


if __name__ == "__main__":
    main()
