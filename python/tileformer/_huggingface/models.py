"""The classes that `convert` gives to BERT, RoBERTa, DistilBERT and ViT.

They keep transformers' names, by which FSDP's and Accelerate's settings find the layers.
"""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPastAndCrossAttentions
from transformers.models.bert import modeling_bert as bert
from transformers.models.distilbert import modeling_distilbert as distilbert
from transformers.models.roberta import modeling_roberta as roberta
from transformers.models.vit import modeling_vit as vit

from .._patches import forwards, unpatched
from .anatomy import Anatomy
from .layer import Layer, run_together


def _like_bert(layer: type[nn.Module], *classes: type[nn.Module]) -> Anatomy:
    containers = ("attention", "attention.self", "attention.output", "intermediate", "output")
    return Anatomy(
        layer,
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
        if not isinstance(self, _Layer):  # reverted, under a wrapper that still holds this method
            return type(self).forward(self, hidden_states, attention_mask, *args, **kwargs)
        forward = super().forward
        # BERT's further positions are the encoder's states, their mask, and the cache.
        has_cache = len(args) > 2 and args[2] is not None
        arguments = {**kwargs, "cache": args[2]} if has_cache else kwargs
        return self._run(
            hidden_states,
            attention_mask,
            arguments,
            lambda x: forward(x, attention_mask, *args, **kwargs),
        )


class _Encoder(nn.Module):
    _output: Any = BaseModelOutputWithPastAndCrossAttentions
    _stock: ClassVar[tuple[type[nn.Module], Any]]  # the class, and its unpatched forward

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(self, _Encoder):  # likewise
            return type(self).forward(self, hidden_states, attention_mask, *args, **kwargs)
        layers: Any = self.layer
        stock, stock_forward = self._stock
        if not args and stock.forward is stock_forward:
            output = run_together(layers, _PLAIN_LAYERS, hidden_states, attention_mask, kwargs)
            if output is not None:
                return self._output(last_hidden_state=output)
        return super().forward(hidden_states, attention_mask, *args, **kwargs)


class BertLayer(_Layer, bert.BertLayer):
    anatomy = _like_bert(
        bert.BertLayer,
        bert.BertAttention,
        bert.BertSelfAttention,
        bert.BertSelfOutput,
        bert.BertIntermediate,
        bert.BertOutput,
    )


class RobertaLayer(_Layer, roberta.RobertaLayer):
    anatomy = _like_bert(
        roberta.RobertaLayer,
        roberta.RobertaAttention,
        roberta.RobertaSelfAttention,
        roberta.RobertaSelfOutput,
        roberta.RobertaIntermediate,
        roberta.RobertaOutput,
    )


class TransformerBlock(_Layer, distilbert.TransformerBlock):
    anatomy = Anatomy(
        distilbert.TransformerBlock,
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
        vit.ViTLayer,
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
    _stock = bert.BertEncoder, unpatched(bert.BertEncoder.forward)


class RobertaEncoder(_Encoder, roberta.RobertaEncoder):
    _stock = roberta.RobertaEncoder, unpatched(roberta.RobertaEncoder.forward)


class Transformer(_Encoder, distilbert.Transformer):
    _output = BaseModelOutput
    _stock = distilbert.Transformer, unpatched(distilbert.Transformer.forward)


_PLAIN_LAYERS = forwards(BertLayer, RobertaLayer, TransformerBlock, ViTLayer)
REPLACEMENTS: dict[type, type] = {
    cls.__bases__[1]: cls for cls in (*_PLAIN_LAYERS, BertEncoder, RobertaEncoder, Transformer)
}
