"""Many new tokens over a cache that has some. The decode kernels are built for a few."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._dispatch.attention import attend
from .._ops.masks import Masks, Sequences
from .._ops.variant import Variant
from .._runtime.tensors import autocast_dtype
from .kv_format import FORMATS, noticed_centres
from .layer_store import LayerStore
from .scoring import Scoring

# From these on, tiled attention makes up for gathering the rows. Measured on an H100.
_FEWEST_QUERIES = 128  # of a key head
_LEAST_WORK = 2**32  # in multiply-adds of the scores
_CAUSAL = Masks(causal=True)


def is_long_chunk(shape: Sequence[int], key_heads: int, longest: int) -> bool:
    """For queries of [batch, tokens, heads, size]."""
    queries = shape[1] * shape[2] // key_heads
    return queries >= _FEWEST_QUERIES and math.prod(shape) * longest >= _LEAST_WORK


def attend_to_rows(q: Tensor, cache: LayerStore, scoring: Scoring) -> Tensor:
    """As `attend_cache` with no bias, for rows that do not wrap."""
    centres = noticed_centres(cache.stored(), scoring)
    variant = scoring.variant(cache.reach, True)
    if cache.is_even:
        keys, values = (_elements(x[:, : cache.longest], q) for x in (cache.keys, cache.values))
        if centres is not None:
            keys += centres.to(q.dtype)[:, None]
        return _attend(q, keys, values, variant, scoring.scale).contiguous()

    # The sequences are packed one after another, with a spare end.
    (batch, tokens, _, _), longest = q.shape, cache.longest
    counting = torch.arange(batch * longest + 1, dtype=torch.int32, device=q.device)
    starts = torch.cat([counting[:1], cache.lengths.cumsum(0, dtype=torch.int32)])
    sequence = torch.searchsorted(starts[1:-1], counting[:-1], right=True)
    row = (counting[:-1] - starts[sequence]).clamp(max=longest - 1)
    keys, values = (
        _elements(x.view(torch.int32)[sequence, row].view(x.dtype)[None], q)
        for x in (cache.keys, cache.values)
    )
    if centres is not None:
        keys += centres.to(q.dtype)[sequence]
    queries = Sequences(counting[: batch + 1] * tokens, tokens)
    variant = variant._replace(queries=queries, keys=Sequences(starts, longest))
    return _attend(q.flatten(0, 1)[None], keys, values, variant, scoring.scale).reshape(q.shape)


def _elements(rows: Tensor, q: Tensor) -> Tensor:
    """16-bit rows as they lie, and a copy of INT4 rows. Only those have centres."""
    if rows.dtype is not torch.uint8:
        return rows
    if not rows.is_contiguous():  # by bytes, the copy would take four times as many threads
        rows = rows.view(torch.int32).contiguous().view(torch.uint8)
    return _C.dequantize_kv(rows, *FORMATS[rows.size(3)], q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, variant: Variant, scale: float) -> Tensor:
    """On [batch, tokens, heads, size], in their own dtype."""
    if autocast_dtype() is not None:
        with torch.autocast("cuda", enabled=False):
            return _attend(q, k, v, variant, scale)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return attend(q, k, v, _CAUSAL, variant, 0.0, scale)[0].transpose(1, 2)
