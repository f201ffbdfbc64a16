"""Seeded random layouts: no weight of the last save is missing after `finish` and a lost node.

Every tensor has bytes of its own, so it is looked for in all that is left, whatever the format.
"""

import random
import string

import numpy as np
import pytest

from harness.checkpoints import read_files, write_files
from harness.tensors import Call, Name, safetensors, save_dcp, split, torch_save

MODEL_KEYS = ["model", "state_dict", "module", "model_state_dict"]
# Some only sound like training state.
WORDS = [
    *["ema", "head", "teacher", "adapter", "critic", "state_dict_ema", "extra", "weights"],
    *["sampler", "feature_scaler", "noise_scheduler", "callbacks", "train_state", "opt", "metrics"],
    *["custom_checkpoint_0", "model_and_optimizer", "2_Dense", "best", "logs"],
]
FOLDERS = ["checkpoint-{}", "step_{}", "iter{}", "epoch={}.ckpt"]
FILES = ["ckpt_{}.pt", "model_step{}.pth", "epoch{}.ckpt", "checkpoint-{}.pth.tar"]
OVERWRITTEN = ["ckpt.pt", "last.pth.tar", "latest.pt"]
RUNS_PER_TEST = 10


class Layout:
    """The same seed gives the same names at every step, and other values."""

    def __init__(self, seed, step):
        self.dice = random.Random(seed)
        self.values = np.random.default_rng([seed, step])
        self.step = step
        self.weights = []
        self.moments = []
        self.used = set()

    def word(self):
        while True:
            invented = "".join(self.dice.choices(string.ascii_lowercase, k=7))
            word = self.dice.choice([invented, self.dice.choice(WORDS)])
            if word not in self.used:
                self.used.add(word)
                return word

    def array(self, group):
        group.append(self.values.random((2, self.dice.randint(2, 9)), "float32"))
        return group[-1]

    def parameters(self):
        count = self.dice.randint(1, 3)
        return {f"layer{i}.weight": self.array(self.weights) for i in range(count)}

    def optimizer(self):
        return {"state": {0: {"exp_avg": self.array(self.moments)}}}

    def second_set(self, depth=0):
        kind = self.dice.choices(["flat", "list", "bare", "nested", "object"], [8, 2, 2, 4, 1])[0]
        if kind == "nested" and depth < 3:
            return {self.word(): self.second_set(depth + 1)}
        if kind == "object":
            return Call(Name("my", "Average"), (), {"shadow": self.parameters()})
        if kind == "list":
            return [self.array(self.weights)]
        return self.array(self.weights) if kind == "bare" else self.parameters()

    def state(self):
        key = self.dice.choice([*MODEL_KEYS, self.word()])
        state = {key: self.parameters(), "optimizer": self.optimizer(), "epoch": self.step}
        return state | {self.word(): self.second_set() for _ in range(self.dice.randint(0, 3))}

    def write_model(self, directory):
        kind = self.dice.choice(["pretrained", "torch", "dcp"])
        if kind == "pretrained":
            files = {"config.json": b"{}", "model.safetensors": safetensors(self.parameters())}
            write_files(directory, files | {"optimizer.pt": torch_save(self.optimizer())})
        elif kind == "torch":
            name = self.dice.choice(["model", self.word()])
            write_files(directory, {f"{name}.pt": torch_save(self.state())})
        else:
            keys = ["model", *(self.word() for _ in range(self.dice.randint(0, 2)))]
            arrays = {(key, "w"): self.array(self.weights) for key in keys}
            arrays["optimizer", "w"] = self.array(self.moments)
            save_dcp(directory, {keys: (a, split(a.shape, 2)) for keys, a in arrays.items()})

    def write_others(self, directory):
        for _ in range(self.dice.randint(0, 4)):
            path = "/".join(self.word() for _ in range(self.dice.choice([1, 1, 2, 3])))
            ending = self.dice.choice([".pt", ".bin", ".safetensors", "/model.safetensors", ".npy"])
            if ending == ".npy":
                data = self.array(self.weights).tobytes()
            elif ending.endswith(".safetensors"):
                data = safetensors(self.parameters())
            else:
                data = torch_save(self.second_set())
            write_files(directory, {path + ending: data})

    def write(self, run):
        if self.dice.random() < 0.6:
            directory = run / self.dice.choice(FOLDERS).format(self.step)
            self.write_model(directory / self.dice.choice(["", "", "model"]))
            self.write_others(directory)
            return
        siblings = [f"{self.word()}_step{{}}.pt" for _ in range(self.dice.choice([0, 0, 1, 2]))]
        names = [self.dice.choice(FILES + OVERWRITTEN), *siblings]
        self.dice.shuffle(names)
        write_files(run, {name.format(self.step): torch_save(self.state()) for name in names})


def is_among(array, files):
    """By rows, which is how DCP's ranks divide it."""
    return all(any(row.tobytes() in data for data in files.values()) for row in array)


def pytest_generate_tests(metafunc):
    tests = 100 if metafunc.config.getoption("long") else 2
    metafunc.parametrize("first", range(0, tests * RUNS_PER_TEST, RUNS_PER_TEST))


@pytest.mark.long
@pytest.mark.plain
def test_no_weight_is_missing_after_finish(node, first, tally):
    node.mount(settle=0.02)
    seeds = range(first, first + RUNS_PER_TEST)
    for step in 1, 2:
        layouts = {seed: Layout(seed, step) for seed in seeds}
        for seed, layout in layouts.items():
            layout.write(node / f"run{seed}")
        node.wait()
    said = {}
    for seed in seeds:
        result = node.do("finish", f"run{seed}", check=False)
        said[seed] = result.stdout + result.stderr
        # The mount does not take every random folder for a checkpoint.
        assert result.returncode == 0 or "has no checkpoints" in result.stderr, said[seed]

    node.replace()
    stripped = 0
    for seed, layout in layouts.items():
        left = read_files(node / f"run{seed}")
        assert all(is_among(array, left) for array in layout.weights), (seed, said[seed])
        stripped += not any(is_among(array, left) for array in layout.moments)
        tally["weight tensors found after finish"] += len(layout.weights)
    tally["random runs finished"] += len(seeds)
    tally["random runs stripped of all optimizer state"] += stripped
    assert stripped > 0, "keeping everything would pass too"
