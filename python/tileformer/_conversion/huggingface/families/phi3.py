"""Phi-3, which joins its weights, and may rotate only a part of each head."""

from transformers.models.phi3 import modeling_phi3 as phi3

from ..family import Join
from ..layer import Layer
from ..norm import RMSNorm
from ..rotary import rotary_class
from .shared import LLAMA_ATTENDS, LLAMA_FEEDS, like_llama

_ATTENDS = LLAMA_ATTENDS._replace(
    first=("self_attn.qkv_proj",),
    join=Join("input_layernorm", "resid_attn_dropout"),
    rotates="part",
)
_FEEDS = LLAMA_FEEDS._replace(
    first=("mlp.gate_up_proj",),
    activation="mlp.activation_fn",
    join=Join("post_attention_layernorm", "resid_mlp_dropout"),
)

Phi3RotaryEmbedding = rotary_class(phi3, "Phi3RotaryEmbedding", __name__)


class Phi3RMSNorm(RMSNorm, phi3.Phi3RMSNorm):
    pass


class Phi3DecoderLayer(Layer, phi3.Phi3DecoderLayer):
    family = like_llama(
        phi3.Phi3DecoderLayer,
        phi3.Phi3Config,
        Phi3RMSNorm,
        phi3.Phi3Attention,
        phi3.Phi3MLP,
        _ATTENDS,
        _FEEDS,
    )
