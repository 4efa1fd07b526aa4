"""Attention, tiled or materialised."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._interception import through_operators
from .._masks import Masks
from .._operators import attention as operators
from .._operators import kernels as kernel_operators
from .._operators import library
from .._paths import needs_gradient
from .._reference import attention as reference
from .._reference.gradients import differentiate
from .support import kernels_for, masks_to_save, save

_Maybe = Tensor | None
# Both forwards take the query, key, value, two masks and the seed, and then these.
_Settings = tuple[str, float | None, float, bool, bool]  # kind, scale, dropout, causal, true_keeps


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, _Maybe]:
        query, key, value, padding, general, seed, settings = inputs
        options = operators.options_for(query, *settings)
        results = _C.attention_forward(query, key, value, (padding, general), seed, options, True)
        _save(ctx, inputs[:6], settings, results)
        return results[0], _weights(*results[1:]) if settings[0] == "materialised" else None

    @staticmethod
    def backward(ctx: Any, *grads: _Maybe) -> tuple[_Maybe, ...]:
        return *_backward(ctx, _C, *grads), None, None


def _save(ctx: Any, tensors: Sequence[_Maybe], settings: _Settings, results: Sequence[Any]) -> None:
    out, softmax, dropped = results
    save(ctx, *tensors, None if settings[0] == "materialised" else out, softmax, dropped)
    ctx.settings = settings
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, planned: ModuleType, grad_out: _Maybe, grad_weights: _Maybe
) -> Sequence[_Maybe]:
    """The gradients of the query, key, value and both masks."""
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:5]
    query, key, value, padding, general, seed, *results = saved
    if grad_out is None:
        grad_out = query.new_zeros(*query.shape[:3], value.size(3))
    kernels, masks = kernels_for(planned, grad_out, grad_weights), (padding, general)
    if kernels is _C:
        options = operators.options_for(query, *ctx.settings)
        *gradients, grad_scores = _C.attention_backward(
            grad_out, grad_weights, query, key, value, masks, seed, options, results
        )
    elif kernels is kernel_operators:
        *gradients, grad_scores = operators.backward(
            grad_out, grad_weights, *saved, *ctx.settings, any(wanted[3:])
        )
    else:
        attend = partial(_attend_by_reference, seed, ctx.settings)
        return differentiate(attend, saved[:5], wanted, (grad_out, grad_weights))
    sum_for = _C.mask_gradient if kernels is _C else library.mask_gradient
    grad_masks = [
        sum_for(grad_scores, mask) if needed and grad_scores is not None else None
        for mask, needed in zip(masks, wanted[3:], strict=True)
    ]
    return *gradients, *grad_masks


def _attend_by_reference(
    seed: _Maybe, settings: _Settings, query: Tensor, key: Tensor, value: Tensor, *masks: _Maybe
) -> tuple[Tensor, Tensor]:
    _, scale, dropout, causal, true_keeps = settings
    padding, general = (
        ~mask if true_keeps and mask is not None and mask.dtype is torch.bool else mask
        for mask in masks
    )
    hiding = Masks(padding, general, causal)
    return reference.attend(query, key, value, hiding, scale, dropout, seed)


def _save_for_operator(ctx: Any, inputs: Any, output: Sequence[Any]) -> None:
    _, softmax, dropped = output
    # Which of the results are the weights.
    ctx.weights_at = None if inputs[6] != "materialised" else 1 if dropped is None else 2
    if ctx.weights_at != 1:
        ctx.mark_non_differentiable(softmax)
    _save(ctx, inputs[:6], inputs[6:], output)


def _differentiate_operator(ctx: Any, *grads: _Maybe) -> tuple[_Maybe, ...]:
    grad_weights = None if ctx.weights_at is None else grads[ctx.weights_at]
    gradients = _backward(ctx, kernel_operators, grads[0], grad_weights)
    return *gradients, None, *(None for _ in ctx.settings)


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
    if through_operators():
        seed = library.draw_seed(query) if dropout else None
        out, probs, dropped = operators.forward(query, key, value, *masks[:2], seed, *settings)
        return out, _weights(probs, dropped) if need_weights else None
    seed = _C.draw_seed(query) if dropout else None
    if needs_gradient((query, key, value, masks.padding, masks.general)):
        out, weights = _Attention.apply(query, key, value, *masks_to_save(masks), seed, settings)
    else:
        options = operators.options_for(query, *settings)
        out, probs, dropped = _C.attention_forward(
            query, key, value, masks[:2], seed, options, False
        )
        weights = _weights(probs, dropped)
    return out, weights if need_weights else None


def _weights(probs: Tensor | None, dropped: Tensor | None) -> Tensor | None:
    return probs if dropped is None else dropped
