"""Attention, and dropout with the bits that the kernels draw."""

import torch
from torch import Tensor

from .. import _C
from .._masks import Masks
from .._stock_attention import probabilities


def dropped(x: Tensor, site: str, rate: float, seed: Tensor | None) -> Tensor:
    """A mask depends on the site, and on the row and column of `x` taken as a matrix."""
    if rate == 0:
        return x
    ones = torch.ones(x.shape, dtype=torch.float32, device=x.device)
    return (x * _C.activation_forward(ones, None, "identity", site, rate, seed)).to(x.dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    scale: float | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """On [batch, heads, length, size] tensors, in float32. Returns the context and the weights."""
    group = query.size(1) // max(key.size(1), 1)
    key, value = (tensor.float().repeat_interleave(group, 1) for tensor in (key, value))
    weights = dropped(probabilities(query.float(), key, masks, scale), "attention", dropout, seed)
    return (weights @ value).to(query.dtype), weights.to(query.dtype)
