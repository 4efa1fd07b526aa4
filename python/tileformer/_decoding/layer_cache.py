"""One layer's share of a `KVCache`. Its callers have checked the arguments."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .._dispatch.controls import settings
from .._dispatch.paths import choose
from .._dispatch.sdpa import scaled_dot_product_attention
from .._runtime.tracing import through_operators
from . import kv_format
from .centring import centre_of
from .emptiness import Emptiness, is_capturing
from .functions import decoding_kernels
from .kv_format import HALF_DTYPES, HEAD_SIZES, RowFormat
from .long_chunks import attend_to_rows, is_long_chunk

_SPARE_ROWS = 56  # heads that lie a round number of rows apart are read more slowly


class CacheFormat(NamedTuple):
    """What gives the stored bytes their meaning."""

    head_size: int
    dtype: torch.dtype  # uint8 for INT4 rows
    groups: int  # 0 for 16-bit rows
    rotate: bool
    centre: bool

    @property
    def stored_size(self) -> int:
        """A head is padded with zeros to a size that the kernels have."""
        return next(size for size in HEAD_SIZES if size >= self.head_size)


class LayerCache:
    def __init__(
        self, format: CacheFormat, batch: int, capacity: int, heads: int, device: torch.device
    ) -> None:
        size = format.stored_size
        row = RowFormat(size, format.groups).bytes if format.groups else size
        self.format = format
        # A head's rows touch, which is how they are read fastest.
        spare = _SPARE_ROWS if capacity % 256 == 0 else 0
        shape = 2, batch, heads, capacity + spare, row
        by_head = torch.zeros(shape, dtype=format.dtype, device=device)[:, :, :, :capacity]
        self.keys, self.values = by_head[0].transpose(1, 2), by_head[1].transpose(1, 2)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        self.arrivals = torch.zeros_like(self.lengths)  # the append kernel's
        self.centres = None
        if format.centre:
            self.centres = torch.zeros(batch, heads, size, dtype=torch.float32, device=device)
        self.longest = 0  # no length is over this, unless a graph has been replayed
        self.graphed = False
        self.emptiness = Emptiness()  # kept up only where there are centres to set

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({"emptiness": Emptiness(), **state})  # 0.1.0's pickles have none

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        padding: Tensor | None,
        scale: float,
        padding_attends: bool,
    ) -> Tensor:
        """Padding gives zeros. With `padding_attends` it sees the tokens before it instead, if it
        is in the first call or ends a later one: transformers predicts from the last position.
        """
        zeroed = padding
        if self._make_room(k, padding):
            output = _attend_among(q, k, v, padding, scale)
            self._append(None, k, v, padding)
            if padding_attends and padding is not None:
                zeroed = (~padding).cumsum(1) == 0  # it has nothing to see
        else:
            queries, order = self._append(q, k, v, padding)
            assert queries is not None
            output = self._decode(queries, scale)
            if order is not None:
                output = torch.empty_like(output).scatter_(1, order.expand_as(output), output)
            if padding_attends and padding is not None and order is not None:
                zeroed = F.pad(padding[:, :-1], (0, 1))
                if q.size(1) > 1:  # a lone query has seen the whole sequence already
                    last = queries.take_along_dim(order.argmax(1, keepdim=True), 1)
                    output[:, -1:] = self._decode(last, scale)
            if output.size(3) != q.size(3):
                output = output[..., : q.size(3)].contiguous()
        if zeroed is not None:
            output = output.masked_fill(zeroed[:, :, None, None], 0.0)
        return output.to(q.dtype)

    def append(self, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
        self._make_room(k, padding)
        self._append(None, k, v, padding)

    def reorder(self, sources: Tensor) -> None:
        for tensor in self._contents(None if self._may_be_replayed() else self.longest):
            tensor.copy_(tensor[sources])

    def selected(self, sources: Tensor) -> "LayerCache":
        _, capacity, heads, _ = self.keys.shape
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            new = LayerCache(self.format, len(sources), capacity, heads, self.keys.device)
        new.longest = capacity if self._may_be_replayed() else self.longest
        sources = sources.to(self.keys.device)
        pairs = zip(new._contents(new.longest), self._contents(new.longest), strict=True)
        for target, source in pairs:
            target.copy_(source[sources])
        return new

    def truncate(self, lengths: Tensor | int) -> None:
        self._may_be_replayed()
        self.lengths.clamp_(max=lengths)
        if self.centres is not None:
            self.centres.masked_fill_((self.lengths == 0)[:, None, None], 0.0)
            if not isinstance(lengths, int):
                self.emptiness.after_shrinking(self.lengths)
            elif lengths == 0:
                self.emptiness.settle(True)
        if isinstance(lengths, int):
            self.longest = min(self.longest, lengths)

    def _contents(self, tokens: int | None) -> list[Tensor]:
        """Views with the batch first, and with so many tokens' rows."""
        rows = (cache[:, :tokens].view(torch.int32) for cache in (self.keys, self.values))
        return [t for t in (*rows, self.lengths, self.centres) if t is not None]

    def _may_be_replayed(self) -> bool:
        self.graphed = self.graphed or is_capturing(self.lengths)
        return self.graphed

    def _make_room(self, k: Tensor, padding: Tensor | None) -> bool:
        """Raises unless the tokens fit. Returns whether the cache is known to be empty.

        The lengths are read back only near the capacity, or once a graph can change them.
        """
        tokens, capacity = k.size(1), self.keys.size(1)
        if self._may_be_replayed() and is_capturing(self.lengths):
            return False
        if self.graphed or self.longest + tokens > capacity:
            grown = self.lengths + (tokens if padding is None else (~padding).sum(1))
            extremes = torch.stack([*self.lengths.aminmax(), grown.max()])
            shortest, self.longest, needed = extremes.tolist()
            self.emptiness.settle(shortest == 0)
            if needed > capacity:
                raise RuntimeError(
                    f"the KVCache has a capacity of {capacity} tokens, but sequence "
                    f"{int(grown.argmax())} would grow to {needed}; nothing was added"
                )
        return self.longest == 0

    def _append(
        self, q: Tensor | None, k: Tensor, v: Tensor, padding: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the queries as `_decode` takes them, and the order that they are now in."""
        format, tokens = self.format, k.size(1)
        order = counts = None
        if padding is not None:  # the kernels take padding on the left
            counts = tokens - padding.sum(1, dtype=torch.int32)
            order = padding.byte().argsort(dim=1, descending=True, stable=True)[:, :, None, None]

        def prepare(x: Tensor) -> Tensor:
            x = x if order is None else x.take_along_dim(order, 1)
            missing = format.stored_size - format.head_size
            return F.pad(x, (0, missing)) if missing else x

        q, k, v = None if q is None else prepare(q), prepare(k), prepare(v)
        may_be_first = self.centres is not None and tokens > 0 and self.emptiness.is_possible()
        if may_be_first:
            self._centre_empty_sequences(k, counts)
        dtype = next(d for d in (format.dtype, k.dtype, torch.bfloat16) if d in HALF_DTYPES)
        if choose(k, (q, v)).path == "stock":
            q = self._append_on_stock(q, k, v, counts, dtype)
        else:
            state = self.keys, self.values, self.lengths, self.arrivals, self.centres
            cache = _C.CacheLayer(*state, format.groups, format.rotate, False)
            q = _C.append_kv(cache, q, k, v, counts, dtype)
        self.longest = min(self.longest + tokens, self.keys.size(1))
        if may_be_first and not is_capturing(self.lengths):  # a capture appends nothing yet
            if padding is None:
                self.emptiness.settle(False)
            else:
                self.emptiness.after_growing(self.lengths)
        return q, order

    def _centre_empty_sequences(self, k: Tensor, counts: Tensor | None) -> None:
        assert self.centres is not None
        centres = centre_of(k, counts, self.format.head_size)
        self.centres.copy_(centres.where((self.lengths == 0)[:, None, None], self.centres))

    def _append_on_stock(
        self, q: Tensor | None, k: Tensor, v: Tensor, counts: Tensor | None, dtype: torch.dtype
    ) -> Tensor | None:
        format, tokens = self.format, k.size(1)

        def rotated(x: Tensor) -> Tensor:
            return kv_format.rotate(x.float()) if format.rotate else x

        counts = torch.full_like(self.lengths, tokens) if counts is None else counts
        ranks = torch.arange(tokens, device=k.device) - (tokens - counts)[:, None]
        sequence, token = (ranks >= 0).nonzero(as_tuple=True)
        place = self.lengths[sequence] + ranks[sequence, token]
        k = rotated(k if self.centres is None else k.float() - self.centres[:, None])
        for cache, x in ((self.keys, k), (self.values, v)):
            rows = kv_format.quantize(x, format.groups) if format.groups else x.to(dtype)
            cache[sequence, place] = rows[sequence, token]
        self.lengths += counts
        return None if q is None else rotated(q).to(dtype)

    def _decode(self, q: Tensor, scale: float) -> Tensor:
        keys, values, groups = self.keys, self.values, self.format.groups
        if choose(q).path == "stock":
            return kv_format.attend(q, *self._used_rows(), self.lengths, scale)
        if self._prefers_tiles(q):
            return attend_to_rows(q, *self._used_rows(), self.lengths, groups, scale)
        return decoding_kernels().decode_attention(q, keys, values, self.lengths, groups, scale)

    def _used_rows(self) -> tuple[Tensor, Tensor]:
        return self.keys[:, : self.longest], self.values[:, : self.longest]

    def _prefers_tiles(self, q: Tensor) -> bool:
        """Not in a graph, whose sizes would have to follow the cache's."""
        return (
            is_long_chunk(q, self.keys.size(2), self.longest)
            and settings.attention != "materialised"
            and not (through_operators() or is_capturing(self.lengths))
        )


def _attend_among(q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, scale: float) -> Tensor:
    """A prompt needs nothing from the cache, so it takes the tiled kernels, and loses no bits."""
    kept = None
    if padding is not None:  # a weight of zero would not stop NaN there
        kept = ~padding[:, None, None]
        k, v = (t.masked_fill(padding[:, :, None, None], 0.0) for t in (k, v))
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    output = scaled_dot_product_attention(
        q, k, v, kept, is_causal=True, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous()
