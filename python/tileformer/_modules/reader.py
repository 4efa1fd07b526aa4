"""Describing a `torch.nn.TransformerEncoderLayer` or `TransformerDecoderLayer`."""

from typing import Any, NamedTuple

from torch import nn

from .._blocks.description import Attention, Block, Description, FeedForward
from .._dispatch.children import DROPOUTS, LINEARS, difference, recognise, watched_everywhere
from .._dispatch.interception import (
    DECODER_LAYER_FORWARD,
    ENCODER_LAYER_FORWARD,
    Watched,
    any_mode,
    replaced,
)
from .._dispatch.patches import forwards, unpatched
from .._dispatch.projections import projection, read_linears
from .._dispatch.reading import norm, rate
from .._runtime.internals import member
from .._runtime.tracing import as_constant
from .attention import MultiheadAttention
from .norm import LayerNorm

NORMS = forwards(LayerNorm, nn.LayerNorm)
ATTENTIONS = forwards(MultiheadAttention, nn.MultiheadAttention)
_ATTENTION_OF = {"_sa_block": "self_attn", "_mha_block": "multihead_attn"}


class _Kind(NamedTuple):
    forward: Watched
    # The method of each block, in order. The first has `norm1` and `dropout1`, and so on.
    blocks: dict[str, Any]


def _kind(cls: type[nn.Module], forward: Watched, *blocks: str) -> _Kind:
    return _Kind(forward, {name: unpatched(getattr(cls, name)) for name in blocks})


_ENCODER = _kind(nn.TransformerEncoderLayer, ENCODER_LAYER_FORWARD, "_sa_block", "_ff_block")
_DECODER = _kind(
    nn.TransformerDecoderLayer, DECODER_LAYER_FORWARD, "_sa_block", "_mha_block", "_ff_block"
)


def describe(layer: Any) -> Description | str:
    kind = _kind_of(layer)
    patch = replaced(kind.forward)
    if patch is not None:
        return patch
    for method in kind.blocks:
        if is_overridden(layer, method):
            return f"{method} is overridden"
    blocks = []
    for number, method in enumerate(kind.blocks, 1):
        block = _block(layer, method, f"norm{number}", f"dropout{number}")
        if isinstance(block, str):
            return block
        blocks.append(block)
    flags = layer.norm_first, layer.self_attn.batch_first, getattr(layer, "save_memory", False)
    return Description(tuple(blocks), *(bool(flag) for flag in flags))


def describe_feed_forward(layer: Any) -> Description | str:
    """That block alone."""
    kind = _kind_of(layer)
    if patch := replaced(kind.forward):
        return patch
    if is_overridden(layer, "_ff_block"):
        return "_ff_block is overridden"
    if not isinstance(layer.self_attn, nn.MultiheadAttention):
        return "self_attn does not give the width"
    block = _block(layer, "_ff_block", last_norm(layer), f"dropout{len(kind.blocks)}")
    if isinstance(block, str):
        return block
    return Description((block,), bool(layer.norm_first), True, bool(layer.save_memory))


def last_norm(layer: nn.Module) -> str:
    return f"norm{len(_kind_of(layer).blocks)}"


def shows_attention_arguments(layer: nn.Module) -> bool:
    """Whether code of the user's stands between a layer's forward and self-attention's kernels."""
    return bool(
        watched_everywhere()
        or any_mode()
        or replaced(_kind_of(layer).forward)
        or is_overridden(layer, "_sa_block")
        or difference(member(layer, "self_attn"), ATTENTIONS)
    )


def is_overridden(layer: nn.Module, block: str) -> bool:
    own = _kind_of(layer).blocks[block]
    return block in layer.__dict__ or getattr(type(layer), block) is not own


def _kind_of(layer: nn.Module) -> _Kind:
    return _DECODER if isinstance(layer, nn.TransformerDecoderLayer) else _ENCODER


def _block(layer: Any, method: str, norm_name: str, dropout_name: str) -> Block | str:
    is_attention = method in _ATTENTION_OF
    branch = _attention(layer, _ATTENTION_OF[method]) if is_attention else _feed_forward(layer)
    if isinstance(branch, str):
        return branch
    for name, plain_classes in ((norm_name, NORMS), (dropout_name, DROPOUTS)):
        change = difference(member(layer, name), plain_classes)
        if change is not None:
            return f"{name} {change}"
    if tuple(member(layer, norm_name).normalized_shape) != (layer.self_attn.embed_dim,):
        return f"{norm_name} does not normalise over the width"
    return Block(norm(layer, norm_name), branch, rate(member(layer, dropout_name)))


def _attention(layer: Any, name: str) -> Attention | str:
    attention = member(layer, name)
    change = difference(attention, ATTENTIONS)
    if change is not None:
        return f"{name} {change}"
    if type(member(attention, "out_proj")) not in LINEARS:
        return f"{name}.out_proj is replaced or parametrized"
    if attention.add_zero_attn or attention.bias_k is not None or not attention._qkv_same_embed_dim:
        return f"{name} has kdim, vdim, add_bias_kv or add_zero_attn"
    first = layer.self_attn
    if (attention.embed_dim, attention.batch_first) != (first.embed_dim, first.batch_first):
        return f"{name} has another width or layout than self_attn"
    return Attention(
        projection(layer, f"{name}.in_proj_"),
        int(attention.num_heads),
        as_constant(attention.dropout) if attention.training else 0.0,
        projection(layer, f"{name}.out_proj."),
        cross=name != "self_attn",
    )


def _feed_forward(layer: Any) -> FeedForward | str:
    first, last = read_linears(layer, "linear1"), read_linears(layer, "linear2")
    if isinstance(first, str):
        return first
    if isinstance(last, str):
        return last
    change = difference(member(layer, "dropout"), DROPOUTS)
    if change is not None:
        return f"dropout {change}"
    activation = recognise(layer.activation)
    if activation is None:
        return "the activation is hooked or not recognised"
    return FeedForward(first, activation, rate(layer.dropout), last)
