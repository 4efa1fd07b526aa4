"""Marian."""

from transformers.models.marian import modeling_marian as marian

from ..layer import Layer
from .shared import like_bart

_PARTS = marian.MarianConfig, marian.MarianAttention


class MarianEncoderLayer(Layer, marian.MarianEncoderLayer):
    family = like_bart(marian.MarianEncoderLayer, *_PARTS, norm_first=False)


class MarianDecoderLayer(Layer, marian.MarianDecoderLayer):
    family = like_bart(marian.MarianDecoderLayer, *_PARTS, norm_first=False, is_decoder=True)
