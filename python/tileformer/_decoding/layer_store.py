"""Where one layer's tokens lie, and how many there are.

Position p lies in row p. Under a window, the rows stop at a ring, in which it lies in row p % rows.
Without a capacity they are allocated as the tokens come.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .emptiness import Emptiness, is_capturing
from .handles import new_handle
from .kv_format import HEAD_SIZES, RowFormat, Stored

MOST_TOKENS = 2**30
_TILE = 32  # a ring has a whole number of them
_SLACK = 64  # a ring's rows beyond its window: so many tokens can come at once, or be cropped
_GROWTH = 8  # the rows grow to one part in so many more than is needed,
_LEAST_GROWTH = 128  # and to this many more at least
_SPARE_ROWS = 56  # heads that lie a round number of rows apart are read more slowly
_DERIVED = ("handle", "device", "sizes", "reach", "rows", "wraps", "room", "_for_kernels")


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


class LayerStore:
    _for_kernels: "_C.CacheLayer | None"

    def __init__(
        self,
        format: CacheFormat,
        batch: int,
        capacity: int | None,
        heads: int,
        device: torch.device,
        window: int | None = None,
    ) -> None:
        self.format, self.capacity, self.window = format, capacity, window
        with torch.inference_mode(False):  # or they could not be changed outside that mode
            self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
            self.arrivals = torch.zeros_like(self.lengths)  # the append kernel's
            # No earlier position is held. Only truncating and loading bring it up to date.
            self.oldest = None if window is None else torch.zeros_like(self.lengths)
            shape = batch, heads, format.stored_size
            self.centres = (
                self.lengths.new_zeros(shape, dtype=torch.float32) if format.centre else None
            )
        self.keys, self.values = self._allocate(self._most_rows() if capacity else _TILE, heads)
        self.longest = 0  # no length is over this, unless a graph has been replayed
        self.dropped = 0  # nor is anything in `oldest` over this
        self.is_even = True  # every length is known to be `longest`
        self.graphed = False
        self.emptiness = Emptiness()  # kept up only where there are centres to set
        self._derive()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        newer = {"window": None, "oldest": None, "dropped": 0, "emptiness": Emptiness()}
        self.__dict__.update(newer, capacity=state["keys"].size(1), is_even=False)
        self.__dict__.update(state)
        self._derive()

    def stored(self) -> Stored:
        tensors = self.keys, self.values, self.lengths, self.arrivals, self.centres
        return Stored(*tensors, self.format.groups, self.format.rotate, self.wraps)

    def for_kernels(self) -> "_C.CacheLayer":
        if self._for_kernels is None:
            self._for_kernels = _C.CacheLayer(*self.stored())
        return self._for_kernels

    def may_be_replayed(self) -> bool:
        if not self.graphed and is_capturing(self.lengths):
            if self.rows < self._most_rows():
                raise RuntimeError(
                    "a CUDA graph cannot capture a KVCache that may still grow, since its rows "
                    "would move; give it a capacity"
                )
            self.graphed = True
        return self.graphed

    def make_room(self, tokens: int, padding: Tensor | None, bias: Tensor | None = None) -> bool:
        """Grows, or raises unless the tokens fit. Returns whether the cache is known to be empty.

        The lengths are read back only near the last row, or once a graph can change them.
        """
        if self.may_be_replayed() and is_capturing(self.lengths):
            return False
        needed = self.longest + tokens
        if self.graphed or needed > self.room or (bias is not None and needed > bias.size(3)):
            if self.longest or self.capacity or self.graphed or bias is not None:
                needed = self._measure(tokens, padding)
            if bias is not None and needed > bias.size(3):
                raise ValueError(f"the bias has {bias.size(3)} keys, but must have {needed}")
            self.reserve(needed)
        return self.longest == 0

    def reserve(self, tokens: int) -> None:
        """Grows to hold so many, which the capacity allows."""
        if tokens > self.room:
            wanted = _whole_tiles(tokens + max(tokens // _GROWTH, _LEAST_GROWTH))
            self._move(min(wanted, self._most_rows()))

    def length_bound(self) -> int:
        """No length is over this now, nor in any replay of what is being captured."""
        if not self.wraps:
            return self.rows
        return MOST_TOKENS if self.may_be_replayed() else self.longest

    def count(self, tokens: int, has_padding: bool = False) -> None:
        """After an append."""
        self.is_even = self.is_even and not has_padding
        self.longest = min(self.longest + tokens, self.room)

    def reorder(self, sources: Tensor) -> None:
        for tensor in self._contents(None if self.may_be_replayed() else self.longest):
            tensor.copy_(tensor[sources])

    def selected(self, sources: Tensor) -> Any:
        sizes = len(sources), self.capacity, self.sizes[1]
        new = type(self)(self.format, *sizes, self.device, self.window)
        if new.rows != self.rows:
            new._move(self.rows)
        new.longest, new.dropped, new.is_even = self.longest, self.dropped, self.is_even
        if self.may_be_replayed():
            new.is_even = False
            new.longest = new.dropped = int(self.lengths.max())
        sources = sources.to(self.device)
        pairs = zip(new._contents(new.longest), self._contents(new.longest), strict=True)
        for target, source in pairs:
            target.copy_(source[sources])
        return new

    def first_held(self) -> Tensor:
        """Each sequence's earliest position that no later token has taken the row of."""
        if self.oldest is None:
            return torch.zeros_like(self.lengths)
        return torch.maximum(self.oldest, self.lengths - self.rows)

    def rows_from(self, starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values of `count` positions, from each sequence's start on."""
        places = (starts[:, None] + torch.arange(count, device=self.device)) % self.rows
        return take_rows(self.keys, places), take_rows(self.values, places)

    def check_truncation(self, lengths: Tensor | int) -> None:
        """Raises unless the window of each sequence's new last token is still held."""
        is_graphed, is_number = self.may_be_replayed(), isinstance(lengths, int)
        if self.window is None or (is_number and lengths == 0):
            return
        dropped = max(self.dropped, self.longest - self.rows)
        if not (is_graphed and self.wraps) and (
            dropped == 0 or (is_number and lengths - self.window >= dropped)
        ):
            return
        if is_capturing(self.lengths):
            raise RuntimeError("a CUDA graph cannot truncate a KVCache that goes past its window")
        kept, first = self.lengths.clamp(max=lengths), self.first_held()
        is_lost = (kept > 0) & (first > 0) & (kept - first < self.window)
        if is_lost.any():
            index = int(is_lost.int().argmax())
            raise RuntimeError(
                f"sequence {index} cannot be truncated to {int(kept[index])} tokens: with a window "
                f"of {self.window}, the KVCache has dropped its first {int(first[index])}; nothing "
                "was changed"
            )

    def truncate(self, lengths: Tensor | int) -> None:
        self.dropped = max(self.dropped, self.longest - self.rows)
        has_dropped = self.dropped or (self.graphed and self.wraps)
        first = self.first_held() if has_dropped else None
        self.lengths.clamp_(max=lengths)
        if self.oldest is not None and first is not None:
            self.oldest.copy_(first.masked_fill_(self.lengths == 0, 0))
        if self.centres is not None:
            self.centres.masked_fill_((self.lengths == 0)[:, None, None], 0.0)
            if not isinstance(lengths, int):
                self.emptiness.after_shrinking(self.lengths)
            elif lengths == 0:
                self.emptiness.settle(True)
        self.is_even = isinstance(lengths, int) and (self.is_even or lengths == 0)
        if isinstance(lengths, int):
            self.longest, self.dropped = min(self.longest, lengths), min(self.dropped, lengths)

    def _most_rows(self) -> int:
        ring = _whole_tiles(self.window + _SLACK) if self.window else MOST_TOKENS
        return min(self.capacity or MOST_TOKENS, ring)

    def _allocate(self, rows: int, heads: int) -> tuple[Tensor, Tensor]:
        """A head's rows touch, which is how they are read fastest."""
        size, groups = self.format.stored_size, self.format.groups
        spare = _SPARE_ROWS if rows % 256 == 0 else 0
        row = RowFormat(size, groups).bytes if groups else size
        shape = 2, len(self.lengths), heads, rows + spare, row
        with torch.inference_mode(False):
            by_head = self.lengths.new_zeros(shape, dtype=self.format.dtype)[:, :, :, :rows]
            return by_head[0].transpose(1, 2), by_head[1].transpose(1, 2)

    def _move(self, rows: int) -> None:
        keys, values = self._allocate(rows, self.sizes[1])
        if self.longest:
            for new, old in ((keys, self.keys), (values, self.values)):
                _words(new, self.longest).copy_(_words(old, self.longest))
        self.keys, self.values = keys, values
        self._derive_from_rows()

    def _derive(self) -> None:
        """What a compiled graph may read, since it never changes."""
        self.handle, self.device = new_handle(self), self.lengths.device
        self.sizes = self.keys.size(0), self.keys.size(2), self.format.head_size
        hides = self.window is not None and self.window < (self.capacity or MOST_TOKENS)
        self.reach = (self.window or 0) if hides else 0  # the window, where it can hide a key
        self._derive_from_rows()

    def _derive_from_rows(self) -> None:
        limit = self.capacity or MOST_TOKENS
        self.rows = self.keys.size(1)
        self.wraps = self.rows == self._most_rows() < limit
        self.room = min(limit, MOST_TOKENS) if self.wraps else self.rows  # for tokens, as it is
        self._for_kernels = None

    def _measure(self, tokens: int, padding: Tensor | None) -> int:
        """The longest length after the append. This waits for the GPU."""
        grown = self.lengths + (tokens if padding is None else (~padding).sum(1))
        extremes = torch.stack([*self.lengths.aminmax(), grown.max()])
        shortest, self.longest, needed = extremes.tolist()
        self.is_even = shortest == self.longest
        self.emptiness.settle(shortest == 0)
        if needed > (limit := min(self.capacity or MOST_TOKENS, MOST_TOKENS)):
            raise RuntimeError(
                f"the KVCache has a capacity of {limit} tokens, but sequence "
                f"{int(grown.argmax())} would grow to {needed}; nothing was added"
            )
        return needed

    def _contents(self, tokens: int | None) -> list[Tensor]:
        """Views with the batch first, and with so many tokens' rows."""
        rows = _words(self.keys, tokens), _words(self.values, tokens)
        return [t for t in (*rows, self.lengths, self.oldest, self.centres) if t is not None]


def take_rows(rows: Tensor, places: Tensor) -> Tensor:
    """From [batch, rows, heads, row], at each sequence's `places`."""
    sequences = torch.arange(len(rows), device=rows.device)[:, None]
    return rows.view(torch.int32)[sequences, places].view(rows.dtype)


def _words(rows: Tensor, tokens: int | None) -> Tensor:
    return rows[:, :tokens].view(torch.int32)


def _whole_tiles(rows: int) -> int:
    return -(-rows // _TILE) * _TILE
