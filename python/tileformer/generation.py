"""`KVCache` for Hugging Face's `generate`. Only importing this module imports `transformers`.

A model hands new keys to its cache, and then what the cache returns to an attention function. So
the cache returns them as they are, tagged, and the function registered here does the work.
"""

from typing import Any

import torch
from torch import Tensor, nn

try:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.cache_utils import Cache, CacheLayerMixin
except ImportError as error:
    raise ImportError(
        "tileformer.generation needs transformers 5: pip install 'tileformer[huggingface]'"
    ) from error

from ._cache import KVCache
from ._huggingface.arguments import SPARSE, UNSERVED

__all__ = ["HuggingFaceCache"]

_IMPLEMENTATION = "tileformer_cache"
_TAG = "_tileformer_layer"
_UNSERVED_ARGUMENTS = (*UNSERVED, "position_bias", "alibi", "head_mask")


class HuggingFaceCache(Cache):
    """Pass it to `model.generate` as its cache. `options` are `KVCache`'s.

    It switches `model` to an attention implementation that is "sdpa" for every other cache. The
    batch size, dtype and device are those of the first call.
    """

    def __init__(self, model: PreTrainedModel, capacity: int, **options: Any) -> None:
        KVCache(1, 1, capacity, 1, 1, **{**options, "device": "meta"})  # bad options raise now
        config = model.config.get_text_config(decoder=True)
        window = _narrowest_window(config)
        if model.config.is_encoder_decoder:
            raise ValueError("HuggingFaceCache serves decoder-only models")
        if getattr(config, "attn_logit_softcapping", None) is not None:
            raise ValueError("HuggingFaceCache cannot serve attention with softcap")
        if not model._supports_sdpa:  # whose masks the model is about to get
            raise ValueError(f'HuggingFaceCache needs "sdpa", which {type(model).__name__} lacks')
        model.set_attn_implementation(_IMPLEMENTATION)
        if config._attn_implementation != _IMPLEMENTATION:
            raise ValueError(f"{type(model).__name__} cannot change its attention implementation")
        super().__init__(
            layers=[_Layer(capacity, window, options) for _ in range(config.num_hidden_layers)]
        )
        self._updated_last: _Layer | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        previous, layer = self._updated_last, self.layers[layer_idx]
        assert isinstance(layer, _Layer)
        if previous is not None and previous.awaits_attention:
            previous.awaits_attention = False
            raise RuntimeError(
                "the model's attention bypassed its HuggingFaceCache: either its implementation is "
                f"no longer {_IMPLEMENTATION!r}, or it changes keys after caching them"
            )
        self._updated_last = layer
        return layer.update(key_states, value_states)


def _narrowest_window(config: Any) -> int | None:
    """The tokens within which every layer's attention is plainly causal."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"HuggingFaceCache cannot serve layers of type {sorted(others)}")
    if getattr(config, "num_kv_shared_layers", 0):
        raise ValueError("HuggingFaceCache cannot serve layers that share their keys")
    return getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None


class _Layer(CacheLayerMixin):
    is_croppable = True
    is_sliding = False

    def __init__(self, capacity: int, window: int | None, options: dict[str, Any]) -> None:
        super().__init__()
        self.capacity, self.window, self.options = capacity, window, options
        self.cache: KVCache | None = None
        self.positions = 0  # counts padding, as the model does; the cache leaves it out
        self.awaits_attention = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, size = key_states.shape
        dtype = torch.float16 if value_states.dtype is torch.float16 else torch.bfloat16
        options: dict[str, Any] = {"dtype": dtype, "device": key_states.device, **self.options}
        self.cache = KVCache(1, batch, self.capacity, heads, size, **options)
        self.is_initialized = True

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.cache is None:
            self.lazy_initialization(key_states, value_states)
        tagged = key_states.view_as(key_states)
        setattr(tagged, _TAG, self)
        self.awaits_attention = True
        return tagged, value_states

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        assert self.cache is not None
        tokens = q.size(2)
        if self.window and self.positions + tokens > self.window:
            raise RuntimeError(
                f"HuggingFaceCache cannot go past a sliding window of {self.window} tokens"
            )
        padding = None if mask is None else _padding(mask, q.size(0), tokens)
        # Under autocast, a rotary embedding leaves queries and keys in float32.
        q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, k, v))
        output = self.cache.attend(q, k, v, padding=padding, scale=scale)
        self.positions += tokens
        return output

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Asks for a mask over the new tokens alone."""
        return query_length, self.positions

    def get_seq_length(self) -> int:
        return self.positions

    def get_max_length(self) -> int:
        return self.capacity

    def reset(self) -> None:
        self.cache, self.positions, self.is_initialized = None, 0, False  # the batch may change

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.cache is not None:
            self.cache.reorder(beam_idx)

    def crop(self, count: int) -> None:
        """Drops the last `-count` tokens, which must not be padding; or keeps the first `count`."""
        dropped = min(-count, self.positions) if count <= 0 else self.positions - count
        if self.cache is not None and dropped > 0:
            self.cache.truncate(self.cache.lengths - dropped)
            self.positions -= dropped


def _padding(mask: Tensor, batch: int, tokens: int) -> Tensor:
    """From a mask over the new tokens, [batch, 1, tokens, tokens], in which True keeps."""
    if mask.dtype is torch.bool and mask.shape[1:] == (1, tokens, tokens):
        kept = mask[:, 0].diagonal(dim1=1, dim2=2)
        if torch.equal(mask[:, 0], kept[:, None].expand(-1, tokens, -1).tril()):
            return ~kept.expand(batch, -1)
    raise ValueError("HuggingFaceCache takes no mask but causality and a 2-D attention_mask")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    layer = getattr(key, _TAG, None)
    if layer is None:
        if any(kwargs.get(name) is not None for name in SPARSE):
            raise ValueError('sparse attention needs model.set_attn_implementation("sdpa") again')
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **kwargs)
    layer.awaits_attention = False
    unserved = [name for name in _UNSERVED_ARGUMENTS if kwargs.get(name) is not None]
    if kwargs.get("dropout"):
        unserved.append("dropout")
    if False in (kwargs.get("is_causal"), getattr(module, "is_causal", True)):
        unserved.append("is_causal=False")
    if unserved:
        raise ValueError(f"HuggingFaceCache cannot serve attention with {', '.join(unserved)}")
    return layer.attend(query, key, value, attention_mask, kwargs.get("scaling")), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])
