"""ELECTRA."""

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.electra import modeling_electra as electra

from ..encoder import Encoder
from ..layer import ChunkedLayer
from .shared import like_bert


class ElectraLayer(ChunkedLayer, electra.ElectraLayer):
    family = like_bert(
        electra.ElectraLayer,
        electra.ElectraConfig,
        electra.ElectraAttention,
        electra.ElectraSelfAttention,
        electra.ElectraSelfOutput,
        electra.ElectraIntermediate,
        electra.ElectraOutput,
    )


class ElectraEncoder(Encoder, electra.ElectraEncoder, layer=ElectraLayer, output=Output):
    pass
