"""The rows about models that need no consolidation: ZeRO's export, and the .weights/ view."""

import json
import math
import shutil
import struct
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from export import RANKS, run, save_rank
from harness.archives import DirectoryArchive
from harness.memory import peak_bytes
from harness.node import Node
from harness.scenes import du
from harness.system import BINARY, MIB
from harness.tensors import random_array, save_dcp, split
from harness.workloads import EXTRAS, workload_command
from method import GIB, Bench, Cost, peak_memory, race, size_text, timed, variables

ROUNDS = 4
# DeepSpeed's ranks listen on every interface.
OFFLINE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up; exec "$@"', "-"]


def then_remove(output: Path, action: Callable[[], object]) -> Cost:
    cost = timed(action)
    shutil.rmtree(output)
    return cost


def zero(bench: Bench) -> None:
    """export of DeepSpeed's partitions, beside zero_to_fp32.py"""
    if not EXTRAS:
        print("zero is skipped: DeepSpeed is not installed", file=sys.stderr)
        return
    size, rows = bench.scaled(GIB), []
    saved, output = bench.directory / "run", bench.directory / "output"
    for stage in 2, 3:
        options = ["--stage", stage, "--steps", 2, "--width", math.isqrt(size // 4)]
        ours = [BINARY, "export", saved / "global_step2", output, "--no-sync"]
        theirs = [sys.executable, saved / "zero_to_fp32.py", saved, output, "--safe_serialization"]
        with variables({"PYTHONPATH": EXTRAS, "DS_ACCELERATOR": "cpu"}):
            run([*OFFLINE, *workload_command("deepspeed_zero", "save", saved, *options)])
            commands = {"ours": ours, "theirs": theirs}
            memory = {}
            for who, command in commands.items():
                memory[who] = peak_bytes(*command) / MIB
                shutil.rmtree(output)
            attempts = {
                who: (bench.rounds(ROUNDS), partial(then_remove, output, partial(run, command)))
                for who, command in commands.items()
            }
            costs = race(attempts)
            imports = timed(partial(run, [*theirs[:2], "--help"])).wall
        shutil.rmtree(saved)
        seconds = costs["ours"].wall, costs["theirs"].wall, imports
        times = [f"{each:.2f} s" for each in seconds]
        rows.append([str(stage), *times, *(f"{used:.0f} MiB" for used in memory.values())])
        ratio = costs["theirs"].wall / costs["ours"].wall
        bench.report.at_least(f"ZeRO-{stage}: zero_to_fp32.py over export", ratio, 3)
        bench.report.at_most(f"ZeRO-{stage} export, memory", memory["ours"], 128, " MiB")
    header = [
        "Stage",
        "ckptfs",
        "zero_to_fp32.py",
        "Of which imports",
        "ckptfs's memory",
        "Its memory",
    ]
    bench.report.table(f"Export of {size_text(size)} of ZeRO weights", header, rows)


def read_header(folder: Path, tensors: int) -> None:
    with open(folder / "model.safetensors", "rb", buffering=0) as file:
        assert len(json.loads(file.read(struct.unpack("<Q", file.read(8))[0]))) == tensors + 1


def load(folder: Path) -> object:
    """Tensors that were only mapped would not have been read."""
    loaded = safetensors.torch.load_file(folder / "model.safetensors")
    return {name: tensor.clone() for name, tensor in loaded.items()}


def time_header(bench: Bench, node: Node) -> None:
    tensors = bench.scaled(1000)
    state: dict[tuple[str, ...], Any] = {}
    for group, columns in (("model",), 2048), (("optim", "mean"), 1), (("optim", "square"), 1):
        parts = (random_array(64, columns), split((64, columns), 64))
        state |= {(*group, f"layer{i}.weight"): parts for i in range(tensors)}
    save_dcp(node / "wide/step-1", state)
    node.wait(archived=True)
    action = partial(read_header, node / ".weights/keep/wide/step-1", tensors)
    rows = []
    for where, restart in ("local", node.remount), ("in the archive", node.replace):
        best = math.inf
        for _ in range(bench.rounds(ROUNDS)):
            restart()
            best = min(best, timed(action).wall)
        rows.append([where, f"{best:.2f} s"])
        bench.report.at_most(f"The view's header, {where}", best * 1000, 1000, " ms")
    bench.report.table(f"The header of {tensors} tensors on 64 ranks", ["Shards", "Time"], rows)


def view(bench: Bench) -> None:
    """Loading through .weights/, beside export and a load"""
    size, rows = bench.scaled(GIB), []
    output = bench.directory / "output"
    arguments = (bench.directory / "step-1", size, 64, 0)
    torch.multiprocessing.start_processes(save_rank, arguments, RANKS, start_method="fork")
    archive = DirectoryArchive(bench.directory / "archive")
    with closing(Node(bench.directory / "node", archive)) as node:
        shutil.move(bench.directory / "step-1", node.mount() / "run/step-1")
        node.wait(archived=True)
        before, memory = du(node.cache), []

        def through_view(dtype: str) -> Cost:
            cost = timed(partial(load, node.remount() / ".weights" / dtype / "run/step-1"))
            memory.append(peak_memory(node.pid))
            return cost

        def through_export(dtype: str, *flags: str) -> Cost:
            command = [BINARY, "export", node / "run/step-1", output, "--dtype", dtype, *flags]

            def both() -> object:
                run(command)
                return load(output)

            return then_remove(output, both)

        for dtype in "keep", "bf16":
            attempts = {
                "view": partial(through_view, dtype),
                "export": partial(through_export, dtype),
                "export --no-sync": partial(through_export, dtype, "--no-sync"),
            }
            costs = race({who: (bench.rounds(ROUNDS), each) for who, each in attempts.items()})
            rows.append([dtype, *(f"{cost.wall:.2f} s" for cost in costs.values())])
            ratio = costs["view"].wall / costs["export"].wall
            bench.report.at_most(f"Load as {dtype}: the view over export and a load", ratio, 1)
        header = ["Type", "The view", "export, then a load", "With --no-sync"]
        bench.report.table(f"Loading {size_text(size)} of float32 weights", header, rows)
        bench.report.at_most("Disk that the view used", (du(node.cache) - before) / MIB, 0, " MiB")
        bench.report.at_most("The daemon's memory, serving the view", max(memory), 256, " MiB")
        time_header(bench, node)
