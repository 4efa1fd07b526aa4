"""Handing `Step`s on from layer to layer, since the checks take longer than a token's kernels.

A layer is in the same call of the model if its input is the very output of an earlier layer. It
takes a step that was made for the very same reading and arguments. Nothing outlives that output,
or the cache's last layer. Another thread can only displace what is handed on.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch.controls import settings
from ..._dispatch.reading import Reader, at_path, read
from ..._runtime.tensors import count_edits
from .lazy_mask import LazyMask, is_unchanged
from .steps import Step

# By `_key`. Each step comes with its arguments, which keeps their ids taken.
_Steps = dict[tuple[Any, ...], tuple[Step, dict[str, Any]]]


class _Handed(NamedTuple):
    """By the layer that ran last."""

    output: weakref.ref[Tensor]
    layer_idx: int
    reader: Reader
    steps: _Steps


_handed: _Handed | None = None


def resume(layer: Any, x: Tensor, arguments: dict[str, Any]) -> Sequence[Any] | None:
    """The layer's results; or None, if it must check for itself."""
    handed = _handed
    if handed is None or handed.output() is not x or torch.is_grad_enabled():
        return None
    reading, tensors = read(layer, handed.reader)
    if isinstance(reading, str):
        return None
    known = handed.steps.get(_key(reading.text, arguments))
    if known is None:
        return None
    step, index = known[0], _index(layer)
    if index <= handed.layer_idx:  # a loop has come round
        return None
    output = step.run(layer, tensors, x, index)
    _hand_on(step, output, index, handed.reader, handed.steps)
    return output, *step.others


def run(
    step: Step,
    layer: Any,
    reader: Reader,
    tensors: Sequence[Tensor],
    x: Tensor,
    arguments: dict[str, Any] | None,  # None if it serves no other layer
) -> Sequence[Any]:
    """A new step."""
    index = _index(layer)
    output = step.run(layer, tensors, x, index)
    if _may_hand_on(layer):
        handed, steps = _handed, {}
        if handed is not None and handed.output() is x and handed.layer_idx < index:
            steps = handed.steps
        if arguments is not None:
            steps[_key(step.descriptions[0], arguments)] = step, arguments
        _hand_on(step, output, index, reader, steps)
    return output, *step.others


def _may_hand_on(layer: Any) -> bool:
    """A hook may change whatever the earlier layers checked."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or settings.observer:
        return False
    return not (layer._forward_pre_hooks or layer._forward_hooks)


def _key(description: str, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Only layers that are alike in every attribute have the very same text."""
    mask, edits = arguments.get("attention_mask"), 0
    if isinstance(mask, Tensor):
        edits = not is_unchanged(mask) if isinstance(mask, LazyMask) else count_edits(mask)
    return id(description), edits, *arguments, *map(id, arguments.values())


def _index(layer: Any) -> int:
    return at_path(layer, layer.family.attends.module).layer_idx


def _hand_on(step: Step, output: Tensor, index: int, reader: Reader, steps: _Steps) -> None:
    global _handed
    is_last = index + 1 >= len(step.own.layers)
    _handed = None if is_last else _Handed(weakref.ref(output, _forget), index, reader, steps)


def _forget(_: object) -> None:
    global _handed
    _handed = None
