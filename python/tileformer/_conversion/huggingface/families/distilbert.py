"""DistilBERT."""

from transformers.modeling_outputs import BaseModelOutput
from transformers.models.distilbert import modeling_distilbert as distilbert

from ..encoder import Encoder
from ..family import Attends, Family, Feeds, Join, paths
from ..layer import Layer


class TransformerBlock(Layer, distilbert.TransformerBlock):
    family = Family(
        distilbert.TransformerBlock,
        lambda width, heads, hidden: distilbert.DistilBertConfig(
            dim=width, n_heads=heads, hidden_dim=hidden
        ),
        {"attention": distilbert.DistilBertSelfAttention, "ffn": distilbert.FFN},
        [
            Attends(
                "attention",
                paths("attention", "q_lin", "k_lin", "v_lin"),
                "attention.out_lin",
                "attention.dropout.p",
                Join("sa_layer_norm"),
            ),
            Feeds(
                ("ffn.lin1",),
                "ffn.activation",
                "ffn.lin2",
                Join("output_layer_norm", "ffn.dropout"),
            ),
        ],
    )


class Transformer(Encoder, distilbert.Transformer, layer=TransformerBlock, output=BaseModelOutput):
    pass
