"""CLIP, whose text and vision towers have the same layers."""

from transformers.modeling_outputs import BaseModelOutput
from transformers.models.clip import modeling_clip as clip

from ..encoder import Encoder
from ..layer import Layer
from .shared import like_clip


class CLIPEncoderLayer(Layer, clip.CLIPEncoderLayer):
    family = like_clip(
        clip.CLIPEncoderLayer, clip.CLIPVisionConfig, clip.CLIPAttention, clip.CLIPMLP
    )


class CLIPEncoder(
    Encoder, clip.CLIPEncoder, layer=CLIPEncoderLayer, output=BaseModelOutput, held_in="layers"
):
    pass
