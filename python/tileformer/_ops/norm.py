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
    if not shape or input.shape[-len(shape) :] != shape:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but must end in normalized_shape, {shape}"
        )
    if input.dtype is not torch.float32 and torch.is_autocast_enabled("cuda"):
        input = input.float()
    vectors = [weight, bias]
    for place, vector in enumerate(vectors):
        if vector is None:
            continue
        if vector.shape != shape:
            name = ("weight", "bias")[place]
            raise RuntimeError(f"{name} has shape {tuple(vector.shape)}, but must have {shape}")
        if vector.dtype is not torch.float32 and torch.is_autocast_enabled("cuda"):
            vectors[place] = vector.float()
    weight, bias = vectors
    if len(shape) > 1:
        rows = input.flatten(-len(shape))
        weight, bias = (None if vector is None else vector.flatten() for vector in vectors)
        return layer_norm(rows, rows.shape[-1:], weight, bias, eps).view(input.shape)
    if through_operators():
        return operators.layer_norm_forward(input, weight, bias, eps)[0]
    return _C.layer_norm(input, weight, bias, eps)
