"""The row of `ckptfs run`. As a program, this file is the command that it runs."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch

import local
import ranks
from harness.namespaces import USER, as_ordinary_user
from harness.node import ckptfs
from harness.system import BINARY
from local import CONTROL, PLAIN
from method import Bench, Report
from payload import make_state

RUN = "ckptfs run"


def measure(bench: Bench) -> None:
    torch.set_num_threads(1)
    size = bench.scaled(local.SAVE_SIZE)
    state = make_state(size)
    places = {PLAIN: bench.directory / "plain", CONTROL: bench.directory / "control"}
    for place in places.values():
        place.mkdir()
    places[RUN] = Path(os.environ["CKPTFS_RUN"])
    with ranks.start(bench.directory, size) as pair:
        cycles = {name: partial(local.cycle, at, state, size, pair) for name, at in places.items()}
        best = local.best_times(bench, cycles, rounds=8)
    assert json.loads(ckptfs("status", places[RUN], "--json").stdout)["preload"]["files_written"]
    print(json.dumps(best))


def run(bench: Bench) -> None:
    """Saves, warm loads and 4 KiB writes, as an ordinary user under `ckptfs run`."""
    home = bench.directory
    (home / "archive").mkdir()
    become = []
    if os.geteuid() == 0:
        become = as_ordinary_user(home, f"chown -R {USER}:{USER} .")
    line = [BINARY, "run", home / "ckpt/run", "--archive", home / "archive"]
    line += ["--mountpoint", home / "ckpt", "--cache", home / "cache", "--"]
    command = [sys.executable, __file__, home, str(bench.shrink)]
    best = json.loads(subprocess.check_output(list(map(str, [*become, *line, *command]))))
    local.show_ratios(bench, best, "As an ordinary user, saves and warm loads")
    for what, works in local.KINDS.items():
        ratio = local.worst(best, RUN, works)
        bench.report.at_most(f"{what} under `ckptfs run`, over a plain directory", ratio, 1.05)


if __name__ == "__main__":
    measure(Bench(Path(sys.argv[1]), Report(), int(sys.argv[2])))
