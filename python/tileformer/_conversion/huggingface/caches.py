"""The caches that transformers hands its decoder layers, in training too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from ..._dispatch.patches import unpatched
from ..._ops.masks import Rotation
from .generation.cache import PackedCache
from .generation.seq2seq import PackedPair
from .reader import group_size, head_size

_UPDATE = unpatched(DynamicCache.update)
_LAYER_UPDATES = {cls: unpatched(cls.update) for cls in (DynamicLayer, DynamicSlidingWindowLayer)}
_NOT_PLAIN = "its cache is not a plain one"


class Past(NamedTuple):
    """What a call goes on from."""

    positions: int
    keys: int  # that its self-attention gets, the new ones included
    is_packed: bool  # in a HuggingFaceCache


def parts(cache: Any) -> tuple[Any, ...]:
    """For self-attention, and then for any cross-attention."""
    if type(cache) is EncoderDecoderCache or isinstance(cache, PackedPair):
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)


def read_past(cache: Any, attentions: Sequence[Any], tokens: int) -> Past | str | None:
    """None if `update` is sure to return just what it is given; or why the children are called."""
    found = parts(cache)
    if len(found) < len(attentions):
        return "its cache has no part for cross-attention"
    own, is_empty = found[0], True
    is_packed = isinstance(own, PackedCache)
    for attention, part in zip(attentions, found, strict=False):
        if getattr(attention, "layer_idx", None) is None:
            return "it has a cache, but no layer_idx"
        if is_packed and part is own:
            if type(own).update is not PackedCache.update or "update" in own.__dict__:
                return _NOT_PLAIN
            continue
        if type(part) is not DynamicCache:
            return f"its cache is a {type(part).__name__}"
        index = attention.layer_idx
        held = part.layers[index] if index < len(part.layers) else None
        kind = part.layer_class_to_replicate if held is None else type(held)
        if kind not in _LAYER_UPDATES or kind.update is not _LAYER_UPDATES[kind]:
            return _NOT_PLAIN
        if part.offloading or DynamicCache.update is not _UPDATE or "update" in part.__dict__:
            return _NOT_PLAIN
        is_empty = is_empty and (held is None or not (held.get_seq_length() or _has_rows(held)))
    index = attentions[0].layer_idx
    if is_packed:
        positions = own.layers[index].positions
        return Past(positions, positions + tokens, True)
    if is_empty and not (len(attentions) > 1 and cache.is_updated.get(attentions[1].layer_idx)):
        return None
    return Past(own.get_seq_length(index), own.get_mask_sizes(tokens, index)[0], False)


def _has_rows(held: Any) -> bool:
    """In some releases, a sliding layer that was reset counts no tokens and keeps its rows."""
    return held.keys is not None and held.keys.numel() > 0


def rows(cache: Any) -> list[Tensor | None]:
    """The keys and values that it holds as they are."""
    plain = [part for part in parts(cache) if type(part) is DynamicCache]
    return [x for part in plain for held in part.layers for x in (held.keys, held.values)]


def fill(
    cache: Any, attentions: Sequence[Any], projections: Sequence[Tensor], rotation: Rotation | None
) -> None:
    """An empty one. Each projection is [batch, tokens, any], and ends with the keys and values."""
    for attention, part, projected in zip(attentions, parts(cache), projections, strict=False):
        # The queries take as much room as a group's worth of keys.
        count = 2 + (group_size(attention) if attention is attentions[0] else 0)
        heads = projected.unflatten(2, (count, -1, head_size(attention))).permute(2, 0, 3, 1, 4)
        part.update(as_stock_keys(heads[-2], rotation), heads[-1], attention.layer_idx)
    if len(attentions) > 1:
        cache.is_updated[attentions[1].layer_idx] = True


def as_stock_keys(keys: Tensor, rotation: Rotation | None) -> Tensor:
    """Under autocast, those take the tables' float32."""
    if rotation is None or rotation.cos.dtype is keys.dtype:
        return keys
    return keys.to(torch.promote_types(keys.dtype, rotation.cos.dtype))
