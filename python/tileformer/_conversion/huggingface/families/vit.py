"""ViT, whose model loops over the layers itself."""

from transformers.models.vit import modeling_vit as vit

from ..layer import Layer
from ..reader import Family


class ViTLayer(Layer, vit.ViTLayer):
    family = Family(
        vit.ViTLayer,
        lambda width, heads, hidden: vit.ViTConfig(
            hidden_size=width, num_attention_heads=heads, intermediate_size=hidden
        ),
        containers={"attention": vit.ViTAttention, "mlp": vit.ViTMLP},
        attention="attention",
        linears=(
            "attention.q_proj",
            "attention.k_proj",
            "attention.v_proj",
            "attention.o_proj",
            "mlp.fc1",
            "mlp.fc2",
        ),
        activation="mlp.activation_fn",
        norms=("layernorm_before", "layernorm_after"),
        dropouts=(None, "dropout", "dropout"),
        norm_first=True,
    )
