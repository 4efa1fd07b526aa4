"""Which kernels ran, and which calls the CUDA runtime got."""

import contextlib

import torch
from torch.autograd import DeviceType


@contextlib.contextmanager
def _events_on(device_type):
    """Yields a list, which holds the names of the block's events once it has ended."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield names
        torch.cuda.synchronize()
    names += [event.name for event in profile.events() if event.device_type == device_type]


def kernels_of():
    return _events_on(DeviceType.CUDA)


def runtime_calls_of():
    return _events_on(DeviceType.CPU)
