"""Mixtral, whose experts are called."""

from transformers.models.mixtral import modeling_mixtral as mixtral

from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import like_llama

MixtralRotaryEmbedding = rotary_class(mixtral, "MixtralRotaryEmbedding", __name__)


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
