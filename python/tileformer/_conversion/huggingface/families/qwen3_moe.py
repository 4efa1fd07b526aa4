"""Qwen3-MoE. Its experts are called, as is the plain block that some layers have instead."""

from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3_moe

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import HEAD_NORMS, LLAMA_ATTENDS, like_llama

Qwen3MoeRotaryEmbedding = rotary_class(qwen3_moe, "Qwen3MoeRotaryEmbedding", __name__)


class Qwen3MoeRMSNorm(RMSNorm, qwen3_moe.Qwen3MoeRMSNorm):
    pass


class Qwen3MoeDecoderLayer(Layer, qwen3_moe.Qwen3MoeDecoderLayer):
    family = like_llama(
        qwen3_moe.Qwen3MoeDecoderLayer,
        qwen3_moe.Qwen3MoeConfig,
        Qwen3MoeRMSNorm,
        qwen3_moe.Qwen3MoeAttention,
        None,
        LLAMA_ATTENDS._replace(head_norms=HEAD_NORMS),
    )
