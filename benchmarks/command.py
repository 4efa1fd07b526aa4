"""What the commands share: their flags, and running jobs while writing the results so far."""

import argparse
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from .device import ON_GPU
from .parallel import Job, Row, run_jobs

GPU_BYTES_A_JOB = 4 * 2**30

# Takes the machine, the rows and a folder. Writes the files, and returns the tables.
Writer = Callable[[dict[str, Any], list[Row], Path], str]


def add_subset(
    parser: argparse.ArgumentParser, flag: str, choices: Iterable[str], default: list[str] | None
) -> None:
    names = list(choices)
    text = f"any of {', '.join(names)}"
    parser.add_argument(flag, nargs="*", choices=names, default=default, metavar="NAME", help=text)


def parse_with_common_flags(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """A command that has `--tiny` needs no GPU with it."""
    parser.add_argument("--jobs", type=int, help="races to build at once (default: as many as fit)")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}, but must be at least 1")
    if not (ON_GPU or getattr(arguments, "tiny", False)):
        parser.error("the benchmarks need a CUDA GPU, and PyTorch finds none")
    return arguments


def run_and_report(jobs: Mapping[str, Job], arguments: argparse.Namespace, write: Writer) -> None:
    """Writes after every job, so that a run which is cut short keeps what it has."""
    arguments.output.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.get_device_name() if ON_GPU else "No GPU"
    machine = {"gpu": gpu, "torch": torch.__version__}
    rows: list[Row] = []
    failed, tables, start = [], "", time.perf_counter()
    print(f"Building {len(jobs)} races; peers that compile take minutes", file=sys.stderr)
    for name, outcome in run_jobs(jobs, arguments.jobs or _jobs_that_fit()):
        if (error := outcome.exception()) is None:
            rows += outcome.result()
            tables = write(machine, rows, arguments.output)
        else:
            failed.append(name)
            traceback.print_exception(error)
        verdict = "done" if error is None else "failed"
        print(f"{time.perf_counter() - start:4.0f} s: {name} {verdict}", file=sys.stderr)
    print(f"{tables}\nThe results are in {arguments.output}")
    if failed:
        sys.exit(f"These races failed: {'; '.join(failed)}")


def _jobs_that_fit() -> int:
    by_memory = torch.cuda.mem_get_info()[0] // GPU_BYTES_A_JOB if ON_GPU else 1
    return max(1, min(os.cpu_count() or 1, by_memory))
