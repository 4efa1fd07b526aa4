"""The head transforms, each the other's backward."""

from typing import Any

import torch
from torch import Tensor

from .. import _C


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, heads: int, count: int, bias: Tensor | None) -> Tensor:
        return _C.to_heads(x, heads, count, bias, True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        grad_x = _C.to_tokens(grads[0], True)
        return grad_x, None, None, _C.token_sums(grad_x) if ctx.needs_input_grad[3] else None


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return _C.to_tokens(x, True)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        _C.refuse_double_backward()
        count, _, heads, _, _ = ctx.shape
        if count * heads == 0:
            return grads[0].new_empty(ctx.shape)
        return _C.to_heads(grads[0], heads, count, None, True)


to_heads = _ToHeads.apply
to_tokens = _ToTokens.apply
