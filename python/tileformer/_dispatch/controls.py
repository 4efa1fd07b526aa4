"""The settings that steer the choice of path.

They are process-wide, like `sdpa_kernel`, because activation checkpointing runs a forward again on
one of autograd's threads, and must take the same path there.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

ATTENTION_KINDS = ("auto", "hopper", "portable", "materialised")


@dataclass
class _Settings:
    strict: bool = False
    attention: str = "auto"
    stock_only: bool = False
    observer: Callable[..., None] | None = None  # is told each module's choice
    fp8_observer: Callable[..., None] | None = None  # and which projections are in FP8


settings = _Settings()


@contextlib.contextmanager
def changed(name: str, value: Any, owner: object = settings) -> Iterator[None]:
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


def strict() -> AbstractContextManager[None]:
    """Inside, a call that would leave the kernels, or a pinned kind of attention, raises."""
    return changed("strict", True)


def use_attention(kind: str) -> AbstractContextManager[None]:
    """Pins the attention kernels: "auto", "hopper", "portable" or "materialised"."""
    if kind not in ATTENTION_KINDS:
        raise ValueError(f"kind is {kind!r}, but must be one of {ATTENTION_KINDS}")
    return changed("attention", kind)
