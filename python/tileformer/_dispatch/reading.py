"""Reading a layer for a call, which is quick while nothing about it has changed."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _C
from .._blocks.description import (
    MOST_TENSORS,
    Description,
    Norm,
    attentions,
    seed_count,
    tensor_names,
    to_text,
)
from .._runtime import extension
from .._runtime.internals import is_jit_tracing, member
from .._runtime.sharding import is_gathered_for_calls, is_partitioned, is_zeros_leaf
from .._runtime.tensors import unusual_tensor
from .._runtime.tracing import as_constant
from .children import watched_everywhere
from .fp8 import Part, read_parts
from .placement import has_device_hooks

# A layer's description, or the reason why its children must be called. It looks at nothing but the
# modules' own attributes, hooks and classes, since only those are in a fingerprint.
Reader = Callable[[Any], Description | str]

_MOST_READINGS = 1024


class Reading(NamedTuple):
    description: Description
    text: str
    heads: int  # none, without attention
    head_size: int | None  # as in `Attention`
    only_for_tiles: str | None  # a feature that is not fused beside materialised attention
    drops: bool
    fp8_parts: tuple[Part, ...]  # none, without the keyword
    has_device_hooks: bool


# By fingerprint and reader: the result, and what picks its tensors from the fingerprint's.
_readings: dict[object, tuple[Reading | str, Callable[[Any], Sequence[Tensor]]]] = {}


def read(layer: nn.Module, reader: Reader) -> tuple[Reading | str, Sequence[Tensor]]:
    """With the description's tensors. Layers that are alike get the very same `Reading`."""
    # A compiled graph guards what is read. A trace records it, and must be the same each time.
    if torch.compiler.is_compiling() or is_jit_tracing() or not extension.RECORD:
        return _read_afresh(layer, reader)
    fingerprint, found = _C.fingerprint(layer)
    if known := _readings.get((fingerprint, reader)):
        return known[0], known[1](found)
    reading, tensors = _read_afresh(layer, reader)
    if fingerprint is not None:
        _remember((fingerprint, reader), reading, _C.tensor_names(layer))
    return reading, tensors


def _read_afresh(layer: nn.Module, reader: Reader) -> tuple[Reading | str, Sequence[Tensor]]:
    description = reader(layer)
    if isinstance(description, str):
        return description, ()
    tensors = [at_path(layer, name) for name in tensor_names(description)]
    if len(tensors) > MOST_TENSORS:
        return f"it has over {MOST_TENSORS} tensors, with those of its active adapters", ()
    for first in (attention.first for attention in attentions(description) if attention.cross):
        if len(first.weights) == 1 and (first.adapters or first.transposed):
            return f"{first.weights[0]} is adapted or transposed, and must be split", ()
    heads = [(attention.heads, attention.head_size) for attention in attentions(description)]
    if heads[:1] != heads[-1:]:
        return "its two attentions have different numbers of heads, or head sizes", ()
    count, size = heads[0] if heads else (0, None)
    if reason := unusual_tensor(tensors):
        return reason, tensors
    text, drops = to_text(description), seed_count(description) > 0
    parts = read_parts(description, tensors) if getattr(layer, "fp8", False) else ()
    features = _only_for_tiles(description), drops, parts, has_device_hooks(layer)
    return Reading(description, text, count, size, *features), tensors


def why_unfused(layer: nn.Module, reader: Reader) -> str | None:
    """Between calls: what would keep any call of it from being fused."""
    if watcher := watched_everywhere():
        return watcher
    if is_partitioned(layer):
        return None if is_zeros_leaf(layer) else "ZeRO-3 gathers its weights a child at a time"
    found = reader(layer) if is_gathered_for_calls(layer) else read(layer, reader)[0]
    return found if isinstance(found, str) else None


def _only_for_tiles(description: Description) -> str | None:
    for attention in attentions(description):
        if attention.key_heads not in (None, attention.heads):
            return "fewer key heads"
        if attention.softcap:
            return "soft-capped scores"
    return None


def _remember(key: object, reading: Reading | str, names: list[str]) -> None:
    if len(_readings) >= _MOST_READINGS:  # as under a schedule of dropout rates
        _readings.clear()
    if isinstance(reading, str):
        _readings[key] = reading, lambda _: ()
    elif set(wanted := tensor_names(reading.description)) <= set(names):  # no buffer is among them
        _readings[key] = reading, operator.itemgetter(*map(names.index, wanted))


def at_path(layer: nn.Module, path: str) -> Any:
    """None where there is nothing."""
    found: Any = layer
    for name in path.split("."):
        found = member(found, name) if isinstance(found, nn.Module) else None
    return found


def norm(layer: nn.Module, path: str) -> Norm:
    names = f"{path}.weight", f"{path}.bias"
    weight, bias = (None if at_path(layer, name) is None else name for name in names)
    return Norm(weight, bias, as_constant(at_path(layer, path).eps))


def rate(dropout: nn.Dropout | None) -> float:
    return as_constant(dropout.p) if dropout is not None and dropout.training else 0.0
