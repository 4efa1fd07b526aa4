"""Attention on PyTorch's own operators, with the kernels' meaning of every mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.internals import safe_softmax
from .._runtime.tensors import autocast_dtype
from .masks import Masks, additive, causal_mask


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    dropout: float,
    need_weights: bool,
    scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors. Returns the context, and the weights if needed."""
    if need_weights:
        weights = probabilities(query, key, masks, scale).to(weights_dtype(query))
        weights = F.dropout(weights, dropout)
        return weights @ value, weights
    only_causal = masks.causal and masks.padding is None and masks.general is None
    bias = None if only_causal else _summed(masks, query, key)
    context = F.scaled_dot_product_attention(
        query, key, value, bias, dropout, only_causal, scale=scale
    )
    return context, None


def probabilities(query: Tensor, key: Tensor, masks: Masks, scale: float | None) -> Tensor:
    """In float32 or wider."""
    scores = (query * (query.size(3) ** -0.5 if scale is None else scale)) @ key.mT
    bias = _summed(masks, query, key)
    if bias is not None:
        scores = scores + bias
    # Given a dtype of its own to widen to, this has no backward for float16 on the CPU.
    wide = torch.promote_types(scores.dtype, torch.float32)
    return safe_softmax(scores.to(wide), -1)


def as_stock_weights(weights: Tensor) -> Tensor:
    """A copy of the kernels' weights, because the backward reads those, whose rows are padded."""
    return weights.to(weights_dtype(weights), copy=True, memory_format=torch.contiguous_format)


def weights_dtype(query: Tensor) -> torch.dtype:
    """CUDA autocast runs softmax in float32, and so returns the weights in it."""
    if query.is_cuda and autocast_dtype() is not None:
        return torch.promote_types(query.dtype, torch.float32)
    return query.dtype


def _summed(masks: Masks, query: Tensor, key: Tensor) -> Tensor | None:
    biases = [_bias(mask, query) for mask in masks.hiding()[1::-1] if mask is not None]
    if masks.causal:
        biases.append(causal_mask(query.size(2), key.size(2), query))
    return sum(biases[1:], biases[0]) if biases else None


def _bias(mask: Tensor, query: Tensor) -> Tensor:
    bias = additive(mask, query.dtype)
    assert bias is not None
    if bias.dtype is query.dtype or autocast_dtype(query.device.type) is None:
        return bias
    # Autocast would round a large finite value to -inf.
    limit = min(torch.finfo(query.dtype).max, torch.finfo(bias.dtype).max)
    wide = bias.to(torch.promote_types(bias.dtype, torch.float32))
    return torch.where(bias.isinf(), wide, wide.clamp(-limit, limit)).to(query.dtype)
