"""Softmax."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import kernels_for


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        output = _C.softmax_forward(input)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> Tensor:
        return kernels_for(kernels, *grads).softmax_backward(grads[0], ctx.saved_tensors[0])


torch.library.register_autograd(
    operators.softmax_forward,
    partial(_Softmax.backward, kernels=operators),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def softmax(input: Tensor, dim: int, *, follow_autocast: bool) -> Tensor:
    if follow_autocast and autocast_dtype() is not None:
        input = input.float()
    if input.dim() == 0:
        return softmax(input[None], dim, follow_autocast=False)[0]
    apply = operators.softmax_forward if through_operators() else _Softmax.apply
    if dim in (-1, input.dim() - 1):
        return apply(input)
    return apply(input.movedim(dim, -1)).movedim(-1, dim).contiguous()
