"""Llama."""

from transformers.models.llama import modeling_llama as llama

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import like_llama

LlamaRotaryEmbedding = rotary_class(llama, "LlamaRotaryEmbedding", __name__)


class LlamaRMSNorm(RMSNorm, llama.LlamaRMSNorm):
    pass


class LlamaDecoderLayer(Layer, llama.LlamaDecoderLayer):
    family = like_llama(
        llama.LlamaDecoderLayer,
        llama.LlamaConfig,
        LlamaRMSNorm,
        llama.LlamaAttention,
        llama.LlamaMLP,
    )
