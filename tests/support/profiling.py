"""Which kernels ran."""

import contextlib

import torch


@contextlib.contextmanager
def kernels_of():
    """Yields a list, which holds the names of the block's kernels once it has ended."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield names
        torch.cuda.synchronize()
    names += [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
