"""Describing one of transformers' layers, from its family's table."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers import activations

from ..._blocks.description import Attention, Block, Description, FeedForward, Projection
from ..._dispatch.children import DROPOUTS, difference, recognise
from ..._dispatch.patches import forwards
from ..._dispatch.projections import read_linears
from ..._dispatch.reading import at_path, norm, rate
from ..._modules.reader import NORMS
from ..._runtime.tracing import as_constant
from .family import Attends, Family, Feeds

RECORDER = "output_capturing_hook"  # it stays once installed, and is idle unless outputs are asked
_ACTIVATIONS = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
    activations.SiLUActivation: "silu",
}
_ACTIVATION_MODULES = forwards(*_ACTIVATIONS)
_IDENTITY = forwards(nn.Identity)


def describe(layer: Any) -> Description | str:
    return describe_blocks(layer, layer.family, layer.family.blocks)


def describe_without_memory(layer: Any) -> Description | str:
    return describe_blocks(layer, layer.family, without_memory(layer.family))


def describe_feed_forward(layer: Any) -> Description | str:
    """That block alone, which can be fused though attention is not."""
    return describe_blocks(layer, layer.family, layer.family.blocks[-1:])


def without_memory(family: Family) -> list[Attends | Feeds]:
    return [row for row in family.blocks if not (isinstance(row, Attends) and row.cross)]


def head_size(attention: Any) -> int:
    return getattr(attention, "head_dim", None) or attention.attention_head_size


def describe_blocks(
    layer: nn.Module, family: Family, rows: Sequence[Attends | Feeds]
) -> Description | str:
    if "feed_forward_chunk" in layer.__dict__:
        return "feed_forward_chunk is overridden"
    for name, method in family.methods.items():
        if getattr(family.layer, name) is not method:
            return f"{name} is patched"
    for path in family.absent:
        if at_path(layer, path) is not None:
            return f"it has an {path}"
    blocks = []
    for row in rows:
        block = _why_called(layer, family, row) or _block(layer, family, row)
        if isinstance(block, str):
            return block
        blocks.append(block)
    save_memory = bool(getattr(layer, "save_memory", False))
    return Description(tuple(blocks), family.norm_first, True, save_memory)


def _why_called(layer: nn.Module, family: Family, row: Attends | Feeds) -> str | None:
    """Of the block's norm and dropouts, and of the containers that hold any of its parts."""
    parts = [path for path in (row.last, row.rate, *row.join) if path]
    parts += row.first if isinstance(row, Attends) else [row.first]
    called = {
        path: classes
        for path, classes in family.containers.items()
        if any(part.startswith(f"{path}.") for part in parts)
    }
    if row.join.drop_path:
        holder = row.join.drop_path.rpartition(".")[0]
        called[holder] = {**called[holder], **_IDENTITY}
    called[row.join.norm] = NORMS
    for path, classes in called.items():
        change = difference(at_path(layer, path), classes, RECORDER)
        if change is not None:
            return f"{path} {change}"
    for site in (row.rate, row.join.rate):
        if site and not isinstance(dropout := at_path(layer, site), (int, float)):
            change = difference(dropout, DROPOUTS)
            if change is not None:
                return f"{site} {change}"
    return None


def _block(layer: nn.Module, family: Family, row: Attends | Feeds) -> Block | str:
    first, last = (
        read_linears(layer, *paths, classes=family.linears, transposed=family.transposed)
        for paths in (row.first if isinstance(row, Attends) else [row.first], [row.last])
    )
    if isinstance(first, str):
        return first
    if isinstance(last, str):
        return last
    branch: Attention | FeedForward | str
    if isinstance(row, Attends):
        branch = _attention(layer, row, first, last)
    else:
        branch = _feed_forward(layer, row, first, last)
    if isinstance(branch, str):
        return branch
    join = row.join
    dropout, drop_path = _rate(layer, join.rate), _rate(layer, join.drop_path)
    return Block(norm(layer, join.norm), branch, dropout, join.scale, drop_path)


def _attention(
    layer: nn.Module, row: Attends, first: Projection, last: Projection
) -> Attention | str:
    module, width = at_path(layer, row.module), at_path(layer, row.join.norm).normalized_shape[-1]
    size, outputs = head_size(module), 3 * width // len(first.weights)
    shape = (width, outputs) if first.transposed else (outputs, width)
    if width % size or any(at_path(layer, name).shape != shape for name in first.weights):
        return "the heads do not add up to the width"
    if row.cross and module.is_causal:
        return "the cross-attention is causal"
    usual = size**-0.5
    scale = usual if row.scale is None else getattr(module, row.scale)
    if not isinstance(scale, (int, float)) or scale <= 0:
        return "the scores' scale is not a positive number"
    own_scale = None if scale == usual else as_constant(scale)
    return Attention(first, width // size, _rate(layer, row.rate), last, own_scale, row.cross)


def _feed_forward(
    layer: nn.Module, row: Feeds, first: Projection, last: Projection
) -> FeedForward | str:
    function = at_path(layer, row.activation)
    is_theirs = difference(function, _ACTIVATION_MODULES) is None
    activation = _ACTIVATIONS[type(function)] if is_theirs else recognise(function)
    if activation is None:
        return "the activation is hooked or not recognised"
    return FeedForward(first, activation, _rate(layer, row.rate), last)


def _rate(layer: nn.Module, path: str | None) -> float:
    found = at_path(layer, path) if path else None
    if path is None or not isinstance(found, (int, float)):
        return rate(found)
    holder = path.removesuffix(".p").rpartition(".")[0]
    return as_constant(found) if (at_path(layer, holder) if holder else layer).training else 0.0
