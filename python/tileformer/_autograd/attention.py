"""Attention, tiled or materialised."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._masks import Masks
from .._operators import attention as operators
from .._operators import library
from .._paths import needs_gradient
from .support import masks_to_save


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: _C.AttentionOptions, tiled: bool, seed: Tensor | None, *tensors: Any
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value, *masks = tensors
        out, softmax, dropped = _C.attention_forward(query, key, value, masks, seed, options, True)
        ctx.save_for_backward(seed, *tensors, out if tiled else None, softmax, dropped)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return out, None if tiled else _weights(softmax, dropped)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        seed, query, key, value, padding, general, *results = ctx.saved_tensors
        grad_out, grad_weights = grads
        if grad_out is None:
            grad_out = query.new_zeros(*query.shape[:3], value.size(3))
        *gradients, grad_scores = _C.attention_backward(
            grad_out,
            grad_weights,
            query,
            key,
            value,
            (padding, general),
            seed,
            ctx.options,
            results,
        )
        grad_masks = (
            _C.mask_gradient(grad_scores, mask) if needed and grad_scores is not None else None
            for mask, needed in zip((padding, general), ctx.needs_input_grad[-2:], strict=True)
        )
        return None, None, None, *gradients, *grad_masks


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    out, softmax, dropped = output
    ctx.options, tiled = inputs[6:], inputs[6] != "materialised"
    if tiled or dropped is not None:
        ctx.mark_non_differentiable(softmax)
    ctx.save_for_backward(*inputs[:6], out if tiled else None, softmax, dropped)
    ctx.set_materialize_grads(False)


def _differentiate_operator(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    _C.refuse_double_backward()
    query, _, value, *masks, _, out, _, dropped = saved = ctx.saved_tensors
    grad_out, grad_weights = grads[0], grads[1 if dropped is None else 2] if out is None else None
    if grad_out is None:
        grad_out = query.new_zeros(*query.shape[:3], value.size(3))
    wants_masks = ctx.needs_input_grad[3:5]
    *gradients, grad_scores = operators.backward(
        grad_out, grad_weights, *saved, *ctx.options, any(wants_masks)
    )
    grad_masks = (
        library.mask_gradient(grad_scores, mask) if needed else None
        for mask, needed in zip(masks, wants_masks, strict=True)
    )
    return *gradients, *grad_masks, None, *(None for _ in ctx.options)


torch.library.register_autograd(
    operators.forward, _differentiate_operator, setup_context=_save_for_operator
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    *,
    kind: str,
    dropout: float,
    scale: float | None = None,
    true_keeps: bool = False,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors. Returns the context, and the weights if needed."""
    settings = kind, scale, dropout, masks.causal, true_keeps
    if torch.compiler.is_compiling():
        seed = library.draw_seed(query) if dropout else None
        out, probs, dropped = operators.forward(query, key, value, *masks[:2], seed, *settings)
        return out, _weights(probs, dropped) if need_weights else None
    options = operators.options_for(query, *settings)
    seed = _C.draw_seed(query) if dropout else None
    if needs_gradient((query, key, value, masks.padding, masks.general)):
        tiled = kind != "materialised"
        out, weights = _Attention.apply(
            options, tiled, seed, query, key, value, *masks_to_save(masks)
        )
    else:
        out, probs, dropped = _C.attention_forward(
            query, key, value, masks[:2], seed, options, False
        )
        weights = _weights(probs, dropped)
    return out, weights if need_weights else None


def _weights(probs: Tensor | None, dropped: Tensor | None) -> Tensor | None:
    return probs if dropped is None else dropped
