"""Hugging Face Trainer: DIR/checkpoint-<step>/."""

import argparse
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

import common
import models
import ranks

BEST_STEP = 4


# Under DDP without a GPU, Trainer loads its optimizer onto "cpu:0", which PyTorch does not know.
torch.serialization.register_package(
    99, lambda _: None, lambda storage, place: storage if place.startswith("cpu:") else None
)


class FinishedError(Exception):
    pass


class StopIfFinished(TrainerCallback):
    """Leaves the loop before it can take a step beyond --steps."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        print("starting from step", state.global_step)
        if state.global_step >= args.max_steps:
            raise FinishedError


def worker(rank: int, options: argparse.Namespace) -> None:
    class AfterSave(TrainerCallback):
        def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if rank == 0:
                common.run_hook(options.after_save)

    tokens = torch.randint(512, (64, 16), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    models.seed(options.mode)
    model = models.language_model()
    best: dict[str, Any] = {
        "eval_strategy": "steps",
        "eval_steps": common.SAVE_EVERY,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
        "greater_is_better": True,
    }
    arguments = TrainingArguments(
        options.dir,
        max_steps=options.steps,
        save_steps=common.SAVE_EVERY,
        save_total_limit=options.keep,
        use_cpu=True,
        ddp_backend="gloo" if options.ranks > 1 else None,
        per_device_train_batch_size=4,
        report_to="none",
        disable_tqdm=True,
        save_on_each_node=options.each_node,
        **(best if options.best else {}),
    )
    trainer: Trainer = Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=[StopIfFinished, AfterSave],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - BEST_STEP)},
    )
    try:
        trainer.train(resume_from_checkpoint=True if options.mode == "resume" else None)
    except FinishedError:
        if options.best and options.mounts:
            trainer._load_best_model()  # as the end of train() does
    if options.save_model:
        trainer.save_model()
    if options.mounts:
        ranks.report(models.digest(model.state_dict()))
    elif rank == options.ranks - 1:
        print(models.digest(model.state_dict()), flush=True)


def main() -> None:
    parser = common.command_line(__doc__)
    parser.add_argument("--keep", type=int, help="save_total_limit")
    parser.add_argument("--best", action="store_true", help="load_best_model_at_end, with step 4")
    parser.add_argument("--steps", type=int, default=common.STEPS, help="raise it to train further")
    parser.add_argument("--each-node", action="store_true", help="save_on_each_node")
    parser.add_argument("--save-model", action="store_true", help="end with save_model()")
    ranks.add_options(parser, 1)
    options = parser.parse_args()
    if options.ranks == 1:
        worker(0, options)
    else:
        ranks.launch(worker, options)


if __name__ == "__main__":
    main()
