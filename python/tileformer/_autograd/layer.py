"""The whole layer as one autograd function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._masks import Masks
from .support import (
    mask_gradient,
    masks_to_save,
    needs_gradient,
    refuse_double_backward,
)

_PARAMETERS = 12


class _EncoderLayer(torch.autograd.Function):
    """Its arguments begin in the order of the op's gradients: parameters, input, masks."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *parameters, input, padding, general, seed, options = arguments
        output, saved = _C.layer_forward(input, parameters, (padding, general), seed, options, True)
        ctx.save_for_backward(*parameters, padding, general, seed, *saved)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        tensors = ctx.saved_tensors
        padding, general, seed, *saved = tensors[_PARAMETERS:]
        *wanted, wants_padding, wants_general, _, _ = ctx.needs_input_grad
        wanted.append(wants_padding or wants_general)
        *gradients, grad_scores = _C.layer_backward(
            grads[0], tensors[:_PARAMETERS], (padding, general), seed, ctx.options, saved, wanted
        )
        grad_padding = mask_gradient(grad_scores, padding, wants_padding)
        grad_general = mask_gradient(grad_scores, general, wants_general)
        return *gradients, grad_padding, grad_general, None, None


def fused_layer(
    input: Tensor,
    parameters: Sequence[Tensor | None],
    masks: Masks,
    options: _C.LayerOptions,
    has_dropout: bool,
) -> Tensor:
    seed = _C.draw_seed(input) if has_dropout else None
    if needs_gradient((input, *parameters, masks.padding, masks.general)):
        return _EncoderLayer.apply(*parameters, input, *masks_to_save(masks), seed, options)
    return _C.layer_forward(input, parameters, masks[:2], seed, options, False)[0]
