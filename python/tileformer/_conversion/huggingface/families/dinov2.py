"""DINOv2, whose children transformers has renamed since 5.17."""

from transformers.models.dinov2 import modeling_dinov2 as dinov2

from ..family import Attends, Family, Feeds, Join, paths
from ..layer import Layer
from .shared import QKV


def _join(number: int, rate: str | None = None) -> Join:
    return Join(f"norm{number}", rate, f"layer_scale{number}.lambda1", "drop_path.drop_prob")


def _family() -> Family:
    containers = {
        "attention": dinov2.Dinov2Attention,
        "mlp": dinov2.Dinov2MLP,
        "layer_scale1": dinov2.Dinov2LayerScale,
        "layer_scale2": dinov2.Dinov2LayerScale,
        "drop_path": dinov2.Dinov2DropPath,
    }
    if former := getattr(dinov2, "Dinov2SelfAttention", None):
        inner, output = paths("attention", "attention", "output")
        containers |= {inner: former, output: vars(dinov2)["Dinov2SelfOutput"]}
        first, join = paths(inner, "query", "key", "value"), _join(1, f"{output}.dropout")
        attends = Attends(inner, first, f"{output}.dense", f"{inner}.dropout_prob", join)
    else:
        last, rate = paths("attention", "o_proj", "attention_dropout")
        attends = Attends("attention", paths("attention", *QKV), last, rate, _join(1))
    activation = "mlp.activation" if former else "mlp.activation_fn"
    return Family(
        dinov2.Dinov2Layer,
        lambda width, heads, _: dinov2.Dinov2Config(hidden_size=width, num_attention_heads=heads),
        containers,
        [attends, Feeds(("mlp.fc1",), activation, "mlp.fc2", _join(2))],
        norm_first=True,
    )


class Dinov2Layer(Layer, dinov2.Dinov2Layer):
    family = _family()
