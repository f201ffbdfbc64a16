"""Many callers at once on one mount. `./run stress` runs this under ThreadSanitizer."""

import json
import mmap
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import noise, read_files, save_trainer, torch_bytes
from harness.system import KIB, MIB

pytestmark = [pytest.mark.both_data_paths, pytest.mark.long]

SIZE = 192 * KIB


class Load:
    """Each writer has a directory of its own, and keeps `expected` true of it."""

    def __init__(self, node, rounds):
        self.node = node
        self.rounds = rounds
        self.expected = {}
        self.done = threading.Event()
        self.shelf = {step: save_trainer(node / "shelf", step, 5 * MIB) for step in (1, 2)}
        for step, files in self.shelf.items():
            self.expect(f"shelf/checkpoint-{step}", files)
        node.do("evict", "shelf")

    def expect(self, directory, files):
        self.expected |= {f"{directory}/{name}": data for name, data in files.items()}

    def pause(self, run, step):
        """Some steps meet a sealed or evicted predecessor, and others one that is settling."""
        if step % 3 == 0:
            self.node.do("evict" if step % 2 else "mirror", run)

    def rotate(self):
        kept = {}
        for step in range(1, 2 * self.rounds + 1):
            kept[step] = save_trainer(self.node / "rotate", step, SIZE)
            oldest = min(kept)
            path = self.node / f"rotate/checkpoint-{oldest}"
            assert read_files(path) == kept[oldest]
            if len(kept) > 3:
                shutil.rmtree(path)
                del kept[oldest]
            self.pause("rotate", step)
        for step, files in kept.items():
            self.expect(f"rotate/checkpoint-{step}", files)

    def overwrite(self):
        for step in range(1, self.rounds + 1):
            files = save_trainer(self.node / "overwrite", 1, SIZE, seed=step)
            self.pause("overwrite", step)
            assert read_files(self.node / "overwrite/checkpoint-1") == files
        self.expect("overwrite/checkpoint-1", files)

    def rename(self):
        run = self.node / "rename0"
        files = save_trainer(run, 0, SIZE)
        for step in range(1, self.rounds + 1):
            (run / f"checkpoint-{step - 1}").rename(run / f"checkpoint-{step}")
            if step % 2:
                run = run.rename(self.node / f"rename{step}")
            self.pause(run.name, step)
            assert read_files(run / f"checkpoint-{step}") == files
        self.expect(f"{run.name}/checkpoint-{step}", files)

    def replace(self):
        (run := self.node / "replace").mkdir()
        for step in range(1, self.rounds + 1):
            (run / "last.pt.tmp").write_bytes(data := torch_bytes(SIZE, step))
            (run / "last.pt.tmp").rename(run / "last.pt")
            with open(run / "last.pt", "rb") as early:
                self.pause("replace", step)
                assert early.read() == data
        self.expected["replace/last.pt"] = data

    def append(self):
        (self.node / "append").mkdir()
        log, data = self.node / "append/train.log", b""
        for step in range(1, self.rounds + 1):
            with open(log, "ab") as file:
                file.write(more := noise(SIZE, step))
            data += more
            self.pause("append", step)
            assert log.read_bytes() == data
        self.expected["append/train.log"] = data

    def scribble(self):
        (self.node / "scribble").mkdir()
        path, data = self.node / "scribble/table.dat", bytearray(MIB)
        path.write_bytes(data)
        for step in range(1, self.rounds + 1):
            at = random.Random(step).randrange(MIB - SIZE)
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
                view[at : at + SIZE] = data[at : at + SIZE] = noise(SIZE, step)
                view.flush()
            self.pause("scribble", step)
            assert path.read_bytes() == bytes(data)
        self.expected["scribble/table.dat"] = bytes(data)

    def read_shelf(self, dice):
        step = dice.choice(list(self.shelf))
        data = self.shelf[step]["model.safetensors"]
        at = dice.randrange(len(data))
        with open(self.node / f"shelf/checkpoint-{step}/model.safetensors", "rb") as file:
            if dice.random() < 0.5:
                assert os.pread(file.fileno(), SIZE, at) == data[at : at + SIZE]
            else:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as view:
                    assert view[at : at + SIZE] == data[at : at + SIZE]

    def command_shelf(self, dice):
        command = dice.choice(["evict", "evict", "fetch", "verify", "latest", "pin", "unpin"])
        self.node.do(command, "shelf")

    def look(self, dice):
        json.loads(self.node.do(dice.choice(["ls", "status"]), "", "--json").stdout)
        for _ in os.walk(self.node.path):
            pass

    def repeat(self, action, seed):
        dice = random.Random(seed)
        for _ in range(40 * self.rounds):
            action(dice)
            if self.done.wait(0.02):
                return

    def run(self):
        writers = self.rotate, self.overwrite, self.rename, self.replace, self.append, self.scribble
        others = self.read_shelf, self.read_shelf, self.command_shelf, self.look
        with ThreadPoolExecutor(len(writers) + len(others)) as pool:
            background = [pool.submit(self.repeat, act, seed) for seed, act in enumerate(others)]
            try:
                for future in [pool.submit(writer) for writer in writers]:
                    future.result()
            finally:
                self.done.set()
            for future in background:
                future.result()


def test_every_read_and_the_archive_are_right_under_load(node, archive, long_run):
    load = Load(node.mount(keep=2, settle=0.05), rounds=300 if long_run else 9)
    load.run()
    node.do("mirror")
    node.do("verify")
    assert read_files(node.path) == load.expected
    assert {key: archive.read(key) for key in archive.keys()} == load.expected  # noqa: SIM118
    node.unmount()
    assert read_files(node.replace().path) == load.expected
