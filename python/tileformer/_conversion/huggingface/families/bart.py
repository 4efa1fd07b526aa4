"""BART."""

from transformers.models.bart import modeling_bart as bart

from ..layer import Layer
from .shared import like_bart

_PARTS = bart.BartConfig, bart.BartAttention


class BartEncoderLayer(Layer, bart.BartEncoderLayer):
    family = like_bart(bart.BartEncoderLayer, *_PARTS, norm_first=False)


class BartDecoderLayer(Layer, bart.BartDecoderLayer):
    family = like_bart(bart.BartDecoderLayer, *_PARTS, norm_first=False, is_decoder=True)
