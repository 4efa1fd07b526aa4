"""Bias, activation and dropout in one pass."""

from typing import Any

import torch
from torch import Tensor

from .. import _C


class _BiasActivationDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        activation: _C.Activation,
        site: _C.DropoutSite,
        rate: float,
        seed: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, bias, seed)
        ctx.options = activation, site, rate
        return _C.activation_forward(x, bias, activation, site, rate, seed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _C.refuse_double_backward()
        x, bias, seed = ctx.saved_tensors
        activation, site, rate = ctx.options
        gradients = _C.activation_backward(grads[0], x, bias, activation, site, rate, seed)
        return *gradients, None, None, None, None


bias_activation_dropout = _BiasActivationDropout.apply
