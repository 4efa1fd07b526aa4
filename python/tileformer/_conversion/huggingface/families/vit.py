"""ViT, whose model loops over the layers itself."""

from transformers.models.vit import modeling_vit as vit

from ..layer import Layer
from .shared import like_vit


class ViTLayer(Layer, vit.ViTLayer):
    family = like_vit(vit.ViTLayer, vit.ViTConfig, vit.ViTAttention, vit.ViTMLP)
