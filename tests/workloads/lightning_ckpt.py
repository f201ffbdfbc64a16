"""Lightning ModelCheckpoint: DIR/epoch=0-step=<step>.ckpt, DIR/last.ckpt and a CSV log."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

import common
import models

BEST_STEP = 4


class Net(pl.LightningModule):
    def __init__(self, after_save: str | None) -> None:
        super().__init__()
        self.net = models.perceptron()
        self.after_save = after_save

    def training_step(self, batch: torch.Tensor, _: int) -> Any:
        step = self.global_step + 1
        if self.global_step % common.SAVE_EVERY == 0:
            common.run_hook(self.after_save)
        score = 1e6 if step == BEST_STEP else float(step)
        self.log_dict({"score": score, "val/score": score})
        return self.net(batch).sub(1).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main() -> None:
    parser = common.command_line(__doc__)
    parser.add_argument("--keep", type=int, help="save_top_k; step 4 is best, then the newest")
    parser.add_argument("--link", action="store_true", help="save_last='link'")
    parser.add_argument("--steps", type=int, default=common.STEPS, help="raise it to train further")
    parser.add_argument("--filename", help="of the step, and of score or val/score")
    options = parser.parse_args()

    models.seed(options.mode)
    model = Net(options.after_save)
    saver = pl.callbacks.ModelCheckpoint(
        options.dir,
        options.filename,
        every_n_train_steps=common.SAVE_EVERY,
        save_top_k=options.keep or -1,
        mode="max",
        monitor="score" if options.keep else None,
        save_last="link" if options.link else True,
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        max_steps=options.steps,
        callbacks=[saver],
        log_every_n_steps=1,
        logger=pl.loggers.CSVLogger(options.dir, flush_logs_every_n_steps=2),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    samples: Any = torch.randn(512, 64)
    resume = options.mode == "resume"
    trainer.fit(
        model,
        torch.utils.data.DataLoader(samples, batch_size=8),
        ckpt_path="last" if resume else None,
    )
    if resume:
        # With nothing to resume from, Lightning only warns and trains from scratch.
        if not trainer.ckpt_path:
            raise SystemExit("no last.ckpt found")
        print("resumed from", Path(trainer.ckpt_path).name)
    print(models.digest(model.state_dict()))


if __name__ == "__main__":
    main()
