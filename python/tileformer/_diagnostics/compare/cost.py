"""The time and the peak memory of each side, as the user runs the model."""

import statistics
import time
from collections.abc import Sequence

import torch

from . import sides
from .step import Step

_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 8
_TURN_SECONDS = 0.05
_MOST_STEPS_A_TURN = 10
_BUDGET_SECONDS = 3.0


def seconds(step: Step, raced: Sequence[sides.Side]) -> list[float]:
    """Each side's median. A GPU is slowed by what it ran last, so they take turns to go first."""
    times: dict[sides.Side, list[float]] = {side: [] for side in raced}
    deadline = time.perf_counter() + _BUDGET_SECONDS
    for round in range(_MOST_ROUNDS):
        if round >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for side in raced[:: -1 if round % 2 else 1]:
            with side(step.model):
                times[side] += _turn(step)
    return [statistics.median(times[side]) for side in raced]


def _turn(step: Step) -> list[float]:
    _time(step)  # warms up what the change of side left cold
    times = [_time(step)]
    while sum(times) < _TURN_SECONDS and len(times) < _MOST_STEPS_A_TURN:
        times.append(_time(step))
    return times


def _time(step: Step) -> float:
    inputs = step.prepare()
    _synchronise(step)
    start = time.perf_counter()
    step.run(inputs)
    _synchronise(step)
    return time.perf_counter() - start


def _synchronise(step: Step) -> None:
    for gpu in step.gpus:
        torch.cuda.synchronize(gpu)


def peak_bytes(step: Step, raced: Sequence[sides.Side]) -> list[int] | None:
    """The rise over a step, once the libraries have their workspaces."""
    return [_peak_bytes(step, side) for side in raced] if step.gpus else None


def _peak_bytes(step: Step, side: sides.Side) -> int:
    # Autograd's own thread would let go of the last run's tensors at a time of its choosing.
    with side(step.model), torch.autograd.set_multithreading_enabled(False):
        step.run(step.prepare())
        inputs = step.prepare()
        for gpu in step.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        start = sum(map(torch.cuda.memory_allocated, step.gpus))
        step.run(inputs)
        return sum(map(torch.cuda.max_memory_allocated, step.gpus)) - start
