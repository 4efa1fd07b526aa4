"""One layer's share of a `HuggingFaceCache`: a `KVCache`, and the padding that it left out."""

import operator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ...._decoding.cache import KVCache
from ...._runtime.tracing import outside_graph
from . import masks
from .rows import Rows, unpack


def _rows_property(name: str) -> Any:
    """transformers' `keys` or `values`, which are None in a layer that is not initialised."""

    def refuse() -> NoReturn:
        raise NotImplementedError(
            f"HuggingFaceCache has no `{name}` to read or set: it packs its rows, without padding"
        )

    def read(layer: "Layer") -> Tensor | None:
        if layer.cache is None:
            return None
        if not layer.can_be_read or layer.sliding_window is not None:
            refuse()
        return unpack(layer.cache._layers[0], name, layer.positions, layer.padding)

    return property(
        lambda layer: read(layer) if layer.is_initialized else None,
        lambda _, rows: None if rows is None else refuse(),
    )


class Layer(CacheLayerMixin):
    is_croppable = True
    is_sliding = False
    keys, values = _rows_property("keys"), _rows_property("values")
    can_be_read = False  # Whisper's `generate` copies them into its result
    shows_length = False  # T5 makes its bias for as many keys as `update` returns
    window: int | None = None  # in earlier pickles: a limit, which their rows know nothing of
    _rows: Rows | None = None  # what `cache` was made for
    _without_gaps: Tensor | None = None  # a `padding` that is known to have none

    def __init__(self, capacity: int | None, window: int | None, options: dict[str, Any]) -> None:
        super().__init__()
        self.capacity, self.sliding_window, self.options = capacity, window, options
        self.cache: KVCache | None = None
        self.positions = 0  # counts padding, as the model does; the cache leaves it out
        # [batch, positions or fewer]: a step without padding adds nothing. Never edited in place.
        self.padding: Tensor | None = None
        self.knows_padding = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of 0.1.0 tells how much padding each sequence had, but not where."""
        positions = int(state["positions"])
        defaults = {"padding": None, "knows_padding": positions == 0, "sliding_window": None}
        self.__dict__.update({**defaults, **state, "positions": positions})

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, size = key_states.shape
        self._allocate(Rows(batch, heads, size, value_states.dtype, key_states.device))

    def prepare(self, rows: Rows) -> None:
        """One that holds no token."""
        if self.cache is None or self._rows != rows:
            outside_graph(self._allocate, rows)

    def _allocate(self, rows: Rows) -> None:
        dtype = torch.float16 if rows.dtype is torch.float16 else torch.bfloat16
        options: dict[str, Any] = {"dtype": dtype, "device": rows.device, **self.options}
        self.reset()
        sizes = rows.batch, self.capacity, rows.heads, rows.size
        self.cache = KVCache(1, *sizes, window=self.sliding_window, **options)
        self.is_initialized, self._rows = True, rows

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a HuggingFaceCache's layer cannot be updated by itself: it stores keys as it attends"
        )

    def hides_just_its_own(self, batch: int, shown: Tensor | None) -> bool:
        """Whether a mask, [batch, positions + new tokens], hides just the layer's padding."""
        if not self.knows_padding or (self.positions and batch != self._batch()):
            return False
        if self.padding is None or shown is None:
            return self.padding is None and (shown is None or bool(shown.all()))
        return torch.equal(~shown.to(self.padding.device), masks.fit(self.padding, shown.size(1)))

    def has_gaps(self) -> bool:
        """Whether padding follows a real token."""
        padding = self.padding
        if padding is not None and padding is not self._without_gaps:
            if (padding[:, 1:] > padding[:, :-1]).any():
                return True
            self._without_gaps = padding
        return False

    def add_padding(self, padding: Tensor) -> None:
        """That of new tokens, which `positions` does not count yet."""
        earlier = padding[:, :0] if self.padding is None else self.padding
        self.padding = torch.cat([masks.fit(earlier, self.positions), padding], 1)

    def check_held_tokens(self, batch: int, padding: Tensor | None) -> None:
        """Raises unless a call hides just what was left out. `padding` is [batch, positions]."""
        if self.cache is None or self.positions == 0:
            return
        lengths = self.cache._layers[0].lengths
        if batch != len(lengths):
            raise ValueError(
                f"the call has {batch} sequences, but its HuggingFaceCache holds {len(lengths)}"
            )
        if padding is None and self.padding is None and self.knows_padding:
            return
        none = lengths.new_zeros(batch, self.positions, dtype=torch.bool)
        asked = none if padding is None else padding.to(lengths.device)
        if self.knows_padding:
            stored = none if self.padding is None else masks.fit(self.padding, self.positions)
            masks.check_same_padding(asked, stored)
        elif (shown := (~asked).sum(1).tolist()) == lengths.tolist():
            self.padding, self.knows_padding = asked.clone(), True
        else:
            raise ValueError(
                f"this call shows {shown} earlier tokens, but its HuggingFaceCache holds "
                f"{lengths.tolist()}; pass an attention_mask that hides just the padding"
            )

    def check_window(self, windows: list[int | None], tokens: int) -> None:
        """Raises unless a mask with one of those windows shows just what the layer's does."""
        own, *asked = (
            window if window is not None and self.positions + tokens > window else None
            for window in (self.sliding_window, *windows)
        )
        if own not in asked:
            raise ValueError(
                f"HuggingFaceCache cannot go past a sliding window of {own or asked[0]} tokens, "
                "since the model's mask and its config do not agree on it"
            )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.positions + query_length, 0

    def get_seq_length(self) -> int:
        return self.positions

    def get_max_length(self) -> int:
        return -1 if self.capacity is None else self.capacity

    def offload(self) -> NoReturn:
        raise NotImplementedError("HuggingFaceCache cannot be offloaded: it is read in place")

    prefetch = offload

    def reset(self) -> None:
        self.cache, self.positions, self.is_initialized = None, 0, False  # the batch may change
        self.padding, self.knows_padding = None, True

    def crop(self, count: int) -> None:
        """Drops the last `-count` tokens, or keeps the first `count`. Padding counts."""
        if (kept := self._kept_by(count)) < self.positions:
            self.keep_first(kept)

    def check_crop(self, count: int) -> None:
        """Raises if the window would then reach back to tokens that are gone."""
        kept = self._kept_by(count)
        if self.cache is not None and self.sliding_window is not None and kept < self.positions:
            lengths = kept if self.padding is None else kept - self.padding[:, :kept].sum(1)
            self.cache._layers[0].check_truncation(lengths)

    def _kept_by(self, count: int) -> int:
        count = operator.index(count)
        return count if count > 0 else max(self.positions + count, 0)

    def keep_first(self, kept: int) -> None:
        if self.cache is None:
            return
        if kept == 0:
            self.padding, self.knows_padding = None, True
        elif not self.knows_padding:  # if padding is dropped, `check_held_tokens` will find out
            self.cache.truncate(self.cache.lengths - (self.positions - kept))
        elif self.padding is not None:
            self.cache.truncate(kept - self.padding[:, :kept].sum(1))
            self.padding = self.padding[:, :kept]
        self.cache.truncate(kept)
        self.positions = kept

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.cache is None or self.positions == 0:
            return
        if beam_idx.shape == (self._batch(),):
            self.cache.reorder(beam_idx)
            self._select_padding(beam_idx)
        else:
            self._select(torch.arange(self._batch(), device="cpu").index_select(0, beam_idx.cpu()))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.positions:
            sequences = torch.arange(self._batch(), device="cpu")
            self._select(sequences.repeat_interleave(_on_the_host(repeats)))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.positions:
            self._select(torch.arange(self._batch(), device="cpu")[_on_the_host(indices), ...])

    def _select(self, sources: Tensor) -> None:
        assert self.cache is not None
        if sources.dim() != 1 or len(sources) == 0:
            raise ValueError(
                f"that selects {sources.tolist()}, but a HuggingFaceCache needs a list of one "
                "sequence or more; reset() empties it"
            )
        self.cache, self._rows = self.cache._selected(sources), None
        self._select_padding(sources)

    def _select_padding(self, sources: Tensor) -> None:
        if self.padding is not None:
            self.padding = self.padding[sources.to(self.padding.device, torch.long)]

    def _batch(self) -> int:
        assert self.cache is not None
        return self.cache._layers[0].sizes[0]


def _on_the_host(argument: Any) -> Any:
    """There a bad index raises. On a GPU it would end the process's use of CUDA."""
    return argument.cpu() if isinstance(argument, Tensor) else argument
