"""Filling the empty cache that transformers hands its decoder layers, in training too."""

from collections.abc import Sequence
from typing import Any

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
from .reader import group_size, head_size

_UPDATE = unpatched(DynamicCache.update)
_LAYER_UPDATES = {cls: unpatched(cls.update) for cls in (DynamicLayer, DynamicSlidingWindowLayer)}
_HOLDS_TOKENS = "its cache holds tokens"
_NOT_PLAIN = "its cache is not a plain one"


def why_not_empty(cache: Any, attentions: Sequence[Any]) -> str | None:
    """None if `update` is sure to return just what it is given. Cross-attention comes second."""
    parts = _parts(cache)
    if len(parts) < len(attentions):
        return "its cache has no part for cross-attention"
    for attention, part in zip(attentions, parts, strict=False):
        index = getattr(attention, "layer_idx", None)
        if type(part) is not DynamicCache:
            return f"its cache is a {type(part).__name__}"
        if index is None:
            return "it has a cache, but no layer_idx"
        held = part.layers[index] if index < len(part.layers) else None
        kind = part.layer_class_to_replicate if held is None else type(held)
        if kind not in _LAYER_UPDATES or kind.update is not _LAYER_UPDATES[kind]:
            return _NOT_PLAIN
        if part.offloading or DynamicCache.update is not _UPDATE or "update" in part.__dict__:
            return _NOT_PLAIN
        if held is not None and (held.get_seq_length() or _has_rows(held)):
            return _HOLDS_TOKENS
    return _HOLDS_TOKENS if len(attentions) > 1 and cache.is_updated.get(index) else None


def _has_rows(held: Any) -> bool:
    """In some releases, a sliding layer that was reset counts no tokens and keeps its rows."""
    return held.keys is not None and held.keys.numel() > 0


def fill(
    cache: Any, attentions: Sequence[Any], projections: Sequence[Tensor], rotation: Rotation | None
) -> None:
    """Each projection is [batch, tokens, any], and ends with the keys and then the values."""
    for attention, part, projected in zip(attentions, _parts(cache), projections, strict=False):
        # The queries take as much room as a group's worth of keys.
        count = 2 + (group_size(attention) if attention is attentions[0] else 0)
        heads = projected.unflatten(2, (count, -1, head_size(attention))).permute(2, 0, 3, 1, 4)
        keys, values = heads[-2], heads[-1]
        if rotation is not None:  # under autocast, stock's keys take the tables' float32
            keys = keys.to(torch.promote_types(keys.dtype, rotation.cos.dtype))
        part.update(keys, values, attention.layer_idx)
    if len(attentions) > 1:
        cache.is_updated[attentions[1].layer_idx] = True


def _parts(cache: Any) -> tuple[Any, ...]:
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)
