"""Layer norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._interception import through_operators
from .._operators import kernels as operators
from .._paths import autocast_dtype, needs_gradient
from .support import kernels_for, save, wanted_dtypes


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, inputs[0], output[1], inputs[1])
    ctx.dtypes = wanted_dtypes(ctx, *inputs[:3])


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        output, statistics = _C.layer_norm_forward(input, weight, bias, eps, True)
        _save(ctx, (input, weight, bias), (output, statistics))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> tuple[Tensor | None, ...]:
        input, statistics, weight = ctx.saved_tensors
        input_dtype, weight_dtype, bias_dtype = ctx.dtypes
        gradients = kernels_for(kernels, *grads).layer_norm_backward(
            grads[0], input, statistics, weight, input_dtype is not None, weight_dtype, bias_dtype
        )
        return *gradients, None


torch.library.register_autograd(
    operators.layer_norm_forward,
    partial(_LayerNorm.backward, kernels=operators),
    setup_context=_save,
)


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
    if through_operators():
        return operators.layer_norm_forward(input, weight, bias, eps)[0]
    if needs_gradient((input, weight, bias)):
        return _LayerNorm.apply(input, weight, bias, eps)
    return _C.layer_norm_forward(input, weight, bias, eps, False)[0]
