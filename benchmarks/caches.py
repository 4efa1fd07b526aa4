"""What the races on a `KVCache` share."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tileformer import KVCache

from .device import DEVICE

DEFAULT_GROUPS = inspect.signature(KVCache).parameters["groups"].default
INT4_TOLERANCE = 0.2  # on normal data, 4 bits change attention by about 0.14

Step = Callable[[], Tensor]


def random_heads(batch: int, tokens: int, heads: int, size: int) -> Tensor:
    return torch.randn(batch, tokens, heads, size, device=DEVICE, dtype=torch.bfloat16)


def row_bytes(head_size: int, bits: int, groups: int = DEFAULT_GROUPS) -> int:
    return head_size // 2 + 4 * groups if bits == 4 else 2 * head_size


def repeatable(calls: Sequence[Step], caches: Sequence[KVCache]) -> Step:
    """Makes the calls, then winds the caches back by a token in one launch, which is timed too."""
    lengths = [layer.lengths for cache in caches for layer in cache._layers]

    def run() -> Tensor:
        outputs = [call() for call in calls]
        if lengths:
            torch._foreach_sub_(lengths, 1)
        return outputs[-1]

    return run
