"""Building several races at once, each in its own process, and then timing them one at a time.

Compiled peers and cuDNN's plans are slow to build.
"""

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from threading import Barrier, Lock
from typing import Any

import torch

Row = dict[str, Any]
Job = Callable[[], Callable[[], list[Row]]]  # builds and checks a race, and returns what times it


def run_jobs(jobs: Mapping[str, Job], at_once: int) -> Iterator[tuple[str, Future[list[Row]]]]:
    """Yields each job's name and result as it ends."""
    context = multiprocessing.get_context("spawn")
    threads = max(1, (os.cpu_count() or 1) // max(1, min(at_once, len(jobs))))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    names = list(jobs)
    for first in range(0, len(names), at_once):
        wave = names[first : first + at_once]
        with context.Manager() as manager, ProcessPoolExecutor(len(wave), context) as pool:
            all_built, turn = manager.Barrier(len(wave)), manager.Lock()
            futures = {pool.submit(_run, jobs[name], all_built, turn): name for name in wave}
            yield from ((futures[future], future) for future in as_completed(futures))


def _run(job: Job, all_built: Barrier, turn: Lock) -> list[Row]:
    warnings.simplefilter("ignore", UserWarning)  # advice on TF32, nested tensors and profiling
    try:
        measure = job()
    finally:
        torch.cuda.empty_cache()
        all_built.wait()
    with turn:
        try:
            return measure()
        finally:
            del measure
            torch.cuda.empty_cache()
