"""DistilBERT."""

from transformers.modeling_outputs import BaseModelOutput
from transformers.models.distilbert import modeling_distilbert as distilbert

from ...._dispatch.patches import forwards
from ..layer import Encoder, Layer
from ..reader import Family


class TransformerBlock(Layer, distilbert.TransformerBlock):
    family = Family(
        distilbert.TransformerBlock,
        lambda width, heads, hidden: distilbert.DistilBertConfig(
            dim=width, n_heads=heads, hidden_dim=hidden
        ),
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


class Transformer(Encoder, distilbert.Transformer):
    _layers = forwards(TransformerBlock)
    _stock = forwards(distilbert.Transformer)
    _output = BaseModelOutput
