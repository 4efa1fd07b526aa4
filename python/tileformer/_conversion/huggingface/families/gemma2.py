"""Gemma 2, which caps its scores."""

from transformers.models.gemma2 import modeling_gemma2 as gemma2

from ..layer import Layer
from ..norm import OffsetRMSNorm
from ..rotary import rotary_class
from .shared import GEMMA_ATTENDS, GEMMA_FEEDS, like_llama

Gemma2RotaryEmbedding = rotary_class(gemma2, "Gemma2RotaryEmbedding", __name__)


class Gemma2RMSNorm(OffsetRMSNorm, gemma2.Gemma2RMSNorm):
    pass


class Gemma2DecoderLayer(Layer, gemma2.Gemma2DecoderLayer):
    family = like_llama(
        gemma2.Gemma2DecoderLayer,
        gemma2.Gemma2Config,
        Gemma2RMSNorm,
        gemma2.Gemma2Attention,
        gemma2.Gemma2MLP,
        GEMMA_ATTENDS._replace(softcap="attn_logit_softcapping"),
        GEMMA_FEEDS,
    )
