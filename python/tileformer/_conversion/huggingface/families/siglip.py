"""SigLIP, whose text and vision towers have the same layers."""

from transformers.modeling_outputs import BaseModelOutput
from transformers.models.siglip import modeling_siglip as siglip

from ..encoder import Encoder
from ..layer import Layer
from .shared import like_clip


class SiglipEncoderLayer(Layer, siglip.SiglipEncoderLayer):
    family = like_clip(
        siglip.SiglipEncoderLayer,
        siglip.SiglipVisionConfig,
        siglip.SiglipAttention,
        siglip.SiglipMLP,
    )


class SiglipEncoder(
    Encoder,
    siglip.SiglipEncoder,
    layer=SiglipEncoderLayer,
    output=BaseModelOutput,
    held_in="layers",
):
    pass
