"""Random work on a mount, beside a plain directory and a model of the policy."""

import os
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from harness.checkpoints import Files, noise, read_files, torch_bytes, trainer_files, write_files
from harness.node import Node
from harness.system import KIB, MIB

KEEP = 2
MIRROR_EVERY = 2
LOOSE_NAMES = ["train.log", "config.yaml", "notes/a.txt"]
SAVE_NAMES = ["last.pt", "previous.pt"]


@dataclass(eq=False)
class Checkpoint:
    name: str
    files: Files
    archived: bool = False
    pinned: bool = False
    removed: bool = False  # here, while other nodes still see it
    tier: str | None = "local"  # None where reads may have fetched it


@dataclass(eq=False)
class Run:
    name: str
    checkpoints: list[Checkpoint] = field(default_factory=list)  # oldest first
    others: Files = field(default_factory=dict)
    since_due: int = 0

    def present(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.checkpoints if not checkpoint.removed]

    def mirror(self, checkpoint: Checkpoint) -> None:
        if not checkpoint.archived:
            checkpoint.archived, checkpoint.tier = True, "both"
            if checkpoint is self.present()[-1]:
                self.since_due = 0

    def apply_policy(self, plain: Path) -> None:
        for checkpoint in self.present()[:-KEEP]:
            if checkpoint.pinned:
                self.mirror(checkpoint)
            if not checkpoint.archived:
                self.checkpoints.remove(checkpoint)
                shutil.rmtree(plain / self.name / checkpoint.name)
            elif checkpoint.tier == "both":
                checkpoint.tier = "archive"
        committed = [checkpoint for checkpoint in self.checkpoints if checkpoint.archived]
        self.checkpoints = [c for c in self.checkpoints if not c.removed or [c] == committed[-1:]]


def write_save(directory: Path, files: Files) -> None:
    """Keeps a file open throughout, so that no stall of the test passes for the save's end."""
    directory.mkdir(exist_ok=True)
    first, *rest = files
    with open(directory / first, "wb") as held_open:
        held_open.write(files[first])
        held_open.flush()
        write_files(directory, {name: files[name] for name in rest})


def sizes(top: Path) -> dict[str, int]:
    paths = (path for path in top.rglob("*") if path.is_file())
    return {str(path.relative_to(top)): path.stat().st_size for path in paths}


def group_saves(files: Files) -> dict[str, Files]:
    """Splits a tree's files into checkpoints and single files, by path."""
    saves: dict[str, Files] = {}
    for path, data in files.items():
        run, name, *inside = path.split("/")
        if name.startswith("checkpoint-"):
            saves.setdefault(f"{run}/{name}", {})["/".join(inside)] = data
        else:
            saves[path] = {"": data}
    return saves


class World:
    """step() does one thing, perhaps kills the daemon soon after, and checks every promise."""

    def __init__(self, node: Node, new_node: Callable[[], Node], plain: Path, seed: int) -> None:
        self.node = node
        self.observer = new_node()
        self.plain = plain
        self.dice = random.Random(seed)
        self.counts: Counter[str] = Counter()
        self.history: list[str] = []
        self.midway: dict[str, Files] = {}  # what a step with two parts held between them
        self.numbers = iter(range(1, 1 << 30))
        self.runs = [Run(f"run{next(self.numbers)}") for _ in range(2)]
        self.node.mount(keep=KEEP, mirror_every=MIRROR_EVERY, settle=0.05, trash=2)
        for run in self.runs:
            self.on_both(lambda root, run=run: (root / run.name / "notes").mkdir(parents=True))
        self.node.wait()

    def on_both(self, action: Callable[[Path], object]) -> None:
        action(self.plain)
        action(self.node.path)

    def new_files(self) -> Files:
        size = self.dice.choices([80 * KIB, 5 * MIB, 17 * MIB], [30, 2, 1])[0]
        return trainer_files(next(self.numbers), size)

    def save(self, run: Run) -> None:
        checkpoint = Checkpoint(f"checkpoint-{next(self.numbers)}", self.new_files())
        self.on_both(lambda root: write_save(root / run.name / checkpoint.name, checkpoint.files))
        run.checkpoints.append(checkpoint)
        run.since_due += 1
        if run.since_due == MIRROR_EVERY:
            run.mirror(checkpoint)

    def save_again(self, run: Run, checkpoint: Checkpoint) -> None:
        checkpoint.files = self.new_files()
        checkpoint.tier = "both" if checkpoint.archived else "local"
        self.on_both(lambda root: write_save(root / run.name / checkpoint.name, checkpoint.files))

    def tear(self, run: Run, checkpoint: Checkpoint) -> None:
        """A writer dies, in a new save or over an old one. A restart undoes it."""
        name = self.dice.choice([checkpoint.name, f"checkpoint-{next(self.numbers)}"])
        files = dict(list(self.new_files().items())[:4])
        write_save(
            self.node / run.name / name, files | {"optimizer.pt": files["optimizer.pt"][:99]}
        )
        checkpoint.tier = None
        self.crash()

    def remove(self, run: Run, checkpoint: Checkpoint) -> None:
        if not checkpoint.pinned:
            self.on_both(lambda root: shutil.rmtree(root / run.name / checkpoint.name))
            checkpoint.removed = True

    def rename(self, run: Run, checkpoint: Checkpoint) -> None:
        old, checkpoint.name = checkpoint.name, f"checkpoint-{next(self.numbers)}"
        self.on_both(lambda root: (root / run.name / old).rename(root / run.name / checkpoint.name))

    def rename_run(self, run: Run) -> None:
        old, run.name = run.name, f"run{next(self.numbers)}"
        self.on_both(lambda root: (root / old).rename(root / run.name))
        run.checkpoints = run.present()
        run.since_due *= bool(run.checkpoints)

    def read(self, run: Run, checkpoint: Checkpoint) -> None:
        assert read_files(self.node / run.name / checkpoint.name) == checkpoint.files
        checkpoint.tier = None if checkpoint.tier == "archive" else checkpoint.tier

    def evict(self, run: Run, checkpoint: Checkpoint) -> None:
        self.node.do("evict", f"{run.name}/{checkpoint.name}", "--timeout", 120)
        run.mirror(checkpoint)
        checkpoint.tier = "archive"

    def pin(self, run: Run, checkpoint: Checkpoint) -> None:
        self.node.do("pin", f"{run.name}/{checkpoint.name}")
        checkpoint.pinned = True

    def write_other(self, run: Run) -> None:
        name = self.dice.choice(LOOSE_NAMES + SAVE_NAMES)
        append = name in LOOSE_NAMES and self.dice.random() < 0.5
        data = (torch_bytes if name in SAVE_NAMES else noise)(70 * KIB, next(self.numbers))
        run.others[name] = (run.others.get(name, b"") if append else b"") + data

        def write(root: Path) -> None:
            with open(root / run.name / name, "ab" if append else "wb") as file:
                file.write(data)

        self.on_both(write)

    def move_other(self, run: Run) -> None:
        old, new = self.dice.sample(self.dice.choice([LOOSE_NAMES, SAVE_NAMES]), 2)
        if old in run.others:
            run.others[new] = run.others.pop(old)
            self.on_both(lambda root: os.replace(root / run.name / old, root / run.name / new))
            self.midway = self.committed()
            if self.dice.random() < 0.5:
                self.write_other(run)

    def remove_other(self, run: Run) -> None:
        name = self.dice.choice(LOOSE_NAMES + SAVE_NAMES)
        if run.others.pop(name, None):
            self.on_both(lambda root: (root / run.name / name).unlink())

    def remount(self, _: Run) -> None:
        self.node.remount()
        for run in self.runs:
            for newest in run.present()[-1:]:
                run.mirror(newest)

    def replace_node(self, _: Run) -> None:
        self.counts["kills"] += 1
        self.node.replace()
        for run in self.runs:
            run.checkpoints = [checkpoint for checkpoint in run.checkpoints if checkpoint.archived]
            run.since_due = 0
            for directory in (self.plain / run.name).glob("checkpoint-*"):
                shutil.rmtree(directory)
            for checkpoint in run.checkpoints:
                checkpoint.removed, checkpoint.tier = False, None
                write_files(self.plain / run.name / checkpoint.name, checkpoint.files)

    def crash(self) -> None:
        self.counts["kills"] += 1
        self.node.kill()
        self.node.remount()

    def committed(self) -> dict[str, Files]:
        saves = {}
        for run in self.runs:
            saves |= {f"{run.name}/{c.name}": c.files for c in run.checkpoints if c.archived}
            saves |= {f"{run.name}/{name}": {"": data} for name, data in run.others.items()}
        return saves

    def seen_from_a_new_node(self) -> dict[str, Files]:
        self.observer.mount(read_only=True)
        try:
            return group_saves(read_files(self.observer.path))
        finally:
            self.observer.lose()

    def check_interrupted(self, before: dict[str, Files], after: dict[str, Files]) -> None:
        """Each name shows what it had or what it will have, and what is in both is never away."""
        seen = self.seen_from_a_new_node()
        for path, files in seen.items():
            known = (before.get(path), self.midway.get(path), after.get(path))
            assert files in known, f"{path} is not a whole save"
        for path, files in before.items():
            assert path not in after or path in seen, f"{path} is missing"
            renamed = "/checkpoint-" in path and files in after.values()
            assert not renamed or files in seen.values(), f"{path} has neither of its names"

    def check_settled(self) -> None:
        assert sizes(self.node.path) == sizes(self.plain)
        rows = [row for row in self.node.ls() if row["state"] != "torn"]
        assert all(row["state"] == "sealed" for row in rows), rows
        for run in self.runs:
            prefix = f"{run.name}/checkpoint-"
            tiers = {row["path"]: row["tier"] for row in rows if row["path"].startswith(prefix)}
            assert list(tiers) == [f"{run.name}/{c.name}" for c in run.present()]
            for checkpoint, tier in zip(run.present(), tiers.values(), strict=True):
                assert (tier != "local") == checkpoint.archived, (checkpoint.name, tier)
                assert checkpoint.tier in (tier, None), (checkpoint.name, tier)

    def act(self) -> None:
        run = self.dice.choice(self.runs)
        on_run = [self.save] * 8 + [self.write_other] * 3 + [self.move_other] * 2
        on_run += [self.remove_other, self.rename_run, self.remount, self.replace_node]
        on_checkpoint = [self.save_again, self.remove, self.remove, self.rename, self.read]
        on_checkpoint += [self.tear, self.evict, self.remove, self.pin]
        if run.present() and self.dice.random() < 0.4:
            action, checkpoint = self.dice.choice(on_checkpoint), self.dice.choice(run.present())
            self.history.append(f"{action.__name__} {run.name}/{checkpoint.name}")
            action(run, checkpoint)
        else:
            run_action = self.dice.choice(on_run)
            self.history.append(f"{run_action.__name__} {run.name}")
            run_action(run)

    def step(self, kill_chance: float) -> None:
        self.counts["steps"] += 1
        before = self.midway = self.committed()
        self.act()
        for run in self.runs:
            run.apply_policy(self.plain)
        while self.dice.random() < kill_chance:
            time.sleep(self.dice.random() ** 2 * 0.3)
            self.history.append("kill")
            self.counts["kills"] += 1
            self.node.kill()
            self.check_interrupted(before, self.committed())
            self.node.remount()
        self.node.do("wait", "", "--timeout", 120)
        self.check_settled()

    def finish(self) -> None:
        committed = self.committed()
        assert read_files(self.node.path) == read_files(self.plain)
        assert self.seen_from_a_new_node() == committed
        assert group_saves(self.node.archive.files(".")) == committed
