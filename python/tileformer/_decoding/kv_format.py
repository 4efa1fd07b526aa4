"""The INT4 row, and the cache's kernels in PyTorch's own operators, which write the same bytes.

A row is a float16 scale and offset for each group, then two codes a byte, the low nibble first.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .scoring import Scoring

HEAD_SIZES = (64, 128, 256)
GROUP_COUNTS = (1, 2, 4)
HALF_DTYPES = (torch.bfloat16, torch.float16)
_HEADER_BYTES = 4
_LARGEST_CODE = 15
_LARGEST_HALF = torch.finfo(torch.float16).max
_NAN_BITS = 0x7E00


class RowFormat(NamedTuple):
    head_size: int
    groups: int

    @property
    def bytes(self) -> int:
        return self.head_size // 2 + _HEADER_BYTES * self.groups


class Stored(NamedTuple):
    """One layer's cache, as `_C.CacheLayer` takes it."""

    keys: Tensor
    values: Tensor
    lengths: Tensor
    arrivals: Tensor
    centres: Tensor | None
    groups: int
    rotate: bool
    wraps: bool  # position p lies in row p % rows


# No two formats have rows of the same length.
FORMATS = {RowFormat(d, g).bytes: RowFormat(d, g) for d in HEAD_SIZES for g in GROUP_COUNTS}


def format_of(row_bytes: int) -> RowFormat | None:
    """By comparison, since under torch.compile a size may be symbolic, and have no hash."""
    for length, format in FORMATS.items():
        if row_bytes == length:
            return format
    return None


def check_groups(groups: int) -> None:
    if not isinstance(groups, int) or groups not in GROUP_COUNTS:
        raise ValueError(f"groups is {groups!r}, but must be one of {GROUP_COUNTS}")


def quantize(x: Tensor, groups: int) -> Tensor:
    """The offset rounds down and the scale up, so that the codes span the whole group."""
    grouped = x.float().unflatten(-1, (groups, x.size(-1) // groups))
    fits = (grouped.abs() <= _LARGEST_HALF).all(-1, keepdim=True)
    grouped = torch.where(fits, grouped, 0.0)
    low, high = grouped.amin(-1, keepdim=True), grouped.amax(-1, keepdim=True)
    offset = _to_half(low + 0.0, towards=-math.inf)  # never minus zero
    # On a GPU, dividing by a plain number would multiply by its reciprocal.
    steps = torch.full_like(high, _LARGEST_CODE)
    scale = _to_half((high - offset).abs() / steps, towards=math.inf)
    codes = ((grouped - offset) / scale).nan_to_num(0.0).round().clamp(max=_LARGEST_CODE)
    codes = torch.where(scale > 0, codes, 0.0).to(torch.uint8).flatten(-2)
    headers = torch.where(fits, torch.cat([scale, offset], -1).view(torch.int16), _NAN_BITS)
    header_bytes = torch.stack([headers & 0xFF, headers >> 8 & 0xFF], -1).flatten(-3)
    pairs = codes[..., 0::2] | codes[..., 1::2] << 4
    return torch.cat([header_bytes.to(torch.uint8), pairs], -1).contiguous()


def _to_half(x: Tensor, towards: float) -> Tensor:
    nearest = x.half()
    missed = nearest < x if towards > 0 else nearest > x
    return torch.where(missed, nearest.nextafter(torch.full_like(nearest, towards)), nearest)


def dequantize(rows: Tensor, dtype: torch.dtype) -> Tensor:
    format = format_of(rows.size(-1))
    assert format is not None
    size, groups = format
    header_bytes, pairs = rows.split([_HEADER_BYTES * groups, size // 2], -1)
    headers = (header_bytes[..., 0::2].short() | header_bytes[..., 1::2].short() << 8).view(
        torch.float16
    )
    exact = torch.promote_types(dtype, torch.float32)
    scale, offset = headers.to(exact).unflatten(-1, (groups, 2)).chunk(2, -1)
    codes = torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2)
    x = (codes.unflatten(-1, (groups, size // groups)) * scale + offset).flatten(-2)
    # The scale was rounded up, which can carry the top code just past float16's range.
    return (x.clamp(max=_LARGEST_HALF) if dtype is torch.float16 else x).to(dtype).contiguous()


def rotate(x: Tensor) -> Tensor:
    """Times Sylvester's Hadamard matrix, scaled to be orthonormal and so its own inverse."""
    size = x.size(-1)
    for level in range(size.bit_length() - 1):
        first, second = x.unflatten(-1, (size >> level + 1, 2, 1 << level)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x * size**-0.5


def append(
    cache: Stored, q: Tensor | None, k: Tensor, v: Tensor, counts: Tensor | None, to: torch.dtype
) -> Tensor | None:
    """`append_kv`."""
    tokens, rows, lengths = k.size(1), cache.keys.size(1), cache.lengths

    def rotated(x: Tensor) -> Tensor:
        return rotate(x.float()) if cache.rotate else x

    counts = torch.full_like(lengths, tokens) if counts is None else counts
    later = torch.arange(tokens - 1, -1, -1, device=k.device)  # tokens, after each
    sequence, token = (later < counts.clamp(max=rows)[:, None]).nonzero(as_tuple=True)
    place = ((lengths + counts)[sequence] - 1 - later[token]) % rows
    k = rotated(k if cache.centres is None else k.float() - cache.centres[:, None])
    for target, x in ((cache.keys, k), (cache.values, v)):
        stored = quantize(x, cache.groups) if cache.groups else x.to(to)
        target[sequence, place] = stored[sequence, token]
    lengths += counts
    return None if q is None else rotated(q).to(to)


def positions_in_ring(lengths: Tensor, rows: int) -> Tensor:
    """[batch, rows]: each row's position, which is negative if no token has reached it."""
    last = lengths[:, None] - 1
    return last - (last - torch.arange(rows, device=lengths.device)) % rows


def noticed_centres(cache: Stored, scoring: Scoring) -> Tensor | None:
    """What must be added back to the stored keys: a cap or a sink is not blind to their centres."""
    if cache.centres is None or not (scoring.softcap or scoring.sinks is not None):
        return None
    return rotate(cache.centres) if cache.rotate else cache.centres


def attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    scoring: Scoring,
    window: int = 0,
    wraps: bool = False,
    centres: Tensor | None = None,
) -> Tensor:
    """`attend_cache`, in float32."""
    new_tokens, heads = q.shape[1:3]
    rows, kv_heads = k_cache.shape[1:3]
    if wraps:
        positions = positions_in_ring(lengths, rows)
    else:
        positions, lengths = torch.arange(rows, device=q.device)[None], lengths.clamp(0, rows)
    own = lengths[:, None] - torch.arange(new_tokens, 0, -1, device=q.device)
    distances = own[:, :, None] - positions[:, None]  # [batch, new token, key]
    hidden = distances < 0
    if window:
        hidden = hidden | (distances >= window) | (positions < 0)[:, None]

    def elements(cache: Tensor) -> Tensor:
        x = dequantize(cache, torch.float32) if cache.dtype is torch.uint8 else cache.float()
        return x.masked_fill(hidden.all(1)[:, :, None, None], 0.0)

    scale, softcap, sinks, bias = scoring.for_keys(positions.expand(len(q), -1))
    groups = kv_heads, heads // kv_heads
    keys = elements(k_cache) if centres is None else elements(k_cache) + centres[:, None]
    with torch.autocast("cpu" if q.is_meta else q.device.type, enabled=False):
        scores = torch.einsum("bqhrd,bkhd->bhrqk", q.float().unflatten(2, groups), keys)
        scores = scores.flatten(1, 2) * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if bias is not None:
            scores = scores + bias.float()
        scores = scores.masked_fill(hidden[:, None], -math.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3
            )
        # A row that sees no key is NaN.
        weights = scores.softmax(-1).masked_fill(scores.isneginf(), 0.0)[..., :rows]
        output = torch.einsum("bhrqk,bkhd->bqhrd", weights.unflatten(1, groups), elements(v_cache))
    return output.flatten(2, 3).to(q.dtype).contiguous()
