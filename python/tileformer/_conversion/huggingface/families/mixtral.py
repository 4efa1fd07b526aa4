"""Mixtral, whose experts are called."""

from transformers.models.mixtral import modeling_mixtral as mixtral

from ..layer import Layer
from ..norm import RMSNorm
from .shared import like_llama


class MixtralRMSNorm(RMSNorm, mixtral.MixtralRMSNorm):
    pass


class MixtralDecoderLayer(Layer, mixtral.MixtralDecoderLayer):
    family = like_llama(
        mixtral.MixtralDecoderLayer,
        mixtral.MixtralConfig,
        MixtralRMSNorm,
        mixtral.MixtralAttention,
        None,
    )
