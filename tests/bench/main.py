"""Measures ckptfs beside a plain directory and other tools, and compares it with its targets."""

import argparse
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import safetensors
import torch

import chart
import export
import growth
import local
import nodes
import replicas
import restart
import scale
import tools
import transfer
import unprivileged
import weights
from harness.node import ckptfs
from harness.system import isolate_environment, scratch_directory
from method import GIB, Bench, Report

ROWS = {
    row.__name__: row
    for row in (
        local.saves,
        unprivileged.run,
        local.busy,
        local.files,
        transfer.mirror,
        transfer.cold,
        transfer.link,
        restart.stalls,
        restart.gets,
        transfer.tensor,
        growth.history,
        growth.crowd,
        scale.listing,
        scale.large,
        scale.many,
        export.export,
        weights.zero,
        weights.view,
        nodes.peers,
        replicas.replicas,
        replicas.fleet,
    )
}


def describe_machine(directory: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    filesystem = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", directory], text=True)
    versions = [f"torch {torch.__version__}", f"safetensors {safetensors.__version__}"]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release()}, {filesystem.strip()}; "
        + ", ".join([ckptfs("--version").stdout.strip(), *versions, *tools.versions()])
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run bench",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:9}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default, all")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the times there, as SVG")
    parser.add_argument("--trial", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    for name in set(arguments.rows) - ROWS.keys():
        parser.error(f"no row is called {name}; there are {', '.join(ROWS)}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    isolate_environment()
    torch.set_num_threads(1)
    report = Report()
    with scratch_directory() as directory:
        print(describe_machine(directory), end="\n\n", flush=True)
    for name in arguments.rows or ROWS:
        started = time.monotonic()
        with scratch_directory() as directory:
            ROWS[name](Bench(directory, report, 64 if arguments.trial else 1))
        print(f"({name} took {time.monotonic() - started:.0f} s)\n", file=sys.stderr)
    rows = [[*finding[:3], "yes" if finding.met else "**no**"] for finding in report.findings]
    report.table("Targets", ["Work", "Target", "Measured", "Met"], rows)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(report.panels))


if __name__ == "__main__":
    main()
