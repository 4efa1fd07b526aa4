"""`KVCache` for Hugging Face's `generate`. Only importing this module imports `transformers`.

A model hands new keys to its cache, and then what the cache returns to an attention function. So
the cache returns them as they are, tagged, and the function registered here does the work.
`_generation.switch` leads the model to that function, and to the one for its mask.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

try:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.cache_utils import Cache
    from transformers.masking_utils import sdpa_mask
except ImportError as error:
    raise ImportError(
        "tileformer.generation needs transformers 5: pip install 'tileformer[huggingface]'"
    ) from error

from ._conversion.huggingface.arguments import UNSERVED
from ._conversion.huggingface.generation import masks, other_caches, switch
from ._conversion.huggingface.generation.layer import Layer as _Layer  # the name in 0.1.0's pickles
from ._decoding.cache import KVCache

__all__ = ["HuggingFaceCache"]

_TAG = "_tileformer_layer"
_UNSERVED_ARGUMENTS = (*UNSERVED, "position_bias", "alibi", "head_mask")
_BYPASSED = (
    "the model's attention bypassed its HuggingFaceCache: it must hand the keys that it has just "
    "cached, unchanged and once, to transformers' attention interface"
)


@dataclass
class _Call:
    """What the layers share during one call of the model."""

    start: int  # the positions held before it
    was_initialized: bool
    held_are_checked: bool = False  # by the mask function
    last_layer: int = -1
    # The new tokens' padding by each mask so far, since reading a mask waits for the GPU.
    paddings: list[tuple[Tensor | None, Tensor | None]] = field(default_factory=list)


class _TaggedLength(int):
    """The one thing that transformers passes from a cache to the mask function."""

    origin: tuple["HuggingFaceCache", int]


class HuggingFaceCache(Cache):
    """Pass it to `model.generate` as its cache. `options` are `KVCache`'s.

    `model` is left as it is. The batch size, dtype and device are those of the first call.
    """

    _call: _Call | None = None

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
        parts = [m for m in model.modules() if isinstance(m, PreTrainedModel)]
        decoders = [part for part in parts if part.config is config] or [model]
        if not any(decoder._can_set_attn_implementation() for decoder in decoders):
            raise ValueError(f"{type(model).__name__} cannot change its attention implementation")
        super().__init__(
            layers=[_Layer(capacity, window, options) for _ in range(config.num_hidden_layers)]
        )

    @torch.compiler.disable
    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        length, offset = super().get_mask_sizes(query_length, layer_idx)
        config = switch.config_of_mask()
        if config is None or _withholds_its_cache(switch.calling_module()):
            return length, offset
        tagged = _TaggedLength(length)
        tagged.origin = self, layer_idx
        switch.begin(config)
        return tagged, offset

    @torch.compiler.disable
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer, call = self.layers[layer_idx], self._call
        continues_call = call is not None and call.last_layer < layer_idx
        if switch.end() is self and continues_call:
            self._undo_call()
            raise RuntimeError(_BYPASSED)
        attention = switch.calling_module()
        if attention is None:
            raise NotImplementedError(
                "only a transformers model's attention can update a HuggingFaceCache, which "
                "stores keys as it attends"
            )
        if call is None or not continues_call:
            call = self._call = _Call(layer.positions, layer.is_initialized)
        call.last_layer = layer_idx
        tagged = key_states.view_as(key_states)
        setattr(tagged, _TAG, self)
        switch.begin(attention.config, purpose=self)
        return tagged, value_states

    def prefetch(self, layer_idx: int, only_non_sliding: bool = True) -> None:
        self.layers[layer_idx].prefetch()

    def reset(self) -> None:
        switch.end()
        self._call = None
        super().reset()

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "HuggingFaceCache has no keys and values to iterate over: it packs its rows"
        )

    def _create_mask(self, layer_idx: int, arguments: dict[str, Any]) -> Tensor | None:
        """As for "sdpa", but over the new tokens alone where that says it all."""
        layer, tokens = self.layers[layer_idx], arguments["q_length"]
        if not masks.is_plainly_causal(arguments):
            dense = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            return sdpa_mask(**{**arguments, **dense})
        shown = arguments.get("attention_mask")
        padding = None if shown is None else ~masks.fit(shown, layer.positions + tokens)
        if padding is not None and layer.left_out_just(padding):  # most steps: one host sync
            mask = None
        else:
            held = None if padding is None else padding[:, : layer.positions]
            self._check_held_tokens(layer, arguments["batch_size"], held)
            mask = sdpa_mask(**{**arguments, "kv_length": tokens, "kv_offset": layer.positions})
        self._call = _Call(layer.positions, layer.is_initialized, held_are_checked=True)
        return mask

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None
    ) -> Tensor:
        call = self._call
        assert call is not None
        layer = self.layers[call.last_layer]
        if layer.positions != call.start:
            raise RuntimeError(
                f"layer {call.last_layer} of the HuggingFaceCache holds {layer.positions} tokens "
                f"and not {call.start}, as after a call that was interrupted; reset() it"
            )
        layer.check_window(q.size(2))
        output = layer.attend(q, k, v, self._new_padding(call, mask, q), scale)
        if layer is self.layers[-1]:
            self._call = None
        return output

    def _new_padding(self, call: _Call, mask: Tensor | None, q: Tensor) -> Tensor | None:
        for known, padding in call.paddings:
            if known is mask:
                return padding
        held, padding = masks.split_padding(mask, q.size(0), call.start, q.size(2))
        if held is not None or not call.held_are_checked:
            self._check_held_tokens(self.layers[call.last_layer], q.size(0), held)
        call.paddings.append((mask, padding))
        return padding

    def _check_held_tokens(self, layer: _Layer, batch: int, padding: Tensor | None) -> None:
        """One layer speaks for all, unless they have yet to learn where their padding is."""
        for each in [layer] if layer.knows_padding else self.layers:
            if each.positions == layer.positions:
                each.check_held_tokens(batch, padding)

    def _undo_call(self) -> None:
        """A refusal may come from a later layer than the first."""
        call, self._call = self._call, None
        if call is None:
            return
        for layer in self.layers[: call.last_layer + 1]:
            if not call.was_initialized:
                layer.reset()
            elif layer.positions >= call.start:  # if equal, it may have failed after its append
                layer.keep_first(call.start)


def _narrowest_window(config: Any) -> int | None:
    """The tokens within which every layer's attention is plainly causal."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"HuggingFaceCache cannot serve layers of type {sorted(others)}")
    if getattr(config, "num_kv_shared_layers", 0):
        raise ValueError("HuggingFaceCache cannot serve layers that share their keys")
    return getattr(config, "sliding_window", None) if "sliding_attention" in kinds else None


def _withholds_its_cache(model: Any) -> bool:
    """Checkpointed layers are given no cache, so the model's own attention gets the mask."""
    return getattr(model, "gradient_checkpointing", False) and model.training


def _check_arguments(module: nn.Module, arguments: dict[str, Any]) -> None:
    unserved = [name for name in _UNSERVED_ARGUMENTS if arguments.get(name) is not None]
    if arguments.get("dropout"):
        unserved.append("dropout")
    if False in (arguments.get("is_causal"), getattr(module, "is_causal", True)):
        unserved.append("is_causal=False")
    if unserved:
        raise ValueError(f"HuggingFaceCache cannot serve attention with {', '.join(unserved)}")


@torch.compiler.disable
def _create_mask(**arguments: Any) -> Any:
    switch.end()
    length = arguments.get("kv_length")
    if not isinstance(length, _TaggedLength):
        return other_caches.create_mask(**arguments)
    cache, layer_idx = length.origin
    return cache._create_mask(layer_idx, {**arguments, "kv_length": int(length)})


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    updated, tagged = switch.end(), getattr(key, _TAG, None)
    cache = tagged if updated is None else updated
    if not isinstance(cache, HuggingFaceCache):
        return other_caches.attend(module, query, key, value, attention_mask, **kwargs)
    try:
        if updated is not tagged:
            raise RuntimeError(_BYPASSED)
        _check_arguments(module, kwargs)
        return cache._attend(query, key, value, attention_mask, kwargs.get("scaling")), None
    except BaseException:
        cache._undo_call()
        raise


AttentionInterface.register(switch.NAME, _attention)
AttentionMaskInterface.register(switch.NAME, _create_mask)
