"""Layer norm and RMS norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.internals import AUTOCAST_WIDENS_RMS_NORM
from .._runtime.tracing import through_operators
from .operators import kernels as operators
from .support import kernels_for, save, wanted_dtypes

# What eps=None means. It is that of the arithmetic, which is float32 for every kernel dtype.
DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, inputs[0], output[1], inputs[1])
    ctx.dtypes = wanted_dtypes(ctx, *inputs[:3])


def _backward(is_rms: bool, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    input, statistics, weight = ctx.saved_tensors
    input_dtype, weight_dtype, bias_dtype = ctx.dtypes
    kernels = kernels_for(operators, *grads)
    gradients = (kernels.rms_norm_backward if is_rms else kernels.layer_norm_backward)(
        grads[0], input, statistics, weight, input_dtype is not None, weight_dtype, bias_dtype
    )
    return *gradients, None


for _is_rms, _forward in (
    (False, operators.layer_norm_forward),
    (True, operators.rms_norm_forward),
):
    torch.library.register_autograd(_forward, partial(_backward, _is_rms), setup_context=_save)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    if input.dtype is not torch.float32 and torch.is_autocast_enabled("cuda"):
        input = input.float()
    return _normalise(False, input, tuple(normalized_shape), weight, bias, eps)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor:
    if AUTOCAST_WIDENS_RMS_NORM and torch.is_autocast_enabled("cuda"):
        input = input.float()
    eps = DEFAULT_RMS_EPS if eps is None else eps
    return _normalise(True, input, tuple(normalized_shape), weight, None, eps)


def _normalise(
    is_rms: bool,
    input: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    has_one_axis = len(shape) == 1 and input.dim() > 0 and input.size(-1) == shape[0]
    if not has_one_axis and (not shape or input.shape[-len(shape) :] != shape):
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but must end in normalized_shape, {shape}"
        )
    if weight is not None and (weight.shape != shape or weight.dtype is not input.dtype):
        weight = _checked(is_rms, weight, "weight", shape)
    if bias is not None and (bias.shape != shape or bias.dtype is not input.dtype):
        bias = _checked(is_rms, bias, "bias", shape)
    if not has_one_axis:
        rows = input.flatten(-len(shape))
        weight = None if weight is None else weight.flatten()
        bias = None if bias is None else bias.flatten()
        return _normalise(is_rms, rows, (rows.size(-1),), weight, bias, eps).view(input.shape)
    if through_operators():
        forward = operators.rms_norm_forward if is_rms else operators.layer_norm_forward
        return forward(input, weight, bias, eps)[0]
    return _C.row_norm(is_rms, input, weight, bias, eps)


def _checked(is_rms: bool, tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    """Stock's RMS norm takes a weight of any dtype, and so does its layer norm under autocast."""
    if tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {tuple(tensor.shape)}, but must have {shape}")
    return tensor.float() if is_rms or torch.is_autocast_enabled("cuda") else tensor
