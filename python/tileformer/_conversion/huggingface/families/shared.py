"""Tables that several families share."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from ..family import Attends, Experts, Family, Feeds, Join, paths
from ..norm import RMSNorm

_Module = type[nn.Module]
_Config = type[PreTrainedConfig]
QKV = "q_proj", "k_proj", "v_proj"


def sized(config: _Config, **others: Any) -> Callable[[int, int, int], PreTrainedConfig]:
    """For a config that has the usual names."""
    return lambda width, heads, hidden: config(
        hidden_size=width, num_attention_heads=heads, intermediate_size=hidden, **others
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
    ("intermediate.dense",),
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
            Feeds(("mlp.fc1",), "mlp.activation_fn", "mlp.fc2", Join("layernorm_after", "dropout")),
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
            Feeds(("mlp.fc1",), "mlp.activation_fn", "mlp.fc2", Join("layer_norm2")),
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
        [*map(attends, names), Feeds(("fc1",), "activation_fn", "fc2", join, "activation_dropout")],
        norm_first=norm_first,
        is_decoder=is_decoder,
        clamps_float16=not is_decoder,
    )


LLAMA_ATTENDS = Attends(
    "self_attn",
    paths("self_attn", *QKV),
    "self_attn.o_proj",
    "self_attn.attention_dropout",
    Join("input_layernorm"),
    own_widths=True,
    rotates="whole",
)
LLAMA_FEEDS = Feeds(
    paths("mlp", "gate_proj", "up_proj"),
    "mlp.act_fn",
    "mlp.down_proj",
    Join("post_attention_layernorm"),
    gated=True,
)
HEAD_NORMS = paths("self_attn", "q_norm", "k_norm")
GEMMA_ATTENDS = LLAMA_ATTENDS._replace(
    join=Join("input_layernorm", output_norm="post_attention_layernorm")
)
GEMMA_FEEDS = LLAMA_FEEDS._replace(
    join=Join("pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")
)
# With these the probe sees fewer key heads, a head size of its own, and eps. It also sees a window
# or a cap that a layer applies though neither its mask nor its table has one.
_TINY_LLAMA: dict[str, Any] = {
    **{"num_hidden_layers": 1, "head_dim": 6, "rms_norm_eps": 0.1, "attn_logit_softcapping": 2.0},
    **{"sliding_window": 2, "use_sliding_window": True, "max_window_layers": 0},
    **{"attention_bias": True, "mlp_bias": True},
}


def like_llama(
    layer: _Module,
    config: Any,
    norm: type[RMSNorm],
    attention: _Module,
    mlp: _Module | None,  # None for a mixture of experts
    attends: Attends = LLAMA_ATTENDS,
    feeds: Feeds = LLAMA_FEEDS,
) -> Family:
    def tiny_config(width: int, heads: int, hidden: int) -> PreTrainedConfig:
        counts = {"num_attention_heads": 2 * heads, "num_key_value_heads": heads}
        return config(hidden_size=width, intermediate_size=hidden, **counts, **_TINY_LLAMA)

    return Family(
        layer,
        tiny_config,
        {"self_attn": attention, "mlp": mlp} if mlp else {"self_attn": attention},
        [attends, feeds] if mlp else [attends],
        norm_first=True,
        rms_norm=norm,
        experts=None if mlp else Experts(feeds.join.norm, "mlp"),
        functions=["apply_rotary_pos_emb", "rotate_half", "repeat_kv"],
        is_decoder=True,
    )
