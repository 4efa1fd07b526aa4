"""Layer norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import kernels_for, save, wanted_dtypes


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, inputs[0], output[1], inputs[1])
    ctx.dtypes = wanted_dtypes(ctx, *inputs[:3])


def _backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    input, statistics, weight = ctx.saved_tensors
    input_dtype, weight_dtype, bias_dtype = ctx.dtypes
    gradients = kernels_for(operators, *grads).layer_norm_backward(
        grads[0], input, statistics, weight, input_dtype is not None, weight_dtype, bias_dtype
    )
    return *gradients, None


torch.library.register_autograd(operators.layer_norm_forward, _backward, setup_context=_save)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    shape = tuple(normalized_shape)
    if len(shape) != 1 or not input.dim() or input.size(-1) != shape[0]:
        return _over_several_axes(input, shape, weight, bias, eps)
    if weight is not None and (weight.shape != shape or weight.dtype is not torch.float32):
        weight = _as_vector(weight, "weight", shape)
    if bias is not None and (bias.shape != shape or bias.dtype is not torch.float32):
        bias = _as_vector(bias, "bias", shape)
    if input.dtype is not torch.float32 and torch.is_autocast_enabled("cuda"):
        input = input.float()
    if through_operators():
        return operators.layer_norm_forward(input, weight, bias, eps)[0]
    return _C.layer_norm(input, weight, bias, eps)


def _over_several_axes(
    input: Tensor, shape: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but must end in normalized_shape, {shape}"
        )
    rows = input.flatten(-len(shape))
    weight = None if weight is None else _as_vector(weight, "weight", shape)
    bias = None if bias is None else _as_vector(bias, "bias", shape)
    return layer_norm(rows, rows.shape[-1:], weight, bias, eps).view(input.shape)


def _as_vector(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but must have {shape}")
    tensor = tensor.float() if torch.is_autocast_enabled("cuda") else tensor
    return tensor.flatten() if len(shape) > 1 else tensor
