"""wav2vec 2.0, with its norms after or before."""

from torch import nn
from transformers.models.wav2vec2 import modeling_wav2vec2 as wav2vec2

from ..family import Attends, Family, Feeds, Join, paths
from ..layer import Layer
from .shared import QKV, sized


def _family(layer: type[nn.Module], *, norm_first: bool) -> Family:
    return Family(
        layer,
        sized(wav2vec2.Wav2Vec2Config),
        {"attention": wav2vec2.Wav2Vec2Attention, "feed_forward": wav2vec2.Wav2Vec2FeedForward},
        [
            Attends(
                "attention",
                paths("attention", *QKV),
                "attention.out_proj",
                "attention.dropout",
                Join("layer_norm", "dropout"),
            ),
            Feeds(
                ("feed_forward.intermediate_dense",),
                "feed_forward.intermediate_act_fn",
                "feed_forward.output_dense",
                Join("final_layer_norm", "feed_forward.output_dropout"),
                "feed_forward.intermediate_dropout",
            ),
        ],
        norm_first=norm_first,
        absent=["adapter_layer"],
    )


class Wav2Vec2EncoderLayer(Layer, wav2vec2.Wav2Vec2EncoderLayer):
    family = _family(wav2vec2.Wav2Vec2EncoderLayer, norm_first=False)


class Wav2Vec2EncoderLayerStableLayerNorm(Layer, wav2vec2.Wav2Vec2EncoderLayerStableLayerNorm):
    family = _family(wav2vec2.Wav2Vec2EncoderLayerStableLayerNorm, norm_first=True)
