"""Qwen2."""

from transformers.models.qwen2 import modeling_qwen2 as qwen2

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import like_llama

Qwen2RotaryEmbedding = rotary_class(qwen2, "Qwen2RotaryEmbedding", __name__)


class Qwen2RMSNorm(RMSNorm, qwen2.Qwen2RMSNorm):
    pass


class Qwen2DecoderLayer(Layer, qwen2.Qwen2DecoderLayer):
    family = like_llama(
        qwen2.Qwen2DecoderLayer,
        qwen2.Qwen2Config,
        Qwen2RMSNorm,
        qwen2.Qwen2Attention,
        qwen2.Qwen2MLP,
    )
