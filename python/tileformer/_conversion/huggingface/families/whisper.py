"""Whisper."""

from transformers.models.whisper import modeling_whisper as whisper

from ..layer import Layer
from .shared import like_bart

_PARTS = whisper.WhisperConfig, whisper.WhisperAttention


class WhisperEncoderLayer(Layer, whisper.WhisperEncoderLayer):
    family = like_bart(whisper.WhisperEncoderLayer, *_PARTS, norm_first=True)


class WhisperDecoderLayer(Layer, whisper.WhisperDecoderLayer):
    family = like_bart(whisper.WhisperDecoderLayer, *_PARTS, norm_first=True, is_decoder=True)
