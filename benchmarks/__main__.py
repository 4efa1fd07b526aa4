"""Races tileformer against PyTorch, on whole layers and on single kernels."""

import argparse
import functools
import os
import sys
from pathlib import Path

import torch
from tqdm import tqdm

from . import kernels
from .contenders import PEERS
from .errors import error_job
from .layers import MODES, compiled_job, layer_job, scaling_job
from .parallel import Job, Row, run_jobs
from .report import write_report
from .workloads import load_workloads

GPU_BYTES_A_JOB = 4 * 2**30
MAIN, SWEEP = (
    load_workloads(Path(__file__).with_name(f"{n}.json")) for n in ("workloads", "sweep")
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)

    def subset(flag: str, choices: list[str], default: list[str] | None) -> None:
        names = f"any of {', '.join(choices)}"
        parser.add_argument(
            flag, nargs="*", choices=choices, default=default, metavar="NAME", help=names
        )

    modes, peers = list(MODES), list(PEERS)
    subset("--workloads", [*MAIN, *SWEEP], None)
    subset("--modes", modes, modes)
    subset("--peers", peers, peers)
    parser.add_argument("--sweep", action="store_true", help="race on other models' shapes")
    parser.add_argument(
        "--compiled", action="store_true", help="race tileformer under torch.compile against itself"
    )
    parser.add_argument("--no-kernels", action="store_true", help="run the races on layers alone")
    parser.add_argument("--jobs", type=int, help="races to build at once (default: as many as fit)")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}, but must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and PyTorch finds none")
    if arguments.workloads is None:
        arguments.workloads = list(SWEEP if arguments.sweep else MAIN)
    return arguments


def chosen_jobs(arguments: argparse.Namespace) -> dict[str, Job]:
    with_peers = functools.partial(layer_job, peers=arguments.peers)
    job = compiled_job if arguments.compiled else with_peers
    jobs: dict[str, Job] = {
        f"{workload}, {mode}": functools.partial(job, (MAIN | SWEEP)[workload], mode == "training")
        for mode in arguments.modes
        for workload in arguments.workloads
    }
    if not (arguments.no_kernels or arguments.compiled):
        shapes = kernels.SWEPT_ATTENTION_SHAPES if arguments.sweep else kernels.ATTENTION_SHAPES
        jobs["attention"] = functools.partial(kernels.attention_job, shapes)
        if not arguments.sweep:
            jobs["row kernels"] = kernels.row_kernel_job
            jobs["float32 errors"] = error_job
            jobs["scaling"] = functools.partial(scaling_job, MAIN["bert-base"])
    return jobs


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    jobs = chosen_jobs(arguments)
    fitting = min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // GPU_BYTES_A_JOB)
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    finished: dict[str, list[Row]] = {}
    tables = ""
    outcomes = run_jobs(jobs, arguments.jobs or max(1, fitting))
    for name, outcome in tqdm(outcomes, "races (the peers compile first)", len(jobs)):
        if (error := outcome.exception()) is not None:
            tqdm.write(f"{name} failed: {error!r}", sys.stderr)
            continue
        finished[name] = outcome.result()
        rows = [row for job in jobs for row in finished.get(job, ())]
        layers, single = (
            [row for row in rows if ("mode" in row) == flag] for flag in (True, False)
        )
        tables = write_report({**machine, "layers": layers, "kernels": single}, arguments.output)
    print(f"{tables}\nThe JSON, these tables and a chart are in {arguments.output}")
    if len(finished) < len(jobs):
        sys.exit(f"These races failed: {'; '.join(name for name in jobs if name not in finished)}")


if __name__ == "__main__":
    main()
