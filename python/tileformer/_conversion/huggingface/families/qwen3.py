"""Qwen3, which has norms on its queries and keys."""

from transformers.models.qwen3 import modeling_qwen3 as qwen3

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import HEAD_NORMS, LLAMA_ATTENDS, like_llama

Qwen3RotaryEmbedding = rotary_class(qwen3, "Qwen3RotaryEmbedding", __name__)


class Qwen3RMSNorm(RMSNorm, qwen3.Qwen3RMSNorm):
    pass


class Qwen3DecoderLayer(Layer, qwen3.Qwen3DecoderLayer):
    family = like_llama(
        qwen3.Qwen3DecoderLayer,
        qwen3.Qwen3Config,
        Qwen3RMSNorm,
        qwen3.Qwen3Attention,
        qwen3.Qwen3MLP,
        LLAMA_ATTENDS._replace(head_norms=HEAD_NORMS),
    )
