"""The host's floor in training: what PyTorch itself costs, when the layers compute nothing."""

from typing import Any

import torch
from torch import Tensor, nn


class _Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, (grad, *ctx.parameters)))


class Idle(nn.Module):
    """One autograd node a layer, which only allocates the output and the gradients."""

    def __init__(self, stack: nn.TransformerEncoder) -> None:
        super().__init__()
        self.layers = stack.layers
        self.by_layer = [tuple(layer.parameters()) for layer in stack.layers]

    def forward(self, x: Tensor) -> Tensor:
        for parameters in self.by_layer:
            x = _Allocate.apply(x, *parameters)
        return x
