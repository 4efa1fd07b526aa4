"""Gemma 3's text model. Its attention holds a cap, and does not apply it."""

from transformers.models.gemma3 import modeling_gemma3 as gemma3

from ..layer import Layer
from ..norm import OffsetRMSNorm
from ..rotary import rotary_class
from .shared import GEMMA_ATTENDS, GEMMA_FEEDS, HEAD_NORMS, like_llama

Gemma3RotaryEmbedding = rotary_class(gemma3, "Gemma3RotaryEmbedding", __name__)


class Gemma3RMSNorm(OffsetRMSNorm, gemma3.Gemma3RMSNorm):
    pass


class Gemma3DecoderLayer(Layer, gemma3.Gemma3DecoderLayer):
    family = like_llama(
        gemma3.Gemma3DecoderLayer,
        gemma3.Gemma3TextConfig,
        Gemma3RMSNorm,
        gemma3.Gemma3Attention,
        gemma3.Gemma3MLP,
        GEMMA_ATTENDS._replace(head_norms=HEAD_NORMS),
        GEMMA_FEEDS,
    )
