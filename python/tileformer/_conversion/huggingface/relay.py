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
from .steps import Step

# By ids. Each step comes with its arguments, which keeps those ids taken.
_Steps = dict[tuple[Any, ...], tuple[Step, dict[str, Any]]]
# The last layer's output, layer_idx and reader, and the steps so far.
_handed: tuple[weakref.ref[Tensor], int, Reader, _Steps] | None = None


def resume(layer: Any, x: Tensor, arguments: dict[str, Any]) -> Sequence[Any] | None:
    """The layer's results; or None, if it must check for itself."""
    handed = _handed
    if handed is None or handed[0]() is not x or torch.is_grad_enabled():
        return None
    _, earlier, reader, steps = handed
    reading, tensors = read(layer, reader)
    if isinstance(reading, str):
        return None
    known = steps.get((id(reading.text), *arguments, *map(id, arguments.values())))
    if known is None:
        return None
    step, index = known[0], _index(layer)
    if index <= earlier:  # a loop has come round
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
    if not (torch.compiler.is_compiling() or torch.is_grad_enabled() or settings.observer):
        handed = _handed
        goes_on = handed is not None and handed[0]() is x and handed[1] < index
        steps = handed[3] if handed is not None and goes_on else {}
        if arguments is not None:
            key = id(step.descriptions[0]), *arguments, *map(id, arguments.values())
            steps[key] = step, arguments
        _hand_on(step, output, index, reader, steps)
    return output, *step.others


def _index(layer: Any) -> int:
    return at_path(layer, layer.family.attends.module).layer_idx


def _hand_on(step: Step, output: Tensor, index: int, reader: Reader, steps: _Steps) -> None:
    global _handed
    is_last = index + 1 >= len(step.own.layers)
    _handed = None if is_last else (weakref.ref(output, _forget), index, reader, steps)


def _forget(_: object) -> None:
    global _handed
    _handed = None
