"""Attention's operators. Scores cross them without the padding that their rows have inside."""

from typing import Any

import torch
from torch import Tensor

from ... import _C
from .library import define

_Maybe = Tensor | None
SOFTMAX_STATISTICS = 2  # floats in a SoftmaxStatistics
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? padding, Tensor? general, Tensor? seed"
_OPTIONS = "str kind, float? scale, float dropout, bool causal, bool true_keeps"


def options_for(
    query: Tensor, kind: str, scale: float | None, dropout: float, causal: bool, true_keeps: bool
) -> _C.AttentionOptions:
    if scale is None:
        scale = max(query.size(3), 1) ** -0.5
    return _C.AttentionOptions(kind, scale, dropout, causal, true_keeps)


def _unpadded(scores: _Maybe) -> _Maybe:
    return None if scores is None else scores.contiguous()


def _forward(*arguments: Any) -> tuple[_Maybe, ...]:
    query, key, value, padding, general, seed, *options = arguments
    out, softmax, dropped = _C.attention_forward(
        query, key, value, (padding, general), seed, options_for(query, *options), True
    )
    return out, _unpadded(softmax), _unpadded(dropped)


def _backward(grad_out: Tensor, grad_weights: _Maybe, *arguments: Any) -> tuple[_Maybe, ...]:
    query, key, value, padding, general, seed = arguments[:6]
    results, options = arguments[6:9], options_for(query, *arguments[9:-1])
    *gradients, grad_scores = _C.attention_backward(
        grad_out, grad_weights, query, key, value, (padding, general), seed, options, results
    )
    return *gradients, _unpadded(grad_scores) if arguments[-1] else None


def _empty_heads(like: Tensor, size: int, kind: str) -> Tensor:
    """Tiled attention keeps the order that the first three axes of `like` have in memory."""
    order = [0, 1, 2]
    if kind != "materialised":
        order.sort(key=like.stride, reverse=True)
    sizes = (*like.shape[:3], size)
    return torch.empty_permuted(sizes, (*order, 3), dtype=like.dtype, device=like.device)


def _fake_forward(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[_Maybe, ...]:
    kind, _, dropout, _, _ = others[3:]
    out, rows = _empty_heads(query, value.size(3), kind), query.shape[:3]
    if kind != "materialised":
        return out, query.new_empty(*rows, SOFTMAX_STATISTICS, dtype=torch.float32), None
    scores = (*rows, key.size(2))
    return out, query.new_empty(scores), query.new_empty(scores) if dropout else None


def _fake_backward(grad_out: Tensor, grad_weights: _Maybe, *arguments: Any) -> tuple[_Maybe, ...]:
    (query, key, value), kind, wants_scores = arguments[:3], arguments[9], arguments[-1]
    gradients = (_empty_heads(tensor, tensor.size(3), kind) for tensor in (query, key, value))
    return *gradients, query.new_empty(*query.shape[:3], key.size(2)) if wants_scores else None


forward = define(
    "attention_forward",
    f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
backward = define(
    "attention_backward",
    f"(Tensor grad_out, Tensor? grad_weights, {_INPUTS}, Tensor? out, Tensor softmax, "
    f"Tensor? dropped, {_OPTIONS}, bool wants_scores) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)
