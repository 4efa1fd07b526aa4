"""BERT."""

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.bert import modeling_bert as bert

from ..encoder import Encoder
from ..layer import ChunkedLayer
from .shared import like_bert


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


class BertEncoder(Encoder, bert.BertEncoder, layer=BertLayer, output=Output):
    pass
