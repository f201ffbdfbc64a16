"""Seeded layouts that no table lists: a few saves, a writer that is killed, and a lost node."""

import random
from dataclasses import dataclass

import pytest

from harness.archives import DirectoryArchive
from harness.checkpoints import noise, safetensors_bytes, torch_bytes
from harness.scenes import in_new_process, listing
from harness.system import KIB

SIZE = 80 * KIB
FORMATS = {
    ".pt": torch_bytes,
    ".pth": torch_bytes,
    ".safetensors": safetensors_bytes,
    "_weights.msgpack": noise,
}


@dataclass
class Layout:
    name: str  # of a save's directory, or the start of its files' names
    flat: bool
    files: list[str]  # in the order of writing
    pointer: str | None

    def paths(self, step):
        return [self.name.format(step) + ("_" if self.flat else "/") + file for file in self.files]


def make_layout(dice):
    word = dice.choice(["step_", "step-", "iter", "ckpt-", "checkpoint_", "epoch_", "run_step="])
    name = word + dice.choice(["{}", "{:06}"])
    ranks = range(dice.randint(1, 3))
    if dice.random() < 0.2:
        return Layout(name, True, [f"rank{rank}.pt" for rank in ranks], None)
    files = []
    for part in dice.sample(
        ["policy", "value", "net", "encoder", "ema", "teacher"], dice.randint(1, 3)
    ):
        folder = dice.choice(["", f"{part}/", f"state/{part}/"])
        ending = dice.choice(list(FORMATS))
        label = dice.choice(["_rank{}", "-shard_{}", "_{}"])
        files += [folder + part + label.format(rank) + ending for rank in ranks]
    if dice.random() < 0.5:
        files.insert(dice.randrange(len(files) + 1), dice.choice(["args.yaml", "meta.json"]))
    if dice.random() < 0.3:
        files.append(dice.choice(["DONE", "_SUCCESS", "commit.ok"]))
    return Layout(
        name, False, files, dice.choice([None, None, "latest", "last_checkpoint", "link"])
    )


def contents(layout, step):
    def make(path):
        maker = next((FORMATS[ending] for ending in FORMATS if path.endswith(ending)), None)
        return maker(SIZE, (step, path)) if maker else b"{}"

    return {path: make(path) for path in layout.paths(step)}


def save(run, layout, step, cut=None):
    """`cut` is the file at which the writer is killed, and how much of that is written, or None."""
    for number, (path, data) in enumerate(contents(layout, step).items()):
        (run / path).parent.mkdir(parents=True, exist_ok=True)
        if cut and cut[0] == number:
            if cut[1] is not None and len(data) > KIB:
                (run / path).write_bytes(data[: int(cut[1] * len(data))])
            return
        (run / path).write_bytes(data)
    if layout.pointer == "link":
        (run / "last.tmp").symlink_to(layout.name.format(step))
        (run / "last.tmp").replace(run / "last")
    elif layout.pointer:
        (run / layout.pointer).write_text(layout.name.format(step))


def assert_whole(node, layout, step):
    assert layout.paths(step)[0].split("/")[0] in listing(node / "run")
    for path, data in contents(layout, step).items():
        assert (node / "run" / path).read_bytes() == data


def assert_resumes_from(node, layout, step):
    assert node.latest("run").name in {path.split("/")[0] for path in layout.paths(step)}
    assert_whole(node, layout, step)


def tell(node, seed):
    dice = random.Random(seed)
    layout = make_layout(dice)
    keep = dice.randint(1, 2)
    steps = [10 * n for n in range(1, dice.randint(2, 4))]
    print(seed, layout, keep, steps)
    node.mount(keep=keep, mirror_every=dice.randint(1, 3), settle=0.05)

    def train(whole, cut_step):
        cut = (dice.randrange(len(layout.files)), dice.choice([None, None, 0, 0.5, 0.9]))
        print("cut", cut_step, cut)

        def run():
            for step in whole:
                save(node / "run", layout, step)
                node.wait("run")
            save(node / "run", layout, cut_step, cut)

        in_new_process(run)
        node.wait("run")
        for step in steps[-keep:] if whole else steps[-1:]:
            assert_whole(node, layout, step)

    train(steps, steps[-1] + 10)
    if dice.random() < 0.5:
        assert_resumes_from(node, layout, steps[-1])
        train([], steps[-1] + dice.choice([10, 15]))
    node.do("wait", "run", "--archived", check=False)
    assert_resumes_from(node.replace(), layout, steps[-1])

    train([], steps[-1] + 20)
    assert_resumes_from(node, layout, steps[-1])
    # Without a refusal, the weights come from the whole save. test_finish_random.py counts them.
    if node.do("finish", "run", "--force", check=False).returncode == 0:
        receipt = (node / "run/weights/finish.json").read_text()
        assert layout.name.format(steps[-1]) in receipt
    else:
        assert_whole(node, layout, steps[-1])
    node.unmount()


@pytest.mark.long
@pytest.mark.parametrize("group", range(4))
def test_a_cut_save_is_never_resumed_from_and_displaces_no_whole_one(
    new_node, scratch, long_run, tally, group
):
    for seed in range(group, 240 if long_run else 8, 4):
        tell(new_node(DirectoryArchive(scratch / f"archive{seed}")), seed)
        tally["random layouts with a killed writer"] += 1
