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
from .reference import attention as reference
from .support import kernels_for, save

_Maybe = Tensor | None


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    """The inputs are the query, key, value, both masks and the seed, and then the settings."""
    out, softmax, dropped = output
    is_tiled = inputs[6] != "materialised"
    ctx.weights_at = None if is_tiled else 1 if dropped is None else 2  # among the results
    if ctx.weights_at != 1:
        ctx.mark_non_differentiable(softmax)
    save(ctx, *inputs[:6], out if is_tiled else None, softmax, dropped)
    ctx.settings = inputs[6:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grads: _Maybe) -> tuple[_Maybe, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:5]
    query, _, value, *masks, seed = saved[:6]
    grad_out, grad_weights = grads[0], None if ctx.weights_at is None else grads[ctx.weights_at]
    if grad_out is None:
        grad_out = query.new_zeros(*query.shape[:3], value.size(3))
    if kernels_for(kernel_operators, grad_out, grad_weights) is kernel_operators:
        *gradients, grad_scores = operators.backward(
            grad_out, grad_weights, *saved, *ctx.settings, any(wanted[3:])
        )
        gradients += [
            library.mask_gradient(grad_scores, mask) if needed else None
            for mask, needed in zip(masks, wanted[3:], strict=True)
        ]
    else:
        options = operators.options_for(query, *ctx.settings)
        gradients = reference.backward((grad_out, grad_weights), saved[:5], wanted, seed, options)
    return *gradients, None, *(None for _ in ctx.settings)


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
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors. Returns the context, and the weights if needed."""
    settings = kind, scale, dropout, masks.causal, masks.true_keeps
    if through_operators():
        seed = library.draw_seed(query) if dropout else None
        out, probs, dropped = operators.forward(query, key, value, *masks[:2], seed, *settings)
        return out, (probs if dropped is None else dropped) if need_weights else None
    results = _C.attention(query, key, value, masks[:2], operators.options_for(query, *settings))
    return results[0], results[1] if need_weights else None
