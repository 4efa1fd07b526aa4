"""Mistral."""

from transformers.models.mistral import modeling_mistral as mistral

from ..layer import Layer
from ..norm import RMSNorm
from .shared import like_llama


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
