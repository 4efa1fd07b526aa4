"""The classes that `convert` gives to BERT, RoBERTa, DistilBERT and ViT.

They keep transformers' names, by which FSDP's and Accelerate's settings find the layers.
"""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.models.bert import modeling_bert as bert
from transformers.models.distilbert import modeling_distilbert as distilbert
from transformers.models.roberta import modeling_roberta as roberta
from transformers.models.vit import modeling_vit as vit

from .._fusion import forwards
from .anatomy import Anatomy
from .layer import Layer, run_together


def _like_bert(*classes: type[nn.Module]) -> Anatomy:
    containers = ("attention", "attention.self", "attention.output", "intermediate", "output")
    return Anatomy(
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


class _Layer(Layer):
    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        forward = super().forward
        arguments = {**kwargs, "past_key_values": args[2]} if len(args) > 2 else kwargs
        return self._run(
            hidden_states,
            attention_mask,
            arguments,
            lambda x: forward(x, attention_mask, *args, **kwargs),
        )


class _Encoder(nn.Module):
    _output: Any = BaseModelOutputWithPastAndCrossAttentions

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        layers: Any = self.layer
        if not args:
            output = run_together(layers, _PLAIN_LAYERS, hidden_states, attention_mask, kwargs)
            if output is not None:
                return self._output(last_hidden_state=output)
        return super().forward(hidden_states, attention_mask, *args, **kwargs)


class BertLayer(_Layer, bert.BertLayer):
    anatomy = _like_bert(
        bert.BertAttention,
        bert.BertSelfAttention,
        bert.BertSelfOutput,
        bert.BertIntermediate,
        bert.BertOutput,
    )


class RobertaLayer(_Layer, roberta.RobertaLayer):
    anatomy = _like_bert(
        roberta.RobertaAttention,
        roberta.RobertaSelfAttention,
        roberta.RobertaSelfOutput,
        roberta.RobertaIntermediate,
        roberta.RobertaOutput,
    )


class TransformerBlock(_Layer, distilbert.TransformerBlock):
    anatomy = Anatomy(
        containers={"attention": distilbert.DistilBertSelfAttention, "ffn": distilbert.FFN},
        attention="attention",
        linears=(
            "attention.q_lin",
            "attention.k_lin",
            "attention.v_lin",
            "attention.out_lin",
            "ffn.lin1",
            "ffn.lin2",
        ),
        activation="ffn.activation",
        norms=("sa_layer_norm", "output_layer_norm"),
        dropouts=("attention.dropout", None, "ffn.dropout"),
    )


class ViTLayer(_Layer, vit.ViTLayer):
    anatomy = Anatomy(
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


class BertEncoder(_Encoder, bert.BertEncoder):
    pass


class RobertaEncoder(_Encoder, roberta.RobertaEncoder):
    pass


class Transformer(_Encoder, distilbert.Transformer):
    _output = BaseModelOutput


_PLAIN_LAYERS = forwards(BertLayer, RobertaLayer, TransformerBlock, ViTLayer)
REPLACEMENTS: dict[type, type] = {
    cls.__bases__[1]: cls for cls in (*_PLAIN_LAYERS, BertEncoder, RobertaEncoder, Transformer)
}
