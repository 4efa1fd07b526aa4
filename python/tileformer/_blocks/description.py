"""What a layer computes, as plain data. `reference.py` says what each field means.

A tensor is known by its name, which is its path from the layer.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._ops.variant import UNBOUNDED
from .._runtime.tracing import untraced

MOST_BLOCKS = 3
MOST_TENSORS = 112
WIDEST_HEAD = 256  # that can have a norm or a rotation
SITES_OF_A_SEED = 4  # of dropout


class Adapter(NamedTuple):
    """LoRA: adds `scale * dropout(x) @ down.T @ up.T` to the output of one weight."""

    part: int  # which of the projection's weights
    down: str
    up: str
    rank: int
    scale: float
    dropout: float


class Projection(NamedTuple):
    """One or several weights on one input, whose outputs lie side by side."""

    weights: tuple[str, ...]
    biases: tuple[str | None, ...]  # one for each weight, or empty if none has one
    transposed: bool = False  # its one weight is [inputs, outputs]
    frozen: bool = False  # a hint that nothing need be saved for the weights' gradients
    adapters: tuple[Adapter, ...] = ()
    fp8: bool = False  # its weights' products; both of a feed-forward block's, or neither


class Norm(NamedTuple):
    weight: str | None
    bias: str | None
    eps: float
    kind: str = "layer"  # or "rms"; or "none", for a block that has no norm
    weight_offset: float = 0.0  # added to the weight, in a pre-norm layer


NO_NORM = Norm(None, None, 0.0, "none")


class Attention(NamedTuple):
    first: Projection  # to the query, key and value
    heads: int
    dropout: float  # on the probabilities
    last: Projection
    scale: float | None = None  # of the scores, if it is not head_size ** -0.5
    cross: bool = False  # keys and values come from the memory
    head_norms: tuple[Norm, ...] = ()  # none, or the queries' and the keys'
    key_heads: int | None = None  # if they are fewer
    head_size: int | None = None  # if the heads do not add up to the layer's width
    rotates: bool = False  # queries and keys, after their norms, by the call's `Rotation`
    softcap: float = 0.0
    window: tuple[int, int] = UNBOUNDED, UNBOUNDED  # query i sees keys i - left to i + right

    def widths(self, width: int) -> tuple[int, int, int]:
        """Of the query, the key and the value, in a layer of that width."""
        size = self.head_size or width // self.heads
        keys = (self.key_heads or self.heads) * size
        return self.heads * size, keys, keys


class FeedForward(NamedTuple):
    first: Projection
    activation: str
    dropout: float  # after the activation
    last: Projection
    gated: bool = False  # `first` gives two halves: activation(one) * other


class Block(NamedTuple):
    """`x + dropout(branch(x))`, with a norm on the branch's input or on that sum.

    After a norm on its input, the branch may also be dropped for whole sequences, and either be
    scaled or have a norm on its output.
    """

    norm: Norm
    branch: Attention | FeedForward
    dropout: float
    scale: str | None = None  # LayerScale
    drop_path: float = 0.0
    output_norm: Norm | None = None


class Description(NamedTuple):
    """At most one block has self-attention, and at most one has cross-attention."""

    blocks: tuple[Block, ...]
    norm_first: bool
    batch_first: bool
    save_memory: bool


def projections(description: Description) -> list[Projection]:
    return [p for block in description.blocks for p in (block.branch.first, block.branch.last)]


def attentions(description: Description) -> list[Attention]:
    return [block.branch for block in description.blocks if isinstance(block.branch, Attention)]


def adapters(description: Description) -> list[Adapter]:
    return [adapter for p in projections(description) for adapter in p.adapters]


def tensor_names(description: Description) -> list[str]:
    """In the order in which a call lists the tensors."""
    names = [name for p in projections(description) for name in (*p.weights, *p.biases)]
    names += [name for block in description.blocks for name in (*block.norm[:2], block.scale)]
    norms = [norm for attention in attentions(description) for norm in attention.head_norms]
    norms += [block.output_norm for block in description.blocks if block.output_norm is not None]
    names += [name for norm in norms for name in norm[:2]]
    names += [name for adapter in adapters(description) for name in (adapter.down, adapter.up)]
    return [name for name in names if name]


class Sites(NamedTuple):
    """The numbers of a block's sites of dropout. `csrc/layer/description.h` has them too."""

    inner: int
    join: int
    path: int


def block_sites(index: int) -> Sites:
    return Sites(2 * index, 2 * index + 1, 2 * MOST_BLOCKS + index)


def adapter_site(description: Description, adapter: Adapter) -> int:
    return 3 * MOST_BLOCKS + adapters(description).index(adapter)


def active_sites(description: Description) -> Iterator[int]:
    for index, block in enumerate(description.blocks):
        rates = block.branch.dropout, block.dropout, block.drop_path
        yield from (site for site, rate in zip(block_sites(index), rates, strict=True) if rate)
    yield from (adapter_site(description, a) for a in adapters(description) if a.dropout)


@untraced
def seed_count(description: Description) -> int:
    """Zero without dropout."""
    return max(active_sites(description), default=-1) // SITES_OF_A_SEED + 1


@untraced
def to_text(description: Description) -> str:
    """The form in which it crosses to C++, and which a graph can hold."""
    derived = {"tensors": tensor_names(description), "seeds": seed_count(description)}
    return json.dumps({**_as_plain(description), **derived})


@functools.lru_cache
def from_text(text: str) -> Description:
    return json.loads(text, object_hook=_from_plain)


@untraced
def with_window(text: str, left: int, right: int) -> str:
    """For a self-attention whose window comes with the call's mask."""
    return _with_window(text, left, right)


@functools.lru_cache
def _with_window(text: str, left: int, right: int) -> str:
    description = from_text(text)
    blocks = tuple(
        block._replace(branch=block.branch._replace(window=(left, right)))
        if isinstance(block.branch, Attention) and not block.branch.cross
        else block
        for block in description.blocks
    )
    return to_text(description._replace(blocks=blocks))


_KINDS: Sequence[Any] = Adapter, Projection, Attention, FeedForward, Norm, Block, Description


def _as_plain(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return {name: _as_plain(field) for name, field in value._asdict().items()}
    return [_as_plain(item) for item in value] if isinstance(value, tuple) else value


def _from_plain(fields: dict[str, Any]) -> Any:
    """An older text may lack fields that have defaults."""
    names = fields.keys() - {"tensors", "seeds"}
    kind = next(k for k in _KINDS if names | k._field_defaults.keys() == set(k._fields))
    values = {name: fields[name] for name in names}
    return kind(**{name: tuple(v) if isinstance(v, list) else v for name, v in values.items()})
