"""DeiT, whose model loops over the layers itself."""

from transformers.models.deit import modeling_deit as deit

from ..layer import Layer
from .shared import like_vit


class DeiTLayer(Layer, deit.DeiTLayer):
    family = like_vit(deit.DeiTLayer, deit.DeiTConfig, deit.DeiTAttention, deit.DeiTMLP)
