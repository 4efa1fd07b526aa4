"""RoBERTa."""

from transformers.models.roberta import modeling_roberta as roberta

from ...._dispatch.patches import forwards
from ..layer import ChunkedLayer, Encoder
from .bert import like_bert


class RobertaLayer(ChunkedLayer, roberta.RobertaLayer):
    family = like_bert(
        roberta.RobertaLayer,
        roberta.RobertaConfig,
        roberta.RobertaAttention,
        roberta.RobertaSelfAttention,
        roberta.RobertaSelfOutput,
        roberta.RobertaIntermediate,
        roberta.RobertaOutput,
    )


class RobertaEncoder(Encoder, roberta.RobertaEncoder):
    _layers = forwards(RobertaLayer)
    _stock = forwards(roberta.RobertaEncoder)
