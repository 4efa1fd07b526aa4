"""A `HuggingFaceCache` for a model with an encoder, whose layers test for `EncoderDecoderCache`.

Those layers never look at the encoder's output, the memory, once they have its keys. So the cache
sees to it that they are this call's: `generate` empties it, and a call with another memory raises.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ...._runtime.tensors import count_edits
from .cache import PackedCache
from .callers import locals_with


class _OwnPart(PackedCache):
    """Self-attention's part. It checks the memory, since some decoders make their mask from it."""

    memory: Tensor | None = None  # a copy of the one that the other part's keys are from
    _checked: tuple[weakref.ref[Tensor], int] | None = None  # the last call's, and its edits

    def forget_memory(self) -> None:
        self.memory = self._checked = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_checked": None}

    def _mask_sizes(self, tokens: int, index: int, is_compiled: bool) -> tuple[int, int]:
        decoder = locals_with("encoder_hidden_states")
        if decoder is not None and isinstance(decoder["encoder_hidden_states"], Tensor):
            self._check_memory(decoder["encoder_hidden_states"])
        return super()._mask_sizes(tokens, index, is_compiled)

    def _check_memory(self, given: Tensor) -> None:
        """Only a new tensor takes a host sync."""
        checked, edits = self._checked, count_edits(given)
        if checked is not None and checked[0]() is given and checked[1] == edits:
            return
        if self.memory is None:
            self.memory = given.detach().clone()
        elif not _are_equal(self.memory, given):
            raise ValueError(
                "the encoder's output is not the one whose keys this HuggingFaceCache holds; "
                "reset() it before a new input"
            )
        self._checked = weakref.ref(given), edits


class PackedPair(EncoderDecoderCache):
    """Self-attention's part is packed. The memory's keys and values stay as they are."""

    self_attention_cache: _OwnPart
    is_updated: dict[int, bool]

    def __init__(self, layers: list[Any]) -> None:
        super().__init__(_OwnPart(layers=layers), DynamicCache())
        self.layers = self.self_attention_cache.layers

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, _: bool) -> None:
        """`generate` sets this as it begins. Whisper's begins for each segment and temperature."""
        caller = locals_with("input_ids", "model_kwargs", "generation_config")
        if caller is None:
            return
        if getattr(caller["generation_config"], "no_speech_threshold", None) is not None:
            raise ValueError(
                "HuggingFaceCache cannot serve no_speech_threshold, whose extra call of the model "
                "would add tokens to it; use the default cache"
            )
        mask = caller["model_kwargs"].get("decoder_attention_mask")
        has_every_token = mask is None or mask.size(-1) <= caller["input_ids"].size(-1)
        if has_every_token:
            self.reset()

    def check_dynamic_cache(self, method: str) -> None:
        """Both parts have every such method."""

    def reset(self) -> None:
        """In some releases, a `DynamicCache` that is reset keeps its length."""
        self.self_attention_cache.reset()
        self.self_attention_cache.forget_memory()
        self.cross_attention_cache, self.is_updated = DynamicCache(), {}

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        own = self.self_attention_cache
        if own.memory is not None:
            own.memory = own.memory.index_select(0, beam_idx.to(own.memory.device))

    # An encoder may round otherwise at another batch size, so the next memory is taken on trust.
    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self.self_attention_cache.forget_memory()

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self.self_attention_cache.forget_memory()


def _are_equal(kept: Tensor, given: Tensor) -> bool:
    return kept.shape == given.shape and torch.allclose(kept.to(given), given, 0, 0, equal_nan=True)
