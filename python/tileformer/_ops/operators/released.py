"""The single operators that 0.1.0's exported programs name, as adapters to today's."""

from typing import Any

from torch import Tensor

from ..variant import UNBOUNDED
from . import attention, kernels
from .library import define_composite

_Maybe = Tensor | None
_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? padding, Tensor? general, Tensor? seed"
_OPTIONS = "str kind, float? scale, float dropout, bool causal, bool true_keeps"


def _options(kind: str, scale: float, dropout: float, causal: bool, true_keeps: bool) -> list[Any]:
    return [kind, scale, dropout, true_keeps, UNBOUNDED, 0 if causal else UNBOUNDED, False, 0, 0, 0]


def _attention_forward(*arguments: Any) -> tuple[_Maybe, ...]:
    *tensors, seed = arguments[:6]
    return attention.forward(*tensors, None, None, None, seed, *_options(*arguments[6:]))


def _attention_backward(grad_out: Tensor, grad_weights: _Maybe, *arguments: Any) -> Any:
    query, key, value, padding, general, seed, *results = arguments[:9]
    *settings, wants_scores = arguments[9:]
    if wants_scores:  # of materialised attention, whose backward reads no mask
        general = query.new_empty(()).expand(*query.shape[:3], key.size(2))
    inputs = query, key, value, padding, general, None, None, None, seed
    wanted = [True, True, True, False, wants_scores, False]
    gradients = attention.backward(
        grad_out, grad_weights, *inputs, *results, *_options(*settings), wanted
    )
    return *gradients[:3], gradients[4]


define_composite(
    "attention_forward", f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", _attention_forward
)
define_composite(
    "attention_backward",
    f"(Tensor grad_out, Tensor? grad_weights, {_INPUTS}, Tensor? out, Tensor softmax, "
    f"Tensor? dropped, {_OPTIONS}, bool wants_scores) -> (Tensor, Tensor, Tensor, Tensor)",
    _attention_backward,
)
define_composite(
    "softmax_forward", "(Tensor input) -> Tensor", lambda x: kernels.softmax(x, x.dim() - 1)
)
define_composite(
    "softmax_backward",
    "(Tensor grad_output, Tensor output) -> Tensor",
    lambda grad, output: kernels.softmax_gradient(grad, output, output.dim() - 1),
)
