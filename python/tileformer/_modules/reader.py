"""Describing a `torch.nn.TransformerEncoderLayer`."""

from typing import Any

from torch import nn

from .._blocks.description import Attention, Block, Description, FeedForward
from .._dispatch.children import DROPOUTS, LINEARS, difference, recognise, watched_everywhere
from .._dispatch.interception import LAYER_FORWARD, any_mode, replaced
from .._dispatch.patches import forwards, unpatched
from .._dispatch.projections import projection
from .._dispatch.reading import norm, rate
from .._runtime.internals import member
from .._runtime.tracing import as_constant
from .attention import MultiheadAttention
from .norm import LayerNorm

NORMS = forwards(LayerNorm, nn.LayerNorm)
ATTENTIONS = forwards(MultiheadAttention, nn.MultiheadAttention)
_CHILDREN = {
    "self_attn": ATTENTIONS,
    **dict.fromkeys(("linear1", "linear2"), LINEARS),
    **dict.fromkeys(("norm1", "norm2"), NORMS),
    **dict.fromkeys(("dropout", "dropout1", "dropout2"), DROPOUTS),
}
_BLOCKS = {
    name: unpatched(getattr(nn.TransformerEncoderLayer, name))
    for name in ("_sa_block", "_ff_block")
}


def describe(layer: Any) -> Description | str:
    reason = _why_called(layer)
    if reason is not None:
        return reason
    activation = recognise(layer.activation)
    if activation is None:
        return "the activation is hooked or not recognised"
    self_attn = layer.self_attn
    attention = Attention(
        projection(layer, "self_attn.in_proj_"),
        int(self_attn.num_heads),
        as_constant(self_attn.dropout) if self_attn.training else 0.0,
        projection(layer, "self_attn.out_proj."),
    )
    feed_forward = FeedForward(
        projection(layer, "linear1."),
        activation,
        rate(layer.dropout),
        projection(layer, "linear2."),
    )
    blocks = (
        Block(norm(layer, "norm1"), attention, rate(layer.dropout1)),
        Block(norm(layer, "norm2"), feed_forward, rate(layer.dropout2)),
    )
    flags = layer.norm_first, self_attn.batch_first, getattr(layer, "save_memory", False)
    return Description(blocks, *(bool(flag) for flag in flags))


def shows_attention_arguments(layer: nn.Module) -> bool:
    """Whether code of the user's stands between a layer's forward and its attention's kernels."""
    return bool(
        watched_everywhere()
        or any_mode()
        or replaced(LAYER_FORWARD)
        or is_overridden(layer, "_sa_block")
        or difference(member(layer, "self_attn"), ATTENTIONS)
    )


def is_overridden(layer: nn.Module, block: str) -> bool:
    return block in layer.__dict__ or getattr(type(layer), block) is not _BLOCKS[block]


def _why_called(layer: Any) -> str | None:
    patch = replaced(LAYER_FORWARD)
    if patch is not None:
        return patch
    for name in _BLOCKS:
        if is_overridden(layer, name):
            return f"{name} is overridden"
    for name, plain_classes in _CHILDREN.items():
        change = difference(member(layer, name), plain_classes)
        if change is not None:
            return f"{name} {change}"

    attention = layer.self_attn
    if type(member(attention, "out_proj")) not in LINEARS:
        return "self_attn.out_proj is replaced or parametrized"
    if attention.add_zero_attn or attention.bias_k is not None or not attention._qkv_same_embed_dim:
        return "self_attn has kdim, vdim, add_bias_kv or add_zero_attn"
    for name in ("norm1", "norm2"):
        if tuple(member(layer, name).normalized_shape) != (attention.embed_dim,):
            return f"{name} does not normalise over the width"
    return None
