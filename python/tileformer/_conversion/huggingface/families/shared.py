"""Tables that several families share."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..family import Attends, Family, Feeds, Join, paths

_Module = type[nn.Module]
_Config = type[PreTrainedConfig]
QKV = "q_proj", "k_proj", "v_proj"


def sized(config: _Config) -> Callable[[int, int, int], PreTrainedConfig]:
    """For a config that has the usual names."""
    return lambda width, heads, hidden: config(
        hidden_size=width, num_attention_heads=heads, intermediate_size=hidden
    )


def like_bert(layer: _Module, config: _Config, *classes: _Module) -> Family:
    containers = ("attention", "attention.self", "attention.output", "intermediate", "output")
    return Family(
        layer,
        sized(config),
        dict(zip(containers, classes, strict=True)),
        [
            Attends(
                "attention.self",
                paths("attention.self", "query", "key", "value"),
                "attention.output.dense",
                "attention.self.dropout.p",
                Join("attention.output.LayerNorm", "attention.output.dropout"),
            ),
            BERT_FEEDS,
        ],
    )


BERT_FEEDS = Feeds(
    "intermediate.dense",
    "intermediate.intermediate_act_fn",
    "output.dense",
    Join("output.LayerNorm", "output.dropout"),
)


def like_vit(layer: _Module, config: _Config, attention: _Module, mlp: _Module) -> Family:
    return Family(
        layer,
        sized(config),
        {"attention": attention, "mlp": mlp},
        [
            Attends(
                "attention",
                paths("attention", *QKV),
                "attention.o_proj",
                "attention.attention_dropout",
                Join("layernorm_before", "dropout"),
            ),
            Feeds("mlp.fc1", "mlp.activation_fn", "mlp.fc2", Join("layernorm_after", "dropout")),
        ],
        norm_first=True,
    )


def like_clip(layer: _Module, config: _Config, attention: _Module, mlp: _Module) -> Family:
    return Family(
        layer,
        sized(config),
        {"self_attn": attention, "mlp": mlp},
        [
            Attends(
                "self_attn",
                paths("self_attn", *QKV),
                "self_attn.out_proj",
                "self_attn.dropout",
                Join("layer_norm1"),
                scale="scale",
            ),
            Feeds("mlp.fc1", "mlp.activation_fn", "mlp.fc2", Join("layer_norm2")),
        ],
        norm_first=True,
    )


def like_bart(
    layer: _Module, config: Any, attention: _Module, *, norm_first: bool, is_decoder: bool = False
) -> Family:
    def tiny_config(width: int, heads: int, hidden: int) -> PreTrainedConfig:
        return config(
            d_model=width,
            encoder_attention_heads=heads,
            decoder_attention_heads=heads,
            encoder_ffn_dim=hidden,
            decoder_ffn_dim=hidden,
        )

    def attends(name: str) -> Attends:
        join, cross = Join(f"{name}_layer_norm", "dropout"), name == "encoder_attn"
        last, rate = paths(name, "out_proj", "dropout")
        return Attends(name, paths(name, *QKV), last, rate, join, cross=cross)

    names = ["self_attn", "encoder_attn"] if is_decoder else ["self_attn"]
    join = Join("final_layer_norm", "dropout")
    return Family(
        layer,
        tiny_config,
        dict.fromkeys(names, attention),
        [*map(attends, names), Feeds("fc1", "activation_fn", "fc2", join, "activation_dropout")],
        norm_first=norm_first,
        is_decoder=is_decoder,
        clamps_float16=not is_decoder,
    )
