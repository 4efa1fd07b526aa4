"""Running a test through each kind of attention."""

from typing import NamedTuple

import pytest
import torch

from .accuracy import short


class Pinned(NamedTuple):
    kind: str
    dtype: torch.dtype

    def require_head_size(self, size):
        if self == ("portable", torch.float32) and not 2 <= size <= 128:
            pytest.skip("the float32 kernels serve head sizes from 2 to 128")


_KINDS = [
    Pinned("materialised", torch.float32),
    Pinned("materialised", torch.bfloat16),
    Pinned("portable", torch.float32),
    Pinned("portable", torch.bfloat16),
    Pinned("portable", torch.float16),
    Pinned("hopper", torch.bfloat16),
    Pinned("hopper", torch.float16),
]
each_kind, each_tiled_kind = (
    pytest.mark.parametrize(
        "pinned", kinds, ids=lambda pinned: f"{pinned.kind}-{short(pinned.dtype)}", indirect=True
    )
    for kinds in (_KINDS, _KINDS[2:])
)
