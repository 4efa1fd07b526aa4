"""The weight GEMMs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._interception import through_operators
from .._operators import kernels as operators
from .._paths import autocast_dtype, needs_gradient
from .._reference import kernels as reference
from .support import cast_for_autocast, kernels_for, save, wanted_dtypes


def _save(ctx: Any, inputs: tuple[Any, ...], cast_input: Tensor, cast_weight: Tensor) -> None:
    wants_input, wants_weight = ctx.needs_input_grad[:2]
    save(ctx, cast_input if wants_weight else None, cast_weight if wants_input else None)
    ctx.dtypes = wanted_dtypes(ctx, *inputs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output, cast_input, cast_weight = _C.linear_forward(input, weight, bias, autocast_dtype())
        _save(ctx, (input, weight, bias), cast_input, cast_weight)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> tuple[Tensor | None, ...]:
        kernels, operands = kernels_for(kernels, *grads), ctx.saved_tensors
        if kernels is reference:  # what was saved may be casts, which autograd has not seen made
            operands = [None if t is None else _C.as_input(t, i) for i, t in enumerate(operands)]
        return kernels.linear_backward(grads[0], *operands, *ctx.dtypes)


torch.library.register_autograd(
    operators.linear_forward,
    partial(_Linear.backward, kernels=operators),
    setup_context=lambda ctx, inputs, output: _save(ctx, inputs, *inputs[:2]),
)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() == 1:
        return linear(input, weight[None], bias)[..., 0]
    if bias is not None and bias.shape != weight.shape[:1]:  # stock broadcasts such a bias
        output = linear(input, weight)
        return output + bias.expand_as(output).to(output.dtype)
    if through_operators():
        bias = None if bias is None else cast_for_autocast(bias)[0]
        return operators.linear_forward(*cast_for_autocast(input, weight), bias)
    if needs_gradient((input, weight, bias)):
        return _Linear.apply(input, weight, bias)
    return _C.linear_forward(input, weight, bias, autocast_dtype())[0]
