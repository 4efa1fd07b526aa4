"""`KVCache` for Hugging Face's `generate`. Only importing this module imports `transformers`."""

from typing import Any

try:
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
except ImportError as error:
    raise ImportError(
        "tileformer.generation needs transformers 5: pip install 'tileformer[huggingface]'"
    ) from error

from ._conversion.huggingface.generation import interface, switch
from ._conversion.huggingface.generation.cache import PackedCache
from ._conversion.huggingface.generation.layer import Layer as _Layer  # noqa: F401 (in old pickles)
from ._conversion.huggingface.generation.models import layers_for
from ._conversion.huggingface.generation.seq2seq import PackedPair

__all__ = ["HuggingFaceCache"]


class HuggingFaceCache(PackedCache):
    """Pass it to `model.generate` as its cache. `options` are `KVCache`'s.

    It grows, unless it has a `capacity`. `model` is left as it is. The batch size, dtype and device
    are those of the first call. For an encoder-decoder model it is an `EncoderDecoderCache` too.
    """

    def __new__(cls, model: Any = None, *args: Any, **kwargs: Any) -> "HuggingFaceCache":
        is_pair = cls is HuggingFaceCache and model is not None and model.config.is_encoder_decoder
        return super().__new__(_EncoderDecoderCache if is_pair else cls)

    def __init__(self, model: PreTrainedModel, capacity: int | None = None, **options: Any) -> None:
        if model.config.is_encoder_decoder:
            raise ValueError("a subclass of HuggingFaceCache serves decoder-only models")
        super().__init__(layers=layers_for(model, capacity, options))


class _EncoderDecoderCache(PackedPair, HuggingFaceCache):
    def __init__(self, model: PreTrainedModel, capacity: int | None = None, **options: Any) -> None:
        super().__init__(layers_for(model, capacity, options))


AttentionInterface.register(switch.NAME, interface.attend)
AttentionMaskInterface.register(switch.NAME, interface.create_mask)
