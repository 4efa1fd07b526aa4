"""Softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import kernels_for


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(output)
    ctx.axis = inputs[1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return kernels_for(operators, grad).softmax_gradient(grad, *ctx.saved_tensors, ctx.axis), None


torch.library.register_autograd(operators.softmax, _backward, setup_context=_save)


def softmax(input: Tensor, dim: int, *, follow_autocast: bool) -> Tensor:
    if follow_autocast and autocast_dtype() is not None:
        input = input.float()
    axes = input.dim()
    if axes == 0:
        return softmax(input[None], dim, follow_autocast=False)[0]
    if not -axes <= dim < axes:
        raise IndexError(f"dim is {dim}, but must be from {-axes} to {axes - 1}")
    return (operators.softmax if through_operators() else _C.softmax)(input, dim % axes)
