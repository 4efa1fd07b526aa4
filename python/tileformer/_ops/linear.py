"""The weight GEMMs."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import cast_for_autocast, kernels_for, save, wanted_dtypes


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    wants_input, wants_weight = ctx.needs_input_grad[:2]
    save(ctx, inputs[0] if wants_weight else None, inputs[1] if wants_input else None)
    ctx.dtypes = wanted_dtypes(ctx, *inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return kernels_for(operators, grad).linear_backward(grad, *ctx.saved_tensors, *ctx.dtypes)


torch.library.register_autograd(operators.linear_forward, _backward, setup_context=_save)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() == 1:
        return linear(input, weight[None], bias)[..., 0]
    if bias is not None and bias.shape != weight.shape[:1]:  # stock broadcasts such a bias
        output = linear(input, weight)
        return output + bias.expand_as(output).to(output.dtype)
    if through_operators():
        bias = None if bias is None else cast_for_autocast(bias)[0]
        return operators.linear_forward(*cast_for_autocast(input, weight), bias)
    return _C.linear(input, weight, bias, autocast_dtype())
