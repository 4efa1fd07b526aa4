"""Running a test through each kind of attention."""

from typing import NamedTuple

import pytest
import torch

from .accuracy import short


class Pinned(NamedTuple):
    kind: str
    dtype: torch.dtype


each_kind = pytest.mark.parametrize(
    "pinned",
    [
        Pinned("materialised", torch.float32),
        Pinned("materialised", torch.bfloat16),
        Pinned("portable", torch.bfloat16),
        Pinned("portable", torch.float16),
    ],
    ids=lambda pinned: f"{pinned.kind}-{short(pinned.dtype)}",
    indirect=True,
)
