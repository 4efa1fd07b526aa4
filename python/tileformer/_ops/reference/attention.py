"""Attention, and dropout with the bits that the kernels draw."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _C
from ..masks import Masks, Sequences
from ..stock_attention import as_rectangles, probabilities, repeat_heads
from ..variant import PLAIN, Variant
from .gradients import differentiate

_Pair = tuple[Tensor, Tensor]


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
    variant: Variant = PLAIN,
) -> tuple[Tensor, Tensor]:
    """On [batch, heads, length, size] tensors, in float32 or wider.

    Returns the context and the weights.
    """
    key, value = repeat_heads(query, widened(key), widened(value))
    probs = probabilities(widened(query), key, masks, scale, variant)
    weights = dropped(probs, site, dropout, seed)
    return (weights @ value).to(query.dtype), weights.to(query.dtype)


def backward(
    grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
    options: _C.AttentionOptions,
) -> list[Tensor | None]:
    """The inputs are those of the `attention` operator, and the first six have gradients."""
    query_starts, key_starts, seed = inputs[6:]

    def on_kernels_bits(q: Tensor, k: Tensor, v: Tensor, masks: Masks, variant: Variant) -> _Pair:
        return attend(q, k, v, masks, options.scale, options.dropout, seed, 0, variant)

    def run(query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> _Pair:
        padding, general, sinks = others
        variant = Variant(options.left, options.right, options.aligns_last, options.softcap, sinks)
        if query_starts is None or key_starts is None:
            masks = Masks(padding, general, False, options.true_keeps)
            return on_kernels_bits(query, key, value, masks, variant)
        packed = variant._replace(
            queries=Sequences(query_starts, min(options.longest_query, query.size(2))),
            keys=Sequences(key_starts, min(options.longest_key, key.size(2))),
        )
        context = as_rectangles(lambda *x: on_kernels_bits(*x)[0], (query, key, value), packed)
        return context, context.new_empty(0)  # tiled attention has no weights

    return differentiate(run, inputs[:6], wanted, grads)
