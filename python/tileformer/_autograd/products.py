"""The attention GEMMs, on strided batches."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .support import cast_for_autocast


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, transpose_b: bool, scale: float) -> Tensor:
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.transpose_b, ctx.scale = transpose_b, scale
        return _C.batched_product(a, False, b, transpose_b, scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        (a, b), grad = ctx.saved_tensors, grads[0]
        grad_a = grad_b = None
        if b is not None:
            grad_a = _C.batched_product(grad, False, b, not ctx.transpose_b, ctx.scale)
        if a is not None:
            left, right = (grad, a) if ctx.transpose_b else (a, grad)
            grad_b = _C.batched_product(left, True, right, False, ctx.scale)
        return grad_a, grad_b, None, None


def product(a: Tensor, b: Tensor, *, transpose_second: bool, scale: float) -> Tensor:
    return _Product.apply(*cast_for_autocast(a, b), transpose_second, scale)
