"""One described layer on new tokens, whose self-attention has its keys in a cache.

That attention is in the first block. Tokens are [batch, new tokens, width], the description is
batch first and has no dropout, and nothing is recorded for a gradient. Every weight is read in
place. Of the layer's own masks, only `step` reads one.
"""

from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .._ops.masks import Masks
from .._runtime.tensors import autocast_dtype
from .call import Layers

_NO_ROTATION = None, None


class Held(NamedTuple):
    """A memory's keys and values, which an earlier call projected.

    They are [batch, key heads, tokens, size] with any strides, in the projections' dtype.
    """

    keys: Tensor
    values: Tensor
    masks: Masks  # not causal


def project(layer: Layers, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The query, key and value, after any norms and rotation: [batch, heads, tokens, size]."""
    cos, sin = layer.rotation or _NO_ROTATION
    return _C.project_layer(x, layer.descriptions[0], layer.tensors[0], cos, sin, autocast_dtype())


def finish(layer: Layers, x: Tensor, context: Tensor, held: Held | None = None) -> Tensor:
    """The rest of the layer, from attention's result: [batch, tokens, heads, size]."""
    text, tensors = layer.descriptions[0], layer.tensors[0]
    return _C.finish_layer(x, text, tensors, context, _memory(layer, held), autocast_dtype())


def step(layer: Layers, x: Tensor, cache: "_C.CacheLayer", held: Held | None = None) -> Tensor:
    """The whole layer, whose keys and values join the cache. No length is read on the host.

    Each token sees those before it, within the description's window. `layer.masks.general` may be
    a float bias on the scores: [1 or batch, 1 or heads, tokens, keys], for every key of the longest
    sequence. The head size is a multiple of 8.
    """
    text, tensors = layer.descriptions[0], layer.tensors[0]
    cos, sin = layer.rotation or _NO_ROTATION
    bias, memory = layer.masks.general, _memory(layer, held)
    return _C.step_layer(x, text, tensors, cos, sin, cache, bias, memory, autocast_dtype())


def _memory(layer: Layers, held: Held | None) -> Any:
    if held is None:
        return None
    padding, general, _, true_keeps = held.masks
    return _C.HeldMemory(held.keys, held.values, padding, general, true_keeps, layer.attention)
