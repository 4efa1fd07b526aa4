"""The head transforms, each the other's backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import kernels_for


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    ctx.shape = inputs[0].shape


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        return _C.to_heads(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> tuple[Tensor | None, ...]:
        kernels = kernels_for(kernels, *grads)
        grad_x = kernels.to_tokens(grads[0])
        grad_bias = kernels.token_sums(grad_x) if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bias


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return _C.to_tokens(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor, kernels: Any = _C) -> Tensor:
        kernels = kernels_for(kernels, *grads)
        count, _, heads, _, _ = ctx.shape
        if count * heads == 0:
            return grads[0].new_empty(ctx.shape)
        return kernels.to_heads(grads[0], int(heads), int(count), None)


torch.library.register_autograd(operators.to_heads, partial(_ToHeads.backward, kernels=operators))
torch.library.register_autograd(
    operators.to_tokens, partial(_ToTokens.backward, kernels=operators), setup_context=_save
)


def to_heads(x: Tensor, heads: int, count: int, bias: Tensor | None) -> Tensor:
    apply = operators.to_heads if through_operators() else _ToHeads.apply
    return apply(x, heads, count, bias)


def to_tokens(x: Tensor) -> Tensor:
    return (operators.to_tokens if through_operators() else _ToTokens.apply)(x)
