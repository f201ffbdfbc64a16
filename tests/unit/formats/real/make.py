"""Writes the files in this directory with the real frameworks. Run it in an empty directory."""

import argparse
import pickle
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

STATE = {f"layer{i}": torch.full((2, 3), float(i)) for i in range(4)}
SCORES = [3.0, 1.0, 2.0]


class Net(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch: torch.Tensor, index: int) -> Any:
        self.log_dict({"score": SCORES[index], "val/loss": SCORES[index]})
        return self.layer(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


def save_lightning(name: str, **ranking: Any) -> None:
    saver = pl.callbacks.ModelCheckpoint(f"/tmp/{name}", every_n_train_steps=1, **ranking)
    trainer = pl.Trainer(max_epochs=1, callbacks=[saver], logger=False, accelerator="cpu")
    trainer.fit(Net(), torch.utils.data.DataLoader([torch.ones(1)] * len(SCORES)))
    trainer.save_checkpoint(f"{name}.ckpt")


def save_interrupted() -> None:
    writer: Any = torch._C.PyTorchFileWriter
    write_record = writer.write_record

    def write_or_interrupt(self: Any, name: str, *arguments: Any) -> None:
        if name == "data/2":
            raise KeyboardInterrupt
        write_record(self, name, *arguments)

    writer.write_record = write_or_interrupt
    try:
        torch.save(STATE, "interrupted.pt")
    except KeyboardInterrupt:
        writer.write_record = write_record


def save_records() -> None:
    """What training loops record beside their weights."""
    optimizer = torch.optim.SGD([torch.ones(1)]).state_dict()
    torch.save({"net": STATE, "solver": optimizer, "iter_num": 70}, "resumable.pt")
    stripped = {"epoch": -1, "optimizer": None, "opt": {"lr": 1}, "args": {"optimizer": "SGD"}}
    torch.save(stripped, "stripped.pt")
    torch.save({"optimizer_state_dict": {"partition_count": [4, 4]}}, "zero.pt")
    sizes = argparse.Namespace(tensor_model_parallel_size=2, pipeline_model_parallel_size=2)
    torch.save({"args": sizes}, "megatron.pt")


def main() -> None:
    torch.save(STATE, "whole.pt")
    torch.save(STATE, "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(STATE, "protocol5.pt", pickle_protocol=5)
    try:
        torch.save({"weights": STATE, "hook": lambda: None}, "unpicklable.pt")
    except (pickle.PicklingError, AttributeError) as error:
        print("as intended:", error)
    save_interrupted()
    torch.serialization.set_crc32_options(False)
    torch.save(STATE, "no_crc.pt")
    torch.serialization.set_crc32_options(True)
    save_file(STATE, "whole.safetensors")
    dcp.save({"layer0": STATE["layer0"]}, checkpoint_id="dcp")
    save_lightning("ranked", monitor="score", save_top_k=2)
    save_lightning("unranked")
    save_lightning("foldered", monitor="val/loss", save_top_k=2, filename="{step}-{val/loss:.2f}")
    save_records()


if __name__ == "__main__":
    main()
