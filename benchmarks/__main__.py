"""Races tileformer against PyTorch, on whole layers and on single kernels."""

import argparse
import os
from pathlib import Path

import torch
from tqdm import tqdm

from .contenders import CONTENDERS
from .kernels import kernel_races
from .layers import Race, run_races
from .report import write_report
from .workloads import load_workloads

GPU_BYTES_A_JOB = 9 * 2**30


def parse_arguments(workloads: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)

    def subset(flag: str, choices: list[str]) -> None:
        parser.add_argument(
            flag,
            nargs="*",
            choices=choices,
            default=choices,
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all)",
        )

    subset("--workloads", workloads)
    subset("--modes", ["training", "inference"])
    subset("--peers", [name for name in CONTENDERS if name != "tileformer"])
    parser.add_argument("--no-kernels", action="store_true", help="skip the single kernels")
    parser.add_argument("--jobs", type=int, help="races to build at once (default: as many as fit)")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    arguments = parser.parse_args()
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error(f"--jobs is {arguments.jobs}, but must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a CUDA GPU, and PyTorch finds none")
    return arguments


def main() -> None:
    workloads = load_workloads(Path(__file__).with_name("workloads.json"))
    arguments = parse_arguments(list(workloads))
    arguments.output.mkdir(parents=True, exist_ok=True)
    races = [
        Race(workloads[name], mode == "training", ["tileformer", *arguments.peers])
        for mode in arguments.modes
        for name in arguments.workloads
    ]
    fitting = min(os.cpu_count() or 1, torch.cuda.mem_get_info()[0] // GPU_BYTES_A_JOB)
    finished = run_races(races, arguments.jobs or max(1, fitting))
    layers = list(tqdm(finished, "layers (peers compile first)", len(races)))
    layers.sort(key=lambda row: arguments.workloads.index(row["workload"]))
    kernels = [] if arguments.no_kernels else [run() for run in tqdm(kernel_races(), "kernels")]
    machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(write_report({**machine, "layers": layers, "kernels": kernels}, arguments.output))
    print(f"The JSON, these tables and a chart are in {arguments.output}")


if __name__ == "__main__":
    main()
