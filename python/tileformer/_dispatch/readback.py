"""Sharing what a host sync found out about a tensor among the layers of one call of a model.

It must last no longer, since a graph's replay or an edit through `.data` changes a tensor's values
and leaves no trace. Layers do not know their model, so the finding is kept in the Python frame of
the outermost module that is being called, and goes when that returns.
"""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._runtime.internals import MODULE_CALL, current_stream_handle
from .._runtime.tracing import outside_graph

_Found = TypeVar("_Found")
_GRAPH_BREAK = inspect.unwrap(outside_graph).__code__
_NAME_IN_FRAME = "__tileformer_finding__"


class _Finding(NamedTuple):
    tensor: Tensor
    state: tuple[Any, ...]
    found: Any
    askers: set[int]  # the modules that have had it


def read_once(
    asker: nn.Module, tensor: Tensor, read: Callable[[], _Found], question: str = ""
) -> _Found:
    """What `read` finds out about `tensor`, unless an earlier layer has just found it.

    The last finding is kept for each `question`.
    """
    if torch.compiler.is_compiling() or tensor.is_inference():  # the latter counts no edits
        return read()
    frame = _frame_of_model_call()
    if frame is None:
        return read()
    # What is found may hold tensors, which belong to a stream and to an autograd mode.
    state = (
        tensor._version,
        tensor.data_ptr(),
        tensor.shape,
        tensor.is_cuda and current_stream_handle(tensor.get_device()),
        torch.is_inference_mode_enabled(),
    )
    variables, name = frame.f_locals, _NAME_IN_FRAME + question
    last: _Finding | None = variables.get(name)
    # A module that asks again has begun another step, as in a model that loops.
    if last is None or last.tensor is not tensor or last.state != state or id(asker) in last.askers:
        last = variables[name] = _Finding(tensor, state, read(), set())
    last.askers.add(id(asker))
    return last.found


def _frame_of_model_call() -> FrameType | None:
    """Compiled code may replay a graph between any two of its calls, so each counts alone."""
    outermost = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is _GRAPH_BREAK:
            return frame
        if frame.f_code is MODULE_CALL:
            outermost = frame
        frame = frame.f_back
    return outermost
