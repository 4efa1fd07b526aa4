"""mBART."""

from transformers.models.mbart import modeling_mbart as mbart

from ..layer import Layer
from .shared import like_bart

_PARTS = mbart.MBartConfig, mbart.MBartAttention


class MBartEncoderLayer(Layer, mbart.MBartEncoderLayer):
    family = like_bart(mbart.MBartEncoderLayer, *_PARTS, norm_first=True)


class MBartDecoderLayer(Layer, mbart.MBartDecoderLayer):
    family = like_bart(mbart.MBartDecoderLayer, *_PARTS, norm_first=True, is_decoder=True)
