"""Packing and unpacking tokens, each the other's backward."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .reference import kernels as reference
from .support import kernels_for


def _movers(grad: Tensor) -> Any:
    """Packing has no operators."""
    return _C if kernels_for(_C, grad) is _C else reference


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, padded: Tensor, plan: _C.PackingPlan, batch_first: bool, padding: Tensor
    ) -> Tensor:
        ctx.layout = plan, batch_first
        return _C.pack_tokens(padded, plan, batch_first, padding)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, batch_first = ctx.layout
        return _movers(grads[0]).unpack_tokens(grads[0], plan, batch_first), None, None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, plan: _C.PackingPlan, batch_first: bool) -> Tensor:
        ctx.layout = plan, batch_first
        return _C.unpack_tokens(packed, plan, batch_first)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, batch_first = ctx.layout
        return _movers(grads[0]).pack_tokens(grads[0], plan, batch_first, None), None, None


pack = _Pack.apply
unpack = _Unpack.apply
