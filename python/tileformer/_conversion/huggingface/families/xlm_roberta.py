"""XLM-RoBERTa."""

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.xlm_roberta import modeling_xlm_roberta as xlm_roberta

from ..encoder import Encoder
from ..layer import ChunkedLayer
from .shared import like_bert


class XLMRobertaLayer(ChunkedLayer, xlm_roberta.XLMRobertaLayer):
    family = like_bert(
        xlm_roberta.XLMRobertaLayer,
        xlm_roberta.XLMRobertaConfig,
        xlm_roberta.XLMRobertaAttention,
        xlm_roberta.XLMRobertaSelfAttention,
        xlm_roberta.XLMRobertaSelfOutput,
        xlm_roberta.XLMRobertaIntermediate,
        xlm_roberta.XLMRobertaOutput,
    )


class XLMRobertaEncoder(
    Encoder, xlm_roberta.XLMRobertaEncoder, layer=XLMRobertaLayer, output=Output
):
    pass
