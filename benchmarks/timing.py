"""Timing several steps side by side, and weighing one."""

import collections
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

from .device import DEVICE, ON_GPU, synchronize

Result = TypeVar("Result")
ROUNDS = 7
ROUND_SECONDS = 0.04
UNTIMED_STEPS = 4
COPIED_BYTES = 2**29 if ON_GPU else 2**20  # ten times an H100's L2 cache


def graphed(step: Callable[[], Result]) -> Callable[[], Result]:
    """`step` as one CUDA graph, or without a GPU as it is."""
    if not ON_GPU:
        return step
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay(_owner_of_the_inputs: object = step) -> Result:
        graph.replay()
        return result

    return replay


def race(
    steps: Mapping[str, Callable[[], object]], round_seconds: float = ROUND_SECONDS
) -> dict[str, float]:
    """Median wall-clock seconds a step.

    Another step leaves the allocator with other addresses, so each turn warms up again.
    """
    counts = {}
    for name, step in steps.items():
        seconds_each(step, 2)
        counts[name] = max(3, round(round_seconds / seconds_each(step, 3)))

    def take_turn(name: str) -> float:
        seconds_each(steps[name], UNTIMED_STEPS)
        return seconds_each(steps[name], counts[name])

    rounds = in_turns(steps, take_turn, ROUNDS)
    return {name: statistics.median(times) for name, times in rounds.items()}


def race_beside_a_copy(
    steps: Mapping[str, Callable[[], object]], round_seconds: float = ROUND_SECONDS
) -> tuple[dict[str, float], float]:
    """`race`, and copy bandwidth in the same rounds: bytes read plus written, a second."""
    source = torch.empty(COPIED_BYTES, dtype=torch.uint8, device=DEVICE).random_()
    target = torch.empty_like(source)
    seconds = race({**steps, "copy": lambda: target.copy_(source)}, round_seconds)
    return seconds, 2 * source.nbytes / seconds.pop("copy")


def in_turns(
    names: Iterable[str], take_turn: Callable[[str], Result], rounds: int
) -> dict[str, list[Result]]:
    """A GPU at its power limit is still slowed by what it ran last, so each round is shuffled."""
    results: dict[str, list[Result]] = {name: [] for name in names}
    shuffler = random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample([*results], len(results)):
            results[name].append(take_turn(name))
    return results


def seconds_each(step: Callable[[], object], count: int) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def peak_bytes(step: Callable[[], object]) -> int:
    """The rise over a step, from a start that holds what the last one left: its gradients."""
    step()
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - start


def kernel_seconds(step: Callable[[], object], count: int = 3) -> dict[str, float]:
    """GPU seconds a step by kernel, largest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_each(step, count)
    totals: collections.Counter[str] = collections.Counter()
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = re.split(r"[<(]", event.name.replace("(anonymous namespace)::", ""))[0]
            totals[name.removeprefix("void ")] += event.device_time * 1e-6 / count
    return dict(totals.most_common())
