"""Mistral."""

from transformers.models.mistral import modeling_mistral as mistral

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import like_llama

MistralRotaryEmbedding = rotary_class(mistral, "MistralRotaryEmbedding", __name__)


class MistralRMSNorm(RMSNorm, mistral.MistralRMSNorm):
    pass


class MistralDecoderLayer(Layer, mistral.MistralDecoderLayer):
    family = like_llama(
        mistral.MistralDecoderLayer,
        mistral.MistralConfig,
        MistralRMSNorm,
        mistral.MistralAttention,
        mistral.MistralMLP,
    )
