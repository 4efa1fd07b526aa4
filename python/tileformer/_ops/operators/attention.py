"""Attention's operators. Scores cross them without the padding that their rows have inside."""

from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..offsets import check_offsets
from .library import define

_Maybe = Tensor | None
SOFTMAX_STATISTICS = 2  # floats in a SoftmaxStatistics
# These two follow AttentionInput and AttentionOptions, in C++.
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? padding, Tensor? general, Tensor? sinks, "
    "Tensor? query_starts, Tensor? key_starts, Tensor? seed"
)
_OPTIONS = (
    "str kind, float? scale, float dropout, bool true_keeps, SymInt left, SymInt right, "
    "bool aligns_last, float softcap, SymInt longest_query, SymInt longest_key"
)
INPUT_COUNT, GRADIENT_COUNT = 9, 6


def options_for(query: Tensor, kind: str, scale: float | None, *others: Any) -> _C.AttentionOptions:
    if scale is None:
        scale = max(query.size(3), 1) ** -0.5
    return _C.AttentionOptions(kind, scale, *others)


def _unpadded(scores: _Maybe) -> _Maybe:
    return None if scores is None else scores.contiguous()


def _forward(*arguments: Any) -> tuple[_Maybe, ...]:
    inputs, options = arguments[:INPUT_COUNT], options_for(arguments[0], *arguments[INPUT_COUNT:])
    query, key, *_, query_starts, key_starts, _ = inputs
    if query_starts is not None and not torch.cuda.is_current_stream_capturing():
        check_offsets(query_starts, query.size(2), options.longest_query, "q")
        check_offsets(key_starts, key.size(2), options.longest_key, "k")
    out, softmax, dropped = _C.attention_forward(inputs, options, True)
    return out, _unpadded(softmax), _unpadded(dropped)


def _backward(grad_out: Tensor, grad_weights: _Maybe, *arguments: Any) -> tuple[_Maybe, ...]:
    inputs, (out, softmax, dropped, *settings, wanted) = (
        arguments[:INPUT_COUNT],
        arguments[INPUT_COUNT:],
    )
    options = options_for(inputs[0], *settings)
    gradients = _C.attention_backward(
        grad_out, grad_weights, inputs, (out, softmax, dropped), options, wanted
    )
    return *gradients[:3], *map(_unpadded, gradients[3:])


def _empty_heads(like: Tensor, size: int, kind: str) -> Tensor:
    """Tiled attention keeps the order that the first three axes of `like` have in memory."""
    order = [0, 1, 2]
    if kind != "materialised":
        order.sort(key=like.stride, reverse=True)
    sizes = (*like.shape[:3], size)
    return torch.empty_permuted(sizes, (*order, 3), dtype=like.dtype, device=like.device)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[_Maybe, ...]:
    kind, _, dropout = others[INPUT_COUNT - 3 : INPUT_COUNT]
    out, rows = _empty_heads(query, value.size(3), kind), query.shape[:3]
    if kind != "materialised":
        return out, query.new_empty(*rows, SOFTMAX_STATISTICS, dtype=torch.float32), None
    scores = (*rows, key.size(2))
    return out, query.new_empty(scores), query.new_empty(scores) if dropout else None


def _fake_backward(grad_out: Tensor, grad_weights: _Maybe, *arguments: Any) -> tuple[_Maybe, ...]:
    kind, wanted = arguments[INPUT_COUNT + 3], arguments[-1]
    heads = (_empty_heads(tensor, tensor.size(3), kind) for tensor in arguments[:3])
    pairs = zip(arguments[3:GRADIENT_COUNT], wanted[3:], strict=True)
    return *heads, *(like.new_empty(like.shape) if is_wanted else None for like, is_wanted in pairs)


forward = define(
    "attention", f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", _forward, _fake_forward
)
backward = define(
    "attention_gradients",
    f"(Tensor grad_out, Tensor? grad_weights, {_INPUTS}, Tensor? out, Tensor softmax, "
    f"Tensor? dropped, {_OPTIONS}, bool[] wanted) -> ({', '.join(['Tensor'] * GRADIENT_COUNT)})",
    _backward,
    _fake_backward,
)
