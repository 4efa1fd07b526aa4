"""CamemBERT."""

from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions as Output
from transformers.models.camembert import modeling_camembert as camembert

from ..encoder import Encoder
from ..layer import ChunkedLayer
from .shared import like_bert


class CamembertLayer(ChunkedLayer, camembert.CamembertLayer):
    family = like_bert(
        camembert.CamembertLayer,
        camembert.CamembertConfig,
        camembert.CamembertAttention,
        camembert.CamembertSelfAttention,
        camembert.CamembertSelfOutput,
        camembert.CamembertIntermediate,
        camembert.CamembertOutput,
    )


class CamembertEncoder(Encoder, camembert.CamembertEncoder, layer=CamembertLayer, output=Output):
    pass
