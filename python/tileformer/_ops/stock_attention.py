"""Attention on PyTorch's own operators, with the kernels' meaning of every mask."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.internals import safe_softmax
from .._runtime.tensors import autocast_dtype
from .masks import Masks, additive
from .reference.kernels import gather, spread
from .variant import PLAIN, UNBOUNDED, Variant


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    dropout: float,
    need_weights: bool,
    scale: float | None = None,
    variant: Variant = PLAIN,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors. Returns the context, and the weights if needed."""
    key, value = repeat_heads(query, key, value)
    if variant.queries is not None:
        return as_rectangles(
            lambda q, k, v, hidden, rest: attend(q, k, v, hidden, dropout, False, scale, rest)[0],
            (query, key, value),
            variant.causal_if(masks.causal),
        ), None
    if need_weights or variant.only_for_tiles():
        weights = probabilities(query, key, masks, scale, variant).to(weights_dtype(query))
        weights = F.dropout(weights, dropout)
        return weights @ value, weights if need_weights else None
    has_masks = masks.padding is not None or masks.general is not None
    only_causal = masks.causal and not has_masks and variant[:3] == PLAIN[:3]
    bias = None if only_causal else _summed(masks, variant, query, key)
    context = F.scaled_dot_product_attention(
        query, key, value, bias, dropout, only_causal, scale=scale
    )
    return context, None


def repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The keys and values, with a head for each of the query's."""
    if key.size(1) == query.size(1):
        return key, value
    group = query.size(1) // key.size(1)
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def as_rectangles(
    attend: Callable[[Tensor, Tensor, Tensor, Masks, Variant], Tensor],
    packed: tuple[Tensor, Tensor, Tensor],
    variant: Variant,
) -> Tensor:
    """Runs `attend` on a padded batch of the packed query, key and value, and packs its result."""
    queries, keys = variant.queries, variant.keys
    assert queries is not None and keys is not None
    tokens, key_tokens = packed[0].size(2), packed[1].size(2)
    rows, key_rows = queries.rows(tokens), keys.rows(key_tokens)
    query, key, value = (
        spread(x.transpose(1, 2).flatten(2), own).unflatten(2, x.shape[1::2]).transpose(1, 2)
        for x, own in zip(packed, (rows, key_rows, key_rows), strict=True)
    )
    surplus = (keys.starts.diff() - queries.starts.diff()).view(-1, 1, 1, 1)
    past_the_end = (key_rows == key_tokens)[:, None, None]
    hidden = Masks(past_the_end, _outside_band(variant, query, key, surplus))
    rest = Variant(softcap=variant.softcap, sinks=variant.sinks)
    context = attend(query, key, value, hidden, rest).transpose(1, 2)
    return gather(context.flatten(2), rows, tokens).unflatten(2, context.shape[2:]).transpose(1, 2)


def probabilities(
    query: Tensor, key: Tensor, masks: Masks, scale: float | None, variant: Variant = PLAIN
) -> Tensor:
    """In float32 or wider."""
    scores = (query * (query.size(3) ** -0.5 if scale is None else scale)) @ key.mT
    if variant.softcap:
        scores = (scores / variant.softcap).tanh() * variant.softcap
    bias = _summed(masks, variant, query, key)
    if bias is not None:
        scores = scores + bias
    # Given a dtype of its own to widen to, this has no backward for float16 on the CPU.
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if variant.sinks is None:
        return safe_softmax(scores, -1)
    sinks = variant.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
    return safe_softmax(torch.cat([scores, sinks], -1), -1)[..., :-1]


def as_stock_weights(weights: Tensor) -> Tensor:
    """A copy of the kernels' weights, because the backward reads those, whose rows are padded."""
    return weights.to(weights_dtype(weights), copy=True, memory_format=torch.contiguous_format)


def weights_dtype(query: Tensor) -> torch.dtype:
    """CUDA autocast runs softmax in float32, and so returns the weights in it."""
    if query.is_cuda and autocast_dtype() is not None:
        return torch.promote_types(query.dtype, torch.float32)
    return query.dtype


def _outside_band(
    variant: Variant, query: Tensor, key: Tensor, surplus: Tensor | int
) -> Tensor | None:
    """`surplus` is how many more keys there are than queries."""
    if variant.left == UNBOUNDED and variant.right == UNBOUNDED:
        return None
    queries, keys = (torch.arange(x.size(2), device=x.device) for x in (query, key))
    diagonal = queries[:, None] + (surplus if variant.aligns_last else 0)
    if variant.left == UNBOUNDED:
        return keys > diagonal + variant.right
    before = keys < diagonal - variant.left
    return before if variant.right == UNBOUNDED else before | (keys > diagonal + variant.right)


def _summed(masks: Masks, variant: Variant, query: Tensor, key: Tensor) -> Tensor | None:
    band = _outside_band(variant.causal_if(masks.causal), query, key, key.size(2) - query.size(2))
    biases = [_bias(mask, query) for mask in (*masks.hiding()[1::-1], band) if mask is not None]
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
