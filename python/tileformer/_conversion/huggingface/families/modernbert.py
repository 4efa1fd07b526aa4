"""ModernBERT. Each layer's mask says whether it attends globally or in a window."""

from transformers.models.modernbert import modeling_modernbert as modernbert

from ..family import Attends, Family, Feeds, Join
from ..layer import Layer
from ..rotary import rotary_class
from .shared import sized

_TINY = {
    **{"num_hidden_layers": 2, "local_attention": 2, "norm_eps": 0.1, "attention_dropout": 0.5},
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), True),
}

ModernBertRotaryEmbedding = rotary_class(modernbert, "ModernBertRotaryEmbedding", __name__)


class ModernBertEncoderLayer(Layer, modernbert.ModernBertEncoderLayer):
    family = Family(
        modernbert.ModernBertEncoderLayer,
        sized(modernbert.ModernBertConfig, **_TINY),
        {"attn": modernbert.ModernBertAttention, "mlp": modernbert.ModernBertMLP},
        [
            Attends(
                "attn",
                ("attn.Wqkv",),
                "attn.Wo",
                "attn.attention_dropout",
                Join("attn_norm", "attn.out_drop"),
                scale=None,
                rotates="whole",
            ),
            Feeds(("mlp.Wi",), "mlp.act", "mlp.Wo", Join("mlp_norm"), "mlp.drop", gated=True),
        ],
        norm_first=True,
        may_be_identity=["attn_norm", "attn.out_drop"],
        functions=["apply_rotary_pos_emb", "rotate_half"],
        probed=[{"layer_idx": 0}, {"layer_idx": 1}],  # the first has no norm, the second a window
    )
