"""Attention, and dropout with the bits that the kernels draw."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _C
from ..masks import Masks
from ..stock_attention import probabilities
from .gradients import differentiate


def dropped(x: Tensor, site: int, rate: float, seed: Tensor | None) -> Tensor:
    """A mask depends on the site, and on the row and column of `x` taken as a matrix."""
    if rate in (0, 1):
        return x * 0 if rate else x
    ones = torch.ones(x.shape, dtype=torch.float32, device=x.device)
    return (x * _C.activation_forward(ones, None, "identity", site, rate, seed)).to(x.dtype)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    scale: float | None,
    dropout: float,
    seed: Tensor | None,
    site: int = 0,
) -> tuple[Tensor, Tensor]:
    """On [batch, heads, length, size] tensors, in float32 or wider.

    Returns the context and the weights.
    """
    group = query.size(1) // max(key.size(1), 1)
    key, value = (widened(tensor).repeat_interleave(group, 1) for tensor in (key, value))
    weights = dropped(probabilities(widened(query), key, masks, scale), site, dropout, seed)
    return (weights @ value).to(query.dtype), weights.to(query.dtype)


def backward(
    grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    seed: Tensor | None,
    options: _C.AttentionOptions,
) -> list[Tensor | None]:
    """`inputs` are the query, key, value and both masks."""

    def run(query: Tensor, key: Tensor, value: Tensor, *masks: Tensor) -> tuple[Tensor, Tensor]:
        arranged = Masks(masks[0], masks[1], options.causal, options.true_keeps)
        return attend(query, key, value, arranged, options.scale, options.dropout, seed)

    return differentiate(run, inputs, wanted, grads)
