"""The weight GEMMs."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._paths import autocast_dtype
from .support import needs_gradient, wanted_dtypes


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output, cast_input, cast_weight = _C.linear_forward(input, weight, bias, autocast_dtype())
        wants_input, wants_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(
            cast_input if wants_weight else None, cast_weight if wants_input else None
        )
        ctx.dtypes = wanted_dtypes(ctx, input, weight, bias)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        input, weight = ctx.saved_tensors
        return _C.linear_backward(grads[0], input, weight, *ctx.dtypes)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() == 1:
        return linear(input, weight[None], bias)[..., 0]
    if bias is not None and bias.shape != weight.shape[:1]:  # stock broadcasts such a bias
        output = linear(input, weight)
        return output + bias.expand_as(output).to(output.dtype)
    if needs_gradient((input, weight, bias)):
        return _Linear.apply(input, weight, bias)
    return _C.linear_forward(input, weight, bias, autocast_dtype())[0]
