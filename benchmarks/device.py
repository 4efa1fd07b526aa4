"""Where the benchmarks run: on the GPU, or without one on the CPU, so that they can be tested."""

import contextlib

import torch

import tileformer

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def kernels_only() -> contextlib.AbstractContextManager[None]:
    """A fallback must not be timed as ours. The CPU has nothing else."""
    return tileformer.strict() if ON_GPU else contextlib.nullcontext()
