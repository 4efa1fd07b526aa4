"""Layer norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._paths import autocast_dtype
from .support import needs_gradient, wanted_dtypes


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        output, statistics = _C.layer_norm_forward(input, weight, bias, eps, True)
        ctx.save_for_backward(input, statistics, weight)
        ctx.dtypes = wanted_dtypes(ctx, input, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        input, statistics, weight = ctx.saved_tensors
        input_dtype, weight_dtype, bias_dtype = ctx.dtypes
        gradients = _C.layer_norm_backward(
            grads[0], input, statistics, weight, input_dtype is not None, weight_dtype, bias_dtype
        )
        return *gradients, None


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but must end in normalized_shape, {shape}"
        )
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None and vector.shape != shape:
            raise RuntimeError(f"{name} has shape {tuple(vector.shape)}, but must have {shape}")
    if autocast_dtype() is not None:
        input = input.float()
        weight, bias = (None if vector is None else vector.float() for vector in (weight, bias))
    if len(shape) > 1:
        rows = input.flatten(-len(shape))
        weight, bias = (None if vector is None else vector.flatten() for vector in (weight, bias))
        return layer_norm(rows, rows.shape[-1:], weight, bias, eps).view(input.shape)
    if needs_gradient((input, weight, bias)):
        return _LayerNorm.apply(input, weight, bias, eps)
    return _C.layer_norm_forward(input, weight, bias, eps, False)[0]
