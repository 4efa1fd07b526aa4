"""Filling the empty cache that transformers hands its decoder layers, in training too."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from ..._dispatch.patches import unpatched
from .reader import head_size

_UPDATES = unpatched(DynamicCache.update), unpatched(DynamicLayer.update)
_HOLDS_TOKENS = "its cache holds tokens"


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
        is_patched = (
            DynamicCache.update is not _UPDATES[0] or DynamicLayer.update is not _UPDATES[1]
        )
        if kind is not DynamicLayer or part.offloading or is_patched or "update" in part.__dict__:
            return "its cache is not a plain one"
        if held is not None and held.get_seq_length():
            return _HOLDS_TOKENS
    return _HOLDS_TOKENS if len(attentions) > 1 and cache.is_updated.get(index) else None


def fill(cache: Any, attentions: Sequence[Any], projections: Sequence[Tensor]) -> None:
    """Each projection is [batch, tokens, any], and ends with the keys and then the values."""
    for attention, part, projected in zip(attentions, _parts(cache), projections, strict=False):
        count = 3 if attention is attentions[0] else 2
        heads = projected.unflatten(2, (count, -1, head_size(attention))).permute(2, 0, 3, 1, 4)
        part.update(*heads.unbind()[-2:], attention.layer_idx)
    if len(attentions) > 1:
        cache.is_updated[attentions[1].layer_idx] = True


def _parts(cache: Any) -> tuple[Any, ...]:
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return (cache,)
