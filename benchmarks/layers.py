"""The race on whole layers.

Compiled peers are slow to build, so each race is built in its own process, several at once. When
all are built, they are timed one at a time.
"""

import dataclasses
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from threading import Barrier, Lock
from typing import Any, NamedTuple

import torch

from .agreement import distance, require_agreement, tolerance
from .contenders import Step, build_step, weight_gemms
from .timing import kernel_seconds, race
from .workloads import Inputs, Workload


class Race(NamedTuple):
    workload: Workload
    training: bool
    contenders: Sequence[str]


def run_races(races: Sequence[Race], jobs: int) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    threads = max(1, (os.cpu_count() or 1) // min(jobs, len(races) or 1))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    for first in range(0, len(races), jobs):
        wave = races[first : first + jobs]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            all_built, turn = manager.Barrier(len(wave)), manager.Lock()
            futures = [pool.submit(_build_then_time, entry, all_built, turn) for entry in wave]
            yield from (future.result() for future in as_completed(futures))


def _build_then_time(entry: Race, all_built: Barrier, turn: Lock) -> dict[str, Any]:
    warnings.simplefilter("ignore", UserWarning)  # advice on TF32, nested tensors and profiling
    try:
        steps = _checked_steps(entry)
        steps["GEMMs"] = weight_gemms(entry.workload, training=entry.training)
    finally:
        torch.cuda.empty_cache()
        all_built.wait()
    with turn:
        seconds = race(steps)
        kernels = kernel_seconds(steps["tileformer"])
        steps.clear()
        torch.cuda.empty_cache()
    to_ms_a_layer = 1e3 / entry.workload.layers
    return {
        "workload": entry.workload.name,
        "mode": "training" if entry.training else "inference",
        "ms_per_layer": {name: time * to_ms_a_layer for name, time in seconds.items()},
        "kernel_ms_per_layer": {name: time * to_ms_a_layer for name, time in kernels.items()},
    }


def _checked_steps(entry: Race) -> dict[str, Callable[[], object]]:
    """Without dropout, contenders must match eager. With it, they must stray no further than it."""
    workload, training = entry.workload, entry.training
    exact = dataclasses.replace(workload, dropout=0.0)
    inputs = Inputs(workload)

    def results_of(step: Step) -> list[torch.Tensor]:
        output, *gradients = step()
        return [inputs.real_part(output), *gradients]

    def distance_of(step: Step) -> float:
        return distance(results_of(step), reference)

    reference = results_of(build_step("eager", exact, training=training))
    dropout_noise = distance_of(build_step("eager", workload, training=training))
    limit = tolerance(
        torch.float32 if workload.precision == "fp32" else torch.bfloat16,
        gated=training and workload.activation == "relu",
    )
    steps: dict[str, Callable[[], object]] = {}
    for name in entry.contenders:
        what = f"{name} on {workload.name}"
        plain = build_step(name, exact, training=training, optimised=False)
        require_agreement(what, distance_of(plain), limit)
        steps[name] = step = build_step(name, workload, training=training)
        require_agreement(what, distance_of(step), limit + 1.25 * dropout_noise)
        torch.cuda.empty_cache()
    return steps
