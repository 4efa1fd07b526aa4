"""Many new tokens over a cache that has some. The decode kernels are built for a few."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._dispatch.attention import attend
from .._ops.masks import Masks, Sequences
from .kv_format import Stored, noticed_centres
from .scoring import Scoring

# From these on, tiled attention makes up for gathering the rows. Measured on an H100.
_FEWEST_QUERIES = 128  # of a key head
_LEAST_WORK = 2**32  # in multiply-adds of the scores


def is_long_chunk(shape: Sequence[int], key_heads: int, longest: int) -> bool:
    """For queries of [batch, tokens, heads, size]."""
    queries = shape[1] * shape[2] // key_heads
    return queries >= _FEWEST_QUERIES and math.prod(shape) * longest >= _LEAST_WORK


def attend_to_rows(q: Tensor, cache: Stored, longest: int, scoring: Scoring, window: int) -> Tensor:
    """As `attend_cache` with no bias, on a packed 16-bit copy of the rows, with a spare end."""
    (batch, tokens, _, size), lengths, groups = q.shape, cache.lengths, cache.groups
    counting = torch.arange(batch * longest + 1, dtype=torch.int32, device=q.device)
    starts = torch.cat([counting[:1], lengths.cumsum(0, dtype=torch.int32)])
    sequence = torch.searchsorted(starts[1:-1], counting[:-1], right=True)
    row = (counting[:-1] - starts[sequence]).clamp(max=longest - 1)

    def packed(stored: Tensor) -> Tensor:
        rows = stored.view(torch.int32)[sequence, row].view(stored.dtype)[None]
        return _C.dequantize_kv(rows, size, groups, q.dtype) if groups else rows

    keys, values = packed(cache.keys), packed(cache.values)
    if (centres := noticed_centres(cache, scoring)) is not None:
        keys += centres.to(q.dtype)[sequence]
    queries = Sequences(counting[: batch + 1] * tokens, tokens)
    variant = scoring.variant(window, True)._replace(
        queries=queries, keys=Sequences(starts, longest)
    )
    query, key, value = (x.transpose(1, 2) for x in (q.flatten(0, 1)[None], keys, values))
    with torch.autocast("cuda", enabled=False):
        context, _ = attend(query, key, value, Masks(causal=True), variant, 0.0, scoring.scale)
    return context.transpose(1, 2).reshape(q.shape)
