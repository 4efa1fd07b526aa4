"""Packing and unpacking tokens, each the other's backward."""

from typing import Any

import torch
from torch import Tensor

from .. import _C


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, padded: Tensor, plan: _C.PackingPlan, batch_first: bool, padding: Tensor
    ) -> Tensor:
        ctx.layout = plan, batch_first
        return _C.pack_tokens(padded, plan, batch_first, padding)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        plan, batch_first = ctx.layout
        return _C.unpack_tokens(grads[0], plan, batch_first), None, None, None


class _Unpack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, plan: _C.PackingPlan, batch_first: bool) -> Tensor:
        ctx.layout = plan, batch_first
        return _C.unpack_tokens(packed, plan, batch_first)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        plan, batch_first = ctx.layout
        return _C.pack_tokens(grads[0], plan, batch_first, None), None, None


pack = _Pack.apply
unpack = _Unpack.apply
