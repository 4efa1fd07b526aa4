"""Defining an operator."""

from collections.abc import Callable
from typing import Any

import torch


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """`fake` allocates what `real` returns, for symbolic sizes too. A result may be None."""
    torch.library.define(f"tileformer::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"tileformer::{name}", "cuda", real)
    torch.library.register_fake(f"tileformer::{name}", fake)
    return getattr(torch.ops.tileformer, name).default


def define_composite(name: str, schema: str, lower: Callable[..., Any]) -> Any:
    """An operator that `lower` makes of others, and which may draw a seed."""
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded]
    torch.library.define(f"tileformer::{name}", schema, tags=tags)
    torch.library.impl(f"tileformer::{name}", "CompositeImplicitAutograd", lower)
    return getattr(torch.ops.tileformer, name).default


def draw_seed(like: torch.Tensor, count: int = 1) -> torch.Tensor:
    """As a seeded operator's result, which a compiler or selective checkpointing can keep."""
    if type(like) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling():
        # The value of `_C.draw_seed`, so that a mode does not change a call's masks.
        return torch.randint(-(2**63), 0, (count,), device=like.device) & (2**63 - 1)
    return torch.randint(2**63 - 1, (count,), device=like.device)
