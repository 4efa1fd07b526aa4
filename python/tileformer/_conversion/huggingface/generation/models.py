"""Which models a `HuggingFaceCache` serves, and its layers for one."""

from typing import Any

from transformers import PreTrainedModel

from ...._decoding.cache import KVCache
from ..masks import TYPES_BEYOND_SDPA
from .layer import Layer


def layers_for(model: PreTrainedModel, capacity: int | None, options: dict[str, Any]) -> list[Any]:
    if "window" in options:
        raise TypeError("HuggingFaceCache takes no window: it has the model's")
    KVCache(1, 1, capacity, 1, 1, **{**options, "device": "meta"})  # bad options raise now
    config = model.config.get_text_config(decoder=True)
    if type(config) is type(model.config):  # a copy may have the class's default count of layers
        config = model.config
    windows = _windows(config)
    if not (model._supports_sdpa or config.model_type in TYPES_BEYOND_SDPA):  # for its masks
        raise ValueError(f'HuggingFaceCache needs "sdpa", which {type(model).__name__} lacks')
    parts = [m for m in model.modules() if isinstance(m, PreTrainedModel)]
    decoders = [part for part in parts if part.config is config] or [model]
    if not any(decoder._can_set_attn_implementation() for decoder in decoders):
        raise ValueError(f"{type(model).__name__} cannot change its attention implementation")
    layers = [Layer(capacity, window, options) for window in windows]
    for layer in layers:
        layer.can_be_read = model.config.is_encoder_decoder
        layer.shows_length = hasattr(config, "relative_attention_num_buckets")
    return layers


def _windows(config: Any) -> list[int | None]:
    """Each layer's, as `DynamicCache` reads them. A call's masks must bear them out."""
    names = "num_decoder_layers", "decoder_layers", "num_hidden_layers"
    count = next(filter(None, (getattr(config, name, None) for name in names)))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"HuggingFaceCache cannot serve layers of type {sorted(others)}")
    if getattr(config, "num_kv_shared_layers", 0):
        raise ValueError("HuggingFaceCache cannot serve layers that share their keys")
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in kinds[:count]]
