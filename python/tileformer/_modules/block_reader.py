"""Describing a `TransformerBlock`."""

from typing import Any

from torch import nn

from .._blocks.description import Attention, Block, Description, FeedForward, Norm, Projection
from .._dispatch.children import DROPOUTS, PlainClasses, difference, recognise
from .._dispatch.patches import forwards
from .._dispatch.projections import read_linears
from .._dispatch.reading import at_path, norm, rate
from .._ops.norm import DEFAULT_RMS_EPS
from .._runtime.tracing import as_constant
from .block_parts import BlockAttention, BlockFeedForward
from .norm import RMSNorm
from .reader import NORMS

_NORMS = NORMS | forwards(RMSNorm, nn.RMSNorm)
_ATTENDS = {"self_attn": forwards(BlockAttention), "resid_attn_dropout": DROPOUTS}
_FEEDS = {"mlp": forwards(BlockFeedForward), "resid_mlp_dropout": DROPOUTS}


def describe_block(block: Any, rotates: bool = False) -> Description | str:
    return _why_called(block, _ATTENDS | _FEEDS) or _describe(
        block,
        ("input_layernorm", _attention(block, rotates), block.resid_attn_dropout),
        ("post_attention_layernorm", _feed_forward(block), block.resid_mlp_dropout),
    )


def describe_feed_forward(block: Any) -> Description | str:
    """That block alone."""
    return _why_called(block, _FEEDS) or _describe(
        block, ("post_attention_layernorm", _feed_forward(block), block.resid_mlp_dropout)
    )


def _why_called(block: nn.Module, children: dict[str, PlainClasses]) -> str | None:
    for name, classes in children.items():
        if change := difference(at_path(block, name), classes):
            return f"{name} {change}"
    return None


def _describe(
    block: Any, *rows: tuple[str, Attention | FeedForward | str, nn.Dropout]
) -> Description | str:
    blocks = []
    for norm_name, branch, dropout in rows:
        before = _norm(block, norm_name, block.d_model)
        if isinstance(before, str):
            return before
        if isinstance(branch, str):
            return branch
        blocks.append(Block(before, branch, rate(dropout)))
    return Description(tuple(blocks), True, True, bool(block.save_memory))


def describe_rotating_block(block: Any) -> Description | str:
    """A reader of its own, since it is the call that brings a rotation or not."""
    return describe_block(block, rotates=True)


def _norm(block: nn.Module, path: str, size: int) -> Norm | str:
    module = at_path(block, path)
    if change := difference(module, _NORMS):
        return f"{path} {change}"
    if tuple(module.normalized_shape) != (size,):
        return f"{path} does not normalise over {size} features"
    if isinstance(module, nn.LayerNorm):
        return norm(block, path)
    eps = DEFAULT_RMS_EPS if module.eps is None else module.eps
    return Norm(None if module.weight is None else f"{path}.weight", None, as_constant(eps), "rms")


def _outputs(block: nn.Module, projection: Projection) -> list[int]:
    return [int(at_path(block, name).size(0)) for name in projection.weights]


def _attention(block: Any, rotates: bool) -> Attention | str:
    attention = block.self_attn
    first = read_linears(block, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    last = read_linears(block, "self_attn.o_proj")
    if isinstance(first, str):
        return first
    if isinstance(last, str):
        return last
    size, (queries, keys, values) = int(attention.head_dim), _outputs(block, first)
    if not keys or keys != values or keys % size or queries % keys:
        return "self_attn's projections do not give whole groups of heads"
    head_norms = []
    if attention.q_norm is not None or attention.k_norm is not None:
        for path in ("self_attn.q_norm", "self_attn.k_norm"):
            head_norm = _norm(block, path, size)
            if isinstance(head_norm, str):
                return head_norm
            head_norms.append(head_norm)
        if head_norms[0].kind != head_norms[1].kind:
            return "self_attn's q_norm and k_norm are of different kinds"
    return Attention(
        first,
        queries // size,
        as_constant(attention.dropout_rate()),
        last,
        head_norms=tuple(head_norms),
        key_heads=None if keys == queries else keys // size,
        head_size=None if queries == block.d_model else size,
        rotates=rotates,
        window=attention.reach(),
    )


def _feed_forward(block: Any) -> FeedForward | str:
    gated = block.mlp.gate_proj is not None
    first = read_linears(block, *(["mlp.gate_proj"] if gated else []), "mlp.up_proj")
    last = read_linears(block, "mlp.down_proj")
    if isinstance(first, str):
        return first
    if isinstance(last, str):
        return last
    widths = _outputs(block, first)
    if widths[0] != widths[-1]:
        return "mlp's gate_proj and up_proj have different widths"
    activation = recognise(block.mlp.act_fn)
    if activation is None:
        return "the activation is hooked or not recognised"
    return FeedForward(first, activation, 0.0, last, gated)
