"""sentence-transformers' trainer: DIR/checkpoint-<step>/, with 1_Pooling/ and 2_Dense/ inside.

The digest is of the embeddings of some sentences. The mode `embed` only loads the model in DIR.
"""

import argparse
import tempfile
from typing import Any

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from transformers import BertConfig, BertModel, BertTokenizer, TrainerCallback

import common
import models

WORDS = [f"word{number}" for number in range(32)]
SENTENCES = [" ".join(WORDS[start : start + 4]) for start in range(len(WORDS))]
WIDTH = 64


def new_model() -> Any:
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
    )
    with tempfile.TemporaryDirectory() as base:
        BertModel(config).save_pretrained(base)
        BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(base)
        encoder = modules.Transformer(base)
    head = [modules.Pooling(WIDTH), modules.Dense(WIDTH, WIDTH), modules.Normalize()]
    return SentenceTransformer(modules=[encoder, *head], device="cpu")


def train(options: argparse.Namespace) -> Any:
    class Progress(TrainerCallback):
        def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            print("starting from step", state.global_step)

        def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            common.run_hook(options.after_save)

    models.seed(options.mode)
    model = new_model()
    arguments = SentenceTransformerTrainingArguments(
        options.dir,
        max_steps=options.steps,
        save_steps=common.SAVE_EVERY,
        learning_rate=1e-3,
        use_cpu=True,
        per_device_train_batch_size=4,
        report_to="none",
        disable_tqdm=True,
    )
    SentenceTransformerTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_dict({"anchor": SENTENCES[1:], "positive": SENTENCES[:-1]}),
        loss=losses.MultipleNegativesRankingLoss(model),
        callbacks=[Progress],
    ).train(resume_from_checkpoint=True if options.mode == "resume" else None)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["save", "resume", "embed"])
    parser.add_argument("dir")
    parser.add_argument("--after-save", help="a command that stands for the time between saves")
    parser.add_argument("--steps", type=int, default=common.STEPS)
    options = parser.parse_args()
    only_loads = options.mode == "embed"
    model = SentenceTransformer(options.dir, device="cpu") if only_loads else train(options)
    print(common.digest({"embeddings": model.encode(SENTENCES)}))


if __name__ == "__main__":
    main()
