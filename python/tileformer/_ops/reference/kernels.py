"""The single kernels, with the names and arguments that they have in `_C`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, dtype

from ... import _C
from ..._runtime import internals

_Maybe = Tensor | None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def layer_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    statistics: Tensor,
    weight: _Maybe,
    wants_input: bool,
    weight_dtype: dtype | None,
    bias_dtype: dtype | None,
) -> tuple[_Maybe, ...]:
    mean, remainder, inverse_deviation, _ = statistics.detach().split(1, dim=1)  # a RowStatistics
    grad = _rows(grad_output).float()
    # Its own derivative knows that the statistics depend on the input.
    grad_input, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
        grad,
        _rows(input).float(),
        input.shape[-1:],
        mean + remainder,
        inverse_deviation.contiguous(),
        grad.new_ones(input.size(-1)) if weight is None else weight.float(),
        None,
        (True, True, False),
    )
    return (
        grad_input.reshape(input.shape) if wants_input else None,
        None if weight_dtype is None else grad_weight,
        None if bias_dtype is None else grad.sum(0),
    )


def rms_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    statistics: Tensor,
    weight: _Maybe,
    wants_input: bool,
    weight_dtype: dtype | None,
    bias_dtype: dtype | None,
) -> tuple[_Maybe, ...]:
    grad, x = _rows(grad_output).float(), _rows(input).float()
    saved = statistics.detach()[:, 2:3]  # a RowStatistics has rsqrt(mean(x**2) + eps) there
    # The same value, as a function of the input, for this backward's own derivative.
    square = (x * saved).square().mean(1, keepdim=True)
    inverse = saved * (1 + (square - square.detach())).rsqrt()
    unit, scaled = x * inverse, grad if weight is None else grad * weight.float()
    grad_input = inverse * (scaled - unit * (scaled * unit).mean(1, keepdim=True))
    return (
        grad_input.reshape(input.shape) if wants_input else None,
        None if weight_dtype is None else (grad * unit).sum(0),
        None if bias_dtype is None else grad.sum(0),
    )


def linear_backward(
    grad_output: Tensor, input: _Maybe, weight: _Maybe, *dtypes: dtype | None
) -> tuple[_Maybe, ...]:
    """The input is there if the weight's gradient is wanted, and the weight if the input's is."""
    return (
        None if weight is None else grad_output @ weight,
        None if input is None else _rows(grad_output).t() @ _rows(input),
        None if dtypes[2] is None else _rows(grad_output).sum(0),
    )


def batched_product(
    a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool, alpha: float
) -> Tensor:
    return alpha * (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def softmax_gradient(grad_output: Tensor, output: Tensor, axis: int) -> Tensor:
    return internals.softmax_backward(grad_output, output, axis, output.dtype)


def to_heads(by_token: Tensor, heads: int, parts: int, bias: _Maybe) -> Tensor:
    batch, length, width = by_token.shape
    summed = by_token if bias is None else by_token + bias
    split = summed.reshape(batch, length, parts, heads, width // parts // heads)
    return split.permute(2, 0, 3, 1, 4).clone(memory_format=torch.contiguous_format)


def to_tokens(by_head: Tensor) -> Tensor:
    parts, batch, heads, length, size = by_head.shape
    by_token = by_head.permute(1, 3, 0, 2, 4).clone(memory_format=torch.contiguous_format)
    return by_token.view(batch, length, parts * heads * size)


def token_sums(by_token: Tensor) -> Tensor:
    return _rows(by_token).sum(0)


def pack_tokens(padded: Tensor, plan: _C.PackingPlan, batch_first: bool, _: None) -> Tensor:
    return gather(padded, _packed_rows(plan, batch_first), plan.tokens)


def unpack_tokens(packed: Tensor, plan: _C.PackingPlan, batch_first: bool) -> Tensor:
    return spread(packed, _packed_rows(plan, batch_first))


def _packed_rows(plan: _C.PackingPlan, batch_first: bool) -> Tensor:
    rows = torch.where(plan.ranks < 0, plan.tokens, plan.first_rows[:, None] + plan.ranks)
    return rows if batch_first else rows.T


def spread(packed: Tensor, rows: Tensor) -> Tensor:
    """`rows` has each position's row of [1, tokens, width], or `tokens` where it is padding."""
    with_zeros = F.pad(packed[0], (0, 0, 0, 1))
    return with_zeros.index_select(0, rows.flatten()).reshape(*rows.shape, packed.size(2))


def gather(padded: Tensor, rows: Tensor, tokens: int) -> Tensor:
    """The reverse of `spread`."""
    zeros = torch.zeros(tokens + 1, padded.size(2), dtype=padded.dtype, device=padded.device)
    return zeros.index_add(0, rows.flatten(), _rows(padded))[None, :tokens]
