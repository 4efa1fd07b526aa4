"""RoBERTa."""

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.roberta import modeling_roberta as roberta

from ..encoder import Encoder
from ..layer import ChunkedLayer
from .shared import like_bert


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


class RobertaEncoder(Encoder, roberta.RobertaEncoder, layer=RobertaLayer, output=Output):
    pass
