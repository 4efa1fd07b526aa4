"""The attention GEMMs, on strided batches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import cast_for_autocast, kernels_for, save


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    a, ctx.transpose_a, b, ctx.transpose_b, ctx.scale = inputs
    wants_a, _, wants_b = ctx.needs_input_grad[:3]
    save(ctx, a if wants_b else None, b if wants_a else None)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _C.batched_product(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> tuple[Tensor | None, ...]:
        kernels = kernels_for(kernels, *grads)
        (a, b), grad = ctx.saved_tensors, grads[0]

        def multiply(left: tuple[Tensor, bool], right: tuple[Tensor, bool], flip: bool) -> Tensor:
            if flip:  # the transpose of the product
                left, right = (right[0], not right[1]), (left[0], not left[1])
            return kernels.batched_product(*left, *right, ctx.scale)

        grad_a = grad_b = None
        if b is not None:
            grad_a = multiply((grad, False), (b, not ctx.transpose_b), ctx.transpose_a)
        if a is not None:
            grad_b = multiply((a, not ctx.transpose_a), (grad, False), ctx.transpose_b)
        return grad_a, None, grad_b, None, None


torch.library.register_autograd(
    operators.batched_product, partial(_Product.backward, kernels=operators), setup_context=_save
)


def product(a: Tensor, b: Tensor, *, transpose_second: bool, scale: float) -> Tensor:
    apply = operators.batched_product if through_operators() else _Product.apply
    a, b = cast_for_autocast(a, b)
    return apply(a, False, b, transpose_second, scale)
