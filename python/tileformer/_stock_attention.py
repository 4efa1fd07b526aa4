"""Attention on PyTorch's own operators, with the kernels' meaning of every mask."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._masks import Masks, additive, causal_mask
from ._paths import autocast_dtype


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
    biases = [_bias(mask, query) for mask in (masks.general, masks.padding) if mask is not None]
    if masks.causal and (biases or need_weights):
        biases.append(causal_mask(query.size(2), key.size(2), query))
    bias = sum(biases[1:], biases[0]) if biases else None
    if not need_weights:
        causal = masks.causal and bias is None
        context = F.scaled_dot_product_attention(
            query, key, value, bias, dropout, causal, scale=scale
        )
        return context, None

    scores = (query * (query.size(3) ** -0.5 if scale is None else scale)) @ key.mT
    if bias is not None:
        scores = scores + bias
    # Unlike softmax, this gives zeros for a row that is wholly masked.
    weights = torch.ops.aten._safe_softmax(
        scores, -1, torch.promote_types(scores.dtype, torch.float32)
    )
    weights = F.dropout(weights.to(weights_dtype(query)), dropout)
    return weights @ value, weights


def as_stock_weights(weights: Tensor) -> Tensor:
    """A copy of the kernels' weights, because the backward reads those, whose rows are padded."""
    return weights.to(weights_dtype(weights), copy=True, memory_format=torch.contiguous_format)


def weights_dtype(query: Tensor) -> torch.dtype:
    """CUDA autocast runs softmax in float32, and so returns the weights in it."""
    if query.is_cuda and autocast_dtype() is not None:
        return torch.promote_types(query.dtype, torch.float32)
    return query.dtype


def _bias(mask: Tensor, query: Tensor) -> Tensor:
    bias = additive(mask, query.dtype)
    assert bias is not None
    if bias.dtype is query.dtype or autocast_dtype(query.device.type) is None:
        return bias
    # Autocast would round a large finite value to -inf.
    limits = torch.finfo(query.dtype)
    return torch.where(bias.isinf(), bias, bias.clamp(limits.min, limits.max)).to(query.dtype)
