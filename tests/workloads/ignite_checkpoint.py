"""Ignite's Checkpoint: DIR/checkpoint_<epoch>.pt, and DIR/best_checkpoint_<epoch>_acc=<score>.pt.

The best ones have no optimizer. `resume` takes the path of a checkpoint, and trains for the epochs
that are left. `outputs` takes a safetensors file.
"""

import argparse
from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, global_step_from_engine
from safetensors.torch import load_file

import common
import models

BEST_EPOCH = 2


def score(trainer: Engine) -> float:
    return 0.9 if trainer.state.epoch == BEST_EPOCH else trainer.state.epoch / 100


def train(options: argparse.Namespace, model: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters())

    def step(engine: Engine, _: object) -> float:
        torch.manual_seed(engine.state.iteration)
        return models.train_step(model, optimizer)

    trainer = Engine(step)
    state = {"model": model, "optimizer": optimizer, "trainer": trainer}
    if options.source:
        Checkpoint.load_objects(state, options.source)
    print("epochs done", trainer.state.epoch)

    disk = DiskSaver(options.dir, require_empty=False)
    shared: Any = {"global_step_transform": global_step_from_engine(trainer)}
    newest = Checkpoint(state, disk, n_saved=options.keep, **shared)
    weights = {"model": model, "trainer": trainer}
    best = Checkpoint(weights, disk, "best", score, "acc", n_saved=options.keep_best, **shared)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, newest)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, best)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: common.run_hook(options.after_save))
    trainer.state.max_epochs = options.epochs
    trainer.run(range(2), max_epochs=options.epochs)


def main() -> None:
    parser = common.command_line(__doc__, "outputs")
    parser.add_argument("--source", help="the file to load")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--keep", type=int, help="n_saved")
    parser.add_argument("--keep-best", type=int, default=1, help="n_saved, by score")
    options = parser.parse_args()

    models.seed(options.mode)
    model = models.perceptron(128)
    if options.mode == "outputs":
        model.load_state_dict(load_file(options.source))
    else:
        train(options, model)
    print(models.digest({"outputs": model(torch.ones(1, 64))}))


if __name__ == "__main__":
    main()
