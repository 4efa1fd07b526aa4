"""Checking that the installed transformers computes what a family's table says it does."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from ..._blocks.reference import Reference
from ..._dispatch.reading import at_path
from ..._ops.masks import Masks
from .reader import Family

_BATCH, _LENGTH, _WIDTH, _HEADS, _HIDDEN = 2, 5, 8, 2, 12
_TOLERANCE = 1e-5  # "eager" takes its softmax in float32


@functools.cache
def disagreement(family: Family, activation: Any, attention: str) -> str | None:
    """`activation` is a function or a module's class, and `attention` an implementation's name."""
    # A new thread has none of the caller's modes, transforms, autocast or tracing.
    with ThreadPoolExecutor(1) as thread:
        probe = thread.submit(_agrees, family, activation, attention)
    name = family.layer.__name__
    if (error := probe.exception()) is not None:
        return f"a probe of this transformers' {name} raised {error!r}"
    return None if probe.result() else f"this transformers' {name} differs from ours on a probe"


@torch.no_grad()
def _agrees(family: Family, activation: Any, attention: str) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float64, device="cpu")

    config = family.tiny_config(_WIDTH, _HEADS, _HIDDEN)
    config._attn_implementation = attention
    with torch.device("meta"):  # where initialising draws nothing
        layer: Any = family.layer(config)
    weights = {name: draw(*tensor.shape) for name, tensor in layer.named_parameters()}
    layer.load_state_dict(weights, assign=True)
    owner, _, name = family.activation.rpartition(".")
    delattr(at_path(layer, owner), name)
    setattr(
        at_path(layer, owner), name, activation() if isinstance(activation, type) else activation
    )

    x, mask = draw(_BATCH, _LENGTH, _WIDTH), draw(_BATCH, 1, _LENGTH, _LENGTH)
    dropouts = [module for module in layer.modules() if isinstance(module, nn.Dropout)]
    # A rate of 1 shows where a dropout acts, and draws nothing either.
    for dropping in (None, *dropouts):
        for dropout in dropouts:
            dropout.p = float(dropout is dropping)
        description = family.describe(layer)
        if isinstance(description, str):
            raise TypeError(description)
        expected = Reference(description, weights, Masks(None, mask))(x)
        if not torch.allclose(layer(x, mask), expected, _TOLERANCE, _TOLERANCE):
            return False
    return True
