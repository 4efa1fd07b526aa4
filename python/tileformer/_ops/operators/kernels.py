"""The single kernels' operators, with the names and arguments that they have in `_C`.

The folder above gives each forward the backward that its eager function has.
"""

import math
from typing import Any

import torch
from torch import Tensor, dtype

from ... import _C
from .library import define

_Maybe = Tensor | None
NORM_STATISTICS = 4  # floats in a RowStatistics


def _empty_like(tensor: Tensor, *_: object) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _empty_if(wanted: dtype | None, like: Tensor, *sizes: int) -> _Maybe:
    return None if wanted is None else like.new_empty(sizes, dtype=wanted)


def _fake_norm(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    rows = math.prod(input.shape[:-1])
    return _empty_like(input), input.new_empty(rows, NORM_STATISTICS, dtype=torch.float32)


def _fake_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    statistics: Tensor,
    weight: _Maybe,
    wants_input: bool,
    *vector_dtypes: dtype | None,
) -> tuple[_Maybe, ...]:
    vectors = (_empty_if(wanted, input, input.size(-1)) for wanted in vector_dtypes)
    return _empty_like(input) if wants_input else None, *vectors


def _fake_linear_backward(
    grad_output: Tensor, input: _Maybe, weight: _Maybe, *dtypes: dtype | None
) -> tuple[_Maybe, ...]:
    *rows, outputs = grad_output.shape
    return (
        None if weight is None else _empty_if(dtypes[0], weight, *rows, weight.size(1)),
        None if input is None else _empty_if(dtypes[1], input, outputs, input.size(-1)),
        _empty_if(dtypes[2], grad_output, outputs),
    )


def _fake_product(a: Tensor, transpose_a: bool, b: Tensor, transpose_b: bool, _: float) -> Tensor:
    rows, columns = a.size(-1 if transpose_a else -2), b.size(-2 if transpose_b else -1)
    return a.new_empty(*a.shape[:-2], rows, columns)


def _fake_to_heads(x: Tensor, heads: int, parts: int, bias: _Maybe) -> Tensor:
    batch, length, width = x.shape
    return x.new_empty(parts, batch, heads, length, width // (parts * heads))


def _fake_to_tokens(x: Tensor) -> Tensor:
    parts, batch, heads, length, size = x.shape
    return x.new_empty(batch, length, parts * heads * size)


def _define_norm(name: str, is_rms: bool) -> tuple[Any, Any]:
    forward = define(
        f"{name}_forward",
        "(Tensor input, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor)",
        lambda input, weight, bias, eps: _C.norm_forward(is_rms, input, weight, bias, eps, True),
        _fake_norm,
    )
    backward = define(
        f"{name}_backward",
        "(Tensor grad_output, Tensor input, Tensor statistics, Tensor? weight, bool wants_input, "
        "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
        lambda *arguments: _C.norm_backward(is_rms, *arguments),
        _fake_norm_backward,
    )
    return forward, backward


layer_norm_forward, layer_norm_backward = _define_norm("layer_norm", is_rms=False)
rms_norm_forward, rms_norm_backward = _define_norm("rms_norm", is_rms=True)
linear_forward = define(
    "linear_forward",
    "(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    lambda input, weight, bias: _C.linear_forward(input, weight, bias, None)[0],
    lambda input, weight, _: input.new_empty(*input.shape[:-1], weight.size(0)),
)
linear_backward = define(
    "linear_backward",
    "(Tensor grad_output, Tensor? input, Tensor? weight, ScalarType? input_dtype, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
    _C.linear_backward,
    _fake_linear_backward,
)
batched_product = define(
    "batched_product",
    "(Tensor a, bool transpose_a, Tensor b, bool transpose_b, float alpha) -> Tensor",
    _C.batched_product,
    _fake_product,
)
softmax = define("softmax", "(Tensor input, int axis) -> Tensor", _C.softmax_forward, _empty_like)
softmax_gradient = define(
    "softmax_gradient",
    "(Tensor grad_output, Tensor output, int axis) -> Tensor",
    _C.softmax_backward,
    _empty_like,
)
to_heads = define(
    "to_heads",
    "(Tensor by_token, int heads, int parts, Tensor? bias) -> Tensor",
    _C.to_heads,
    _fake_to_heads,
)
to_tokens = define("to_tokens", "(Tensor by_head) -> Tensor", _C.to_tokens, _fake_to_tokens)
token_sums = define(
    "token_sums", "(Tensor by_token) -> Tensor", _C.token_sums, lambda x: x.new_empty(x.size(-1))
)
