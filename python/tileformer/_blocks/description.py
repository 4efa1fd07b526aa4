"""What a layer computes, as plain data. `reference.py` says what each field means.

A tensor is known by its name, which is its path from the layer.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._runtime.tracing import untraced


class Projection(NamedTuple):
    """One or several weights on one input, whose outputs lie side by side."""

    weights: tuple[str, ...]
    biases: tuple[str, ...]  # one for each, or none


class Attention(NamedTuple):
    first: Projection  # to the query, key and value
    heads: int
    dropout: float  # on the probabilities
    last: Projection


class FeedForward(NamedTuple):
    first: Projection
    activation: str
    dropout: float  # after the activation
    last: Projection


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    eps: float


class Block(NamedTuple):
    """`x + dropout(branch(x))`, with a norm on the branch's input or on that sum."""

    norm: Norm
    branch: Attention | FeedForward
    dropout: float


class Description(NamedTuple):
    blocks: tuple[Block, ...]
    norm_first: bool
    batch_first: bool
    save_memory: bool


def projections(description: Description) -> list[Projection]:
    return [p for block in description.blocks for p in (block.branch.first, block.branch.last)]


def tensor_names(description: Description) -> list[str]:
    """In the order in which a call lists the tensors."""
    names = [name for p in projections(description) for name in (*p.weights, *p.biases)]
    return names + [name for block in description.blocks for name in block.norm[:2] if name]


def has_dropout(description: Description) -> bool:
    return any(block.dropout or block.branch.dropout for block in description.blocks)


@untraced
def to_text(description: Description) -> str:
    """The form in which it crosses to C++, and which a graph can hold."""
    return json.dumps({**_as_plain(description), "tensors": tensor_names(description)})


@functools.lru_cache
def from_text(text: str) -> Description:
    return json.loads(text, object_hook=_from_plain)


_KINDS: Sequence[Any] = Projection, Attention, FeedForward, Norm, Block, Description


def _as_plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: _as_plain(field) for name, field in value._asdict().items()}
    return [_as_plain(item) for item in value] if isinstance(value, tuple) else value


def _from_plain(fields: dict[str, Any]) -> Any:
    kind = next(kind for kind in _KINDS if set(kind._fields) == fields.keys() - {"tensors"})
    values = (fields[name] for name in kind._fields)
    return kind(*(tuple(value) if isinstance(value, list) else value for value in values))
