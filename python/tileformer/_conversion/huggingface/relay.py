"""Handing `Step`s on from layer to layer, since the checks take longer than a token's kernels.

A layer is in the same call of the model if its input is the very output of an earlier layer. It
takes a step that was made for the very same reading and arguments. Nothing outlives that output,
or the cache's last layer. Another thread can only displace what is handed on.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.controls import settings
from ..._dispatch.reading import Reader, at_path, read
from ..._runtime.tensors import count_edits
from .lazy_mask import LazyMask, is_unchanged
from .steps import Step

# By `_key`. Each step comes with its arguments, which keeps their ids taken.
_Steps = dict[tuple[Any, ...], tuple[Step, dict[str, Any]]]


# By the layer that ran last: its output, its index, its reader, and the steps so far.
_handed: tuple[weakref.ref[Tensor], int, Reader, _Steps] | None = None


def resume(layer: Any, x: Tensor, arguments: dict[str, Any]) -> Sequence[Any] | None:
    """The layer's results; or None, if it must check for itself."""
    handed = _handed
    if handed is None or handed[0]() is not x or torch.is_grad_enabled():
        return None
    _, last_index, reader, steps = handed
    reading, tensors = read(layer, reader)
    if isinstance(reading, str):
        return None
    known = steps.get(_key(reading.text, arguments))
    if known is None:
        return None
    step, index = known[0], _index(layer)
    if index <= last_index:  # a loop has come round
        return None
    output = step.run(layer, tensors, x, index)
    _hand_on(step, output, index, reader, steps)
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
        if handed is not None:
            last_output, last_index, _, earlier = handed
            steps = earlier if last_output() is x and last_index < index else {}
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
    _handed = None if is_last else (weakref.ref(output, _forget), index, reader, steps)


def _forget(_: object) -> None:
    global _handed
    _handed = None
