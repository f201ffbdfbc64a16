"""One rank of a Trainer job under `ckptfs run` and torchrun. It saves and stops on SIGTERM."""

import argparse
import os
import signal
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

import hf_trainer  # noqa: F401 (for its way of loading the optimizer)
import models
import ranks

STEPS = 10


class Preemption(TrainerCallback):
    def __init__(self, linger_at: int | None) -> None:
        self.linger_at = linger_at
        self.signalled = False
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "signalled", True))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        print("starting from step", state.global_step, flush=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.linger_at:
            print("lingering", flush=True)
            while not self.signalled:
                time.sleep(0.05)
        stopping = torch.tensor(int(self.signalled))
        dist.all_reduce(stopping)
        if stopping:
            control.should_save = control.should_training_stop = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--linger-at", type=int, help="a step that lasts until the signal comes")
    options = parser.parse_args()
    tokens = torch.randint(512, (128, 16), generator=torch.Generator().manual_seed(0))
    models.seed("save")
    model = models.language_model()
    arguments = TrainingArguments(
        os.environ["CKPTFS_RUN"],
        max_steps=STEPS,
        save_steps=4,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=4,
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
        callbacks=[Preemption(options.linger_at)],
    ).train(resume_from_checkpoint=os.environ["CKPTFS_RESUME"] or None)
    ranks.report(models.digest(model.state_dict()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
