"""One layer's share of a `HuggingFaceCache`: a `KVCache`, and the padding that it left out."""

import operator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from ...._decoding.cache import KVCache
from . import masks


def _refused_rows(name: str) -> Any:
    """transformers' `keys` or `values`, which are None in a layer that is not initialised."""

    def refuse() -> NoReturn:
        raise NotImplementedError(
            f"HuggingFaceCache has no `{name}` to read or set: it packs its rows, without padding"
        )

    return property(
        lambda layer: refuse() if layer.is_initialized else None,
        lambda _, rows: None if rows is None else refuse(),
    )


class Layer(CacheLayerMixin):
    is_croppable = True
    is_sliding = False
    keys, values = _refused_rows("keys"), _refused_rows("values")

    def __init__(self, capacity: int, window: int | None, options: dict[str, Any]) -> None:
        super().__init__()
        self.capacity, self.window, self.options = capacity, window, options
        self.cache: KVCache | None = None
        self.positions = 0  # counts padding, as the model does; the cache leaves it out
        # [batch, positions or fewer]: a step without padding adds nothing. Never edited in place.
        self.padding: Tensor | None = None
        self.knows_padding = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of 0.1.0 tells how much padding each sequence had, but not where."""
        positions = int(state["positions"])
        defaults = {"padding": None, "knows_padding": positions == 0}
        self.__dict__.update({**defaults, **state, "positions": positions})

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, size = key_states.shape
        dtype = torch.float16 if value_states.dtype is torch.float16 else torch.bfloat16
        options: dict[str, Any] = {"dtype": dtype, "device": key_states.device, **self.options}
        self.reset()
        self.cache = KVCache(1, batch, self.capacity, heads, size, **options)
        self.is_initialized = True

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "a HuggingFaceCache's layer cannot be updated by itself: it stores keys as it attends"
        )

    def left_out_just(self, padding: Tensor) -> bool:
        """Whether `padding`, [batch, positions + new tokens], is the layer's own and no more."""
        if self.padding is None:
            return self.knows_padding and not padding.any()
        return torch.equal(
            padding.to(self.padding.device), masks.fit(self.padding, padding.size(1))
        )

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

    def check_window(self, tokens: int) -> None:
        if self.window and self.positions + tokens > self.window:
            raise RuntimeError(
                f"HuggingFaceCache cannot go past a sliding window of {self.window} tokens"
            )

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, scale: float | None
    ) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""
        if self.cache is None or (self.positions == 0 and self._batch() != k.size(0)):
            self.lazy_initialization(k, v)
        assert self.cache is not None
        # Under autocast, a rotary embedding leaves queries and keys in float32.
        q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, k, v))
        output = self.cache._attend(q, k, v, 0, padding, scale, padding_attends=True)
        if padding is not None:
            earlier = padding[:, :0] if self.padding is None else self.padding
            self.padding = torch.cat([masks.fit(earlier, self.positions), padding], 1)
        self.positions += q.size(1)
        return output

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.positions + query_length, 0

    def get_seq_length(self) -> int:
        return self.positions

    def get_max_length(self) -> int:
        return self.capacity

    def offload(self) -> NoReturn:
        raise NotImplementedError("HuggingFaceCache cannot be offloaded: it is read in place")

    prefetch = offload

    def reset(self) -> None:
        self.cache, self.positions, self.is_initialized = None, 0, False  # the batch may change
        self.padding, self.knows_padding = None, True

    def crop(self, count: int) -> None:
        """Drops the last `-count` tokens, or keeps the first `count`. Padding counts."""
        count = operator.index(count)
        kept = count if count > 0 else max(self.positions + count, 0)
        if kept < self.positions:
            self.keep_first(kept)

    def keep_first(self, kept: int) -> None:
        if self.cache is None:
            return
        if kept == 0:
            self.padding, self.knows_padding = None, True
        elif not self.knows_padding:  # if padding is dropped, `check_held_tokens` will find out
            self.cache.truncate(self.cache.lengths - (self.positions - kept))
        elif self.padding is not None:
            self.padding = self.padding[:, :kept]
            self.cache.truncate(kept - self.padding.sum(1))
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
        self.cache = self.cache._selected(sources)
        self._select_padding(sources)

    def _select_padding(self, sources: Tensor) -> None:
        if self.padding is not None:
            self.padding = self.padding[sources.to(self.padding.device, torch.long)]

    def _batch(self) -> int:
        assert self.cache is not None
        return len(self.cache._layers[0].lengths)


def _on_the_host(argument: Any) -> Any:
    """There a bad index raises. On a GPU it would end the process's use of CUDA."""
    return argument.cpu() if isinstance(argument, Tensor) else argument
