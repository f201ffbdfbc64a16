"""timm's CheckpointSaver: DIR/checkpoint-<epoch>.pth.tar, last.pth.tar and model_best.pth.tar.

`resume` takes the path of a checkpoint, and trains for the epochs that are left. `outputs` takes a
file of weights.
"""

import torch
from timm.models import ResNet, load_checkpoint, resume_checkpoint
from timm.models.resnet import BasicBlock
from timm.utils import CheckpointSaver

import common
import models

BEST_EPOCH = 1


def train_epoch(model: torch.nn.Module, optimizer: torch.optim.Optimizer, epoch: int) -> None:
    images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(epoch))
    optimizer.zero_grad()
    model.train()(images).sub(1).square().mean().backward()
    optimizer.step()


def main() -> None:
    parser = common.command_line(__doc__, "outputs")
    parser.add_argument("--source", help="the file to load")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--keep", type=int, default=10, help="max_history")
    options = parser.parse_args()

    models.seed(options.mode)
    model = ResNet(BasicBlock, (1, 1, 1, 1), channels=(8, 16, 32, 64), num_classes=4)
    optimizer = torch.optim.AdamW(model.parameters())
    if options.mode == "outputs":
        load_checkpoint(model, options.source)
    else:
        first = resume_checkpoint(model, options.source, optimizer) if options.source else 0
        print("first epoch", first)
        saver = CheckpointSaver(
            model, optimizer, checkpoint_dir=options.dir, max_history=options.keep
        )
        if options.source:
            saver.load_state_dict_from_checkpoint(options.source)
        for epoch in range(first, options.epochs):
            train_epoch(model, optimizer, epoch)
            saver.save_checkpoint(epoch, metric=100.0 if epoch == BEST_EPOCH else float(epoch))
            common.run_hook(options.after_save)
    print(models.digest({"outputs": model.eval()(torch.ones(1, 3, 16, 16))}))


if __name__ == "__main__":
    main()
