"""Attention, tiled or materialised."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tracing import through_operators
from .masks import Masks
from .operators import attention as operators
from .operators import kernels as kernel_operators
from .operators import library
from .operators.attention import GRADIENT_COUNT, INPUT_COUNT
from .reference import attention as reference
from .stock_attention import as_stock_weights, weights_dtype
from .support import kernels_for, save
from .variant import PLAIN, Variant

_Maybe = Tensor | None


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    out, softmax, dropped = output
    ctx.settings = inputs[INPUT_COUNT:]
    is_tiled = ctx.settings[0] != "materialised"
    ctx.weights_at = None if is_tiled else 1 if dropped is None else 2  # among the results
    if ctx.weights_at != 1:
        ctx.mark_non_differentiable(softmax)
    save(ctx, *inputs[:INPUT_COUNT], out if is_tiled else None, softmax, dropped)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grads: _Maybe) -> tuple[_Maybe, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:GRADIENT_COUNT]
    query, _, value = saved[:3]
    grad_out, grad_weights = grads[0], None if ctx.weights_at is None else grads[ctx.weights_at]
    if grad_out is None:
        grad_out = query.new_zeros(*query.shape[:3], value.size(3))
    if kernels_for(kernel_operators, grad_out, grad_weights) is kernel_operators:
        gradients = operators.backward(grad_out, grad_weights, *saved, *ctx.settings, wanted)
    else:
        options = operators.options_for(query, *ctx.settings)
        inputs = saved[:INPUT_COUNT]
        gradients = reference.backward((grad_out, grad_weights), inputs, wanted, options)
    return *gradients, *[None] * (INPUT_COUNT - GRADIENT_COUNT + len(ctx.settings))


torch.library.register_autograd(operators.forward, _backward, setup_context=_save)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    *,
    kind: str,
    dropout: float,
    scale: float | None = None,
    variant: Variant = PLAIN,
    need_weights: bool = False,
    average_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors. Returns the context, and the weights if needed.

    Tiled attention gives weights only to a plain call, and they have no gradient.
    """
    left, right, aligns_last, softcap, sinks, queries, keys = variant
    query_starts, longest_query = queries or (None, 0)
    key_starts, longest_key = keys or (None, 0)
    sinks = None if sinks is None else sinks.float()
    inputs = query, key, value, masks.padding, masks.general, sinks, query_starts, key_starts
    band = left, 0 if masks.causal else right, aligns_last
    settings = kind, scale, dropout, masks.true_keeps, *band, softcap, longest_query, longest_key
    if through_operators():
        seed = library.draw_seed(query) if dropout else None
        out, probs, dropped = operators.forward(*inputs, seed, *settings)
        weights = probs if dropped is None else dropped
    elif need_weights and kind != "materialised":
        seeded = *inputs, _C.draw_seed(query, 1) if dropout else None
        options = operators.options_for(query, *settings)
        out, statistics, _ = _C.attention_forward(seeded, options, True)
        dtype = weights_dtype(query)
        return out, _C.attention_weights(seeded, statistics, options, average_weights, dtype)
    else:
        results = _C.attention((*inputs, None), operators.options_for(query, *settings))
        out, weights = results[0], results[-1]
    if not need_weights:
        return out, None
    if average_weights:
        return out, weights.mean(1, dtype=weights_dtype(query))
    return out, as_stock_weights(weights)
