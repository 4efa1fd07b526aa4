"""BERT."""

from torch import nn
from transformers import PreTrainedConfig
from transformers.models.bert import modeling_bert as bert

from ...._dispatch.patches import forwards
from ..layer import ChunkedLayer, Encoder
from ..reader import Family


def like_bert(
    layer: type[nn.Module], config: type[PreTrainedConfig], *classes: type[nn.Module]
) -> Family:
    containers = ("attention", "attention.self", "attention.output", "intermediate", "output")
    return Family(
        layer,
        lambda width, heads, hidden: config(
            hidden_size=width, num_attention_heads=heads, intermediate_size=hidden
        ),
        containers=dict(zip(containers, classes, strict=True)),
        attention="attention.self",
        linears=(
            "attention.self.query",
            "attention.self.key",
            "attention.self.value",
            "attention.output.dense",
            "intermediate.dense",
            "output.dense",
        ),
        activation="intermediate.intermediate_act_fn",
        norms=("attention.output.LayerNorm", "output.LayerNorm"),
        dropouts=("attention.self.dropout", "attention.output.dropout", "output.dropout"),
    )


class BertLayer(ChunkedLayer, bert.BertLayer):
    family = like_bert(
        bert.BertLayer,
        bert.BertConfig,
        bert.BertAttention,
        bert.BertSelfAttention,
        bert.BertSelfOutput,
        bert.BertIntermediate,
        bert.BertOutput,
    )


class BertEncoder(Encoder, bert.BertEncoder):
    _layers = forwards(BertLayer)
    _stock = forwards(bert.BertEncoder)
