"""Keeping the forward that checkpointing runs again on the path that it first took.

The paths draw different dropout masks from one generator. A hook, a patch or a mode that lasts for
the forward alone would otherwise give the gradients of other masks. Checkpointing puts the
generator back, so its state tells which call is being repeated.
"""

from collections import OrderedDict

import torch
from torch import nn

from .._runtime.internals import is_in_backward

FASTEST_FIRST = ("fused", "kernels", "composed", "stock")
_MOST_CALLS = 4096  # that wait for their backward; an older one is taken on trust

# By the module's id and the generator's state: the path, and whether it is known to draw masks.
_first_runs: OrderedDict[tuple[int, int, int], tuple[str, bool]] = OrderedDict()


def settle_path(module: nn.Module, device_index: int, path: str, drops: bool) -> str:
    """`path`; or the first run's, if this call repeats one that took a slower path."""
    if torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing():
        return path
    generator = torch.cuda.default_generators[device_index]
    call = id(module), generator.initial_seed(), generator.get_offset()
    if not is_in_backward():
        _first_runs[call] = path, drops
        if len(_first_runs) > _MOST_CALLS:
            _first_runs.popitem(last=False)
        return path
    first_path, first_drops = _first_runs.get(call, (path, drops))
    if first_path == path or not (drops or first_drops):
        return path
    if FASTEST_FIRST.index(first_path) > FASTEST_FIRST.index(path):
        return first_path
    raise RuntimeError(
        f"checkpointing is running a {type(module).__name__} again, whose path in tileformer was "
        f"{first_path!r} and is now {path!r}, with other dropout masks. A hook, patch or mode that "
        "is there for the backward must be there for the forward too."
    )
