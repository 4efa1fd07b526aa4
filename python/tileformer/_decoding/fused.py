"""A fused layer whose self-attention has its keys in a cache: for prompts, chunks and steps."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._blocks import cached
from .._blocks.cached import Held
from .._blocks.call import Layers
from .._blocks.description import Attention, attentions, from_text, with_window
from .._blocks.operators import output_dtype
from .._ops.masks import Masks, Rotation
from .._ops.variant import UNBOUNDED
from .._runtime.tensors import autocast_dtype
from .checks import check_bias, check_tokens, checked_scoring
from .layer_cache import LayerCache
from .traced import define_on_cache

_STEP_HEAD_MULTIPLE = 8


def run_cached(
    cache: LayerCache,
    layer: Layers,
    x: Tensor,
    padding: Tensor | None,
    padding_attends: bool,
    held: Held | None = None,
) -> Tensor:
    """`layer` and `x` are as `_blocks/cached.py` takes them, and the rest as `LayerCache.attend`.

    `layer.masks.general` is any bias on the scores. The window is the cache's.
    """
    if not torch.compiler.is_compiling():
        return _run(cache, layer, x, padding, padding_attends, held)
    cos, sin = layer.rotation or (None, None)
    keys, values, masks = held or (None, None, Masks())
    own = x, layer.descriptions[0], [*layer.tensors[0]], layer.attention, autocast_dtype()
    memory = keys, values, masks.padding, masks.general, masks.true_keeps
    return _operator(cache, *own, cos, sin, layer.masks.general, padding, padding_attends, *memory)


class _Windowed(NamedTuple):
    descriptions: Sequence[str]
    attention: Attention
    is_as_given: bool


@functools.lru_cache
def _windowed(text: str, window: int) -> _Windowed:
    left = attentions(from_text(text))[0].window[0]
    is_as_given = left == window - 1
    if not is_as_given:
        text = with_window(text, window - 1, 0 if window else UNBOUNDED)
    return _Windowed([text], attentions(from_text(text))[0], is_as_given)


def _run(
    cache: LayerCache,
    layer: Layers,
    x: Tensor,
    padding: Tensor | None,
    padding_attends: bool,
    held: Held | None,
) -> Tensor:
    descriptions, attention, is_as_given = _windowed(layer.descriptions[0], cache.reach)
    if not is_as_given:
        layer = Layers(descriptions, *layer[1:])
    (batch, tokens, width), heads, bias = x.shape, attention.heads, layer.masks.general
    size = attention.head_size or width // heads
    # Whatever does not fit is named below.
    fits = (batch, attention.key_heads or heads, size) == cache.sizes and x.device == cache.device
    if fits and padding is None and size % _STEP_HEAD_MULTIPLE == 0:
        if bias is not None:
            check_bias(bias, batch, heads, tokens, cache.device)
        if cache.takes_step(tokens, heads, bias):
            output = cached.step(layer, x, cache.for_kernels(), held)
            cache.count(tokens)
            return output
    q, k, v = (part.transpose(1, 2) for part in cached.project(layer, x))
    check_tokens(cache, k, v, padding)
    bias = None if bias is None else bias.detach()
    scoring = checked_scoring(q, attention.scale, attention.softcap, None, bias)
    return cached.finish(layer, x, cache.attend(q, k, v, padding, scoring, padding_attends), held)


def _run_in_graph(
    cache: LayerCache,
    x: Tensor,
    text: str,
    tensors: Sequence[Tensor],
    kind: str,
    autocast: torch.dtype | None,
    *others: Any,
) -> Tensor:
    cos, sin, bias, padding, padding_attends, keys, values, *masks = others
    memory_padding, memory_general, true_keeps = masks
    rotation = None if cos is None else Rotation(cos, sin)
    layer = Layers([text], [tensors], True, Masks(None, bias, True), kind, None, rotation)
    memory_masks = Masks(memory_padding, memory_general, False, true_keeps)
    held = None if keys is None else Held(keys, values, memory_masks)
    if autocast is autocast_dtype():
        return _run(cache, layer, x, padding, padding_attends, held).contiguous()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        return _run(cache, layer, x, padding, padding_attends, held).contiguous()


def _fake(
    x: Tensor, text: str, tensors: Sequence[Tensor], _: str, autocast: torch.dtype | None, *__: Any
) -> Tensor:
    return x.new_empty(x.shape, dtype=output_dtype(x, text, tensors, autocast))


_operator = define_on_cache(
    "cache_layer",
    "(Tensor input, str description, Tensor[] tensors, str attention, ScalarType? autocast_dtype, "
    "Tensor? cos, Tensor? sin, Tensor? bias, Tensor? padding, bool padding_attends, "
    "Tensor? memory_keys, Tensor? memory_values, Tensor? memory_padding, Tensor? memory_general, "
    "bool true_keeps) -> Tensor",
    _run_in_graph,
    _fake,
)
