"""Describing timm's `vision_transformer.Block`."""

from typing import Any

from timm import layers
from timm.layers import activations
from timm.models import vision_transformer
from torch import nn

from ..._blocks.description import Attention, Block, Description, FeedForward, Norm
from ..._dispatch.children import DROPOUTS, IDENTITIES, PlainClasses, difference, recognise
from ..._dispatch.patches import forwards, unpatched
from ..._dispatch.projections import read_linears
from ..._dispatch.reading import at_path, norm, rate
from ..._modules.reader import NORMS
from ..._runtime.tracing import as_constant

ACTIVATIONS: dict[type[nn.Module], str] = {
    activations.GELU: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.QuickGELU: "quick_gelu",
}
_ACTIVATION_MODULES = forwards(*ACTIVATIONS)
_FORWARD = unpatched(vision_transformer.Block.forward)
# timm's own has a fast form, which differs only in rounding to autocast's dtype first.
_NORMS = NORMS | forwards(layers.LayerNorm)
_CHILDREN: dict[str, PlainClasses] = {  # a parent before its children
    "attn": forwards(layers.Attention),
    "mlp": forwards(layers.Mlp),
    **dict.fromkeys(("norm1", "norm2"), _NORMS),
    **dict.fromkeys(("attn.q_norm", "attn.k_norm"), _NORMS | IDENTITIES),
    **dict.fromkeys(("attn.norm", "mlp.norm"), IDENTITIES),
    **dict.fromkeys(("attn.attn_drop", "attn.proj_drop", "mlp.drop1", "mlp.drop2"), DROPOUTS),
    **dict.fromkeys(("ls1", "ls2"), forwards(layers.LayerScale) | IDENTITIES),
    **dict.fromkeys(("drop_path1", "drop_path2"), forwards(layers.DropPath) | IDENTITIES),
}
_LINEARS = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
_KNOWN = frozenset((*_CHILDREN, *_LINEARS, "mlp.act"))


def describe(layer: Any) -> Description | str:
    reason = _why_called(layer)
    if reason is not None:
        return reason
    projections = []
    for path in _LINEARS:
        projection = read_linears(layer, path)
        if isinstance(projection, str):
            return projection
        projections.append(projection)
    qkv, output, up, down = projections
    attn, mlp = layer.attn, layer.mlp
    is_timms = difference(mlp.act, _ACTIVATION_MODULES) is None
    activation = ACTIVATIONS[type(mlp.act)] if is_timms else recognise(mlp.act)
    if activation is None:
        return "the activation is hooked or not recognised"

    width = attn.num_heads * attn.head_dim
    shapes = [tuple(at_path(layer, p.weights[0]).shape) for p in projections]
    hidden = shapes[2][0]
    if shapes != [(3 * width, width), (width, width), (hidden, width), (width, hidden)]:
        return "the heads do not add up to the width, or a branch changes it"
    head_norms = _head_norms(layer)
    reason = head_norms if isinstance(head_norms, str) else _why_not_joined(layer, width)
    if reason is not None:
        return reason
    assert not isinstance(head_norms, str)

    if attn.fused_attn:  # which neither calls its dropout nor reads its scale
        dropout, scale = as_constant(attn.attn_drop.p) if attn.training else 0.0, None
    else:
        if not isinstance(attn.scale, (int, float)):
            return "attn.scale is not a float"
        dropout, scale = rate(attn.attn_drop), as_constant(attn.scale)
    attention = Attention(qkv, int(attn.num_heads), dropout, output, scale, False, head_norms)
    blocks = (
        _block(layer, 1, attention, attn.proj_drop),
        _block(layer, 2, FeedForward(up, activation, rate(mlp.drop1), down), mlp.drop2),
    )
    return Description(blocks, True, True, bool(getattr(layer, "save_memory", False)))


def _block(layer: Any, number: int, branch: Attention | FeedForward, dropout: nn.Dropout) -> Block:
    scale = None if _is_identity(layer, f"ls{number}") else f"ls{number}.gamma"
    drop_path = _drop_path_rate(at_path(layer, f"drop_path{number}"))
    return Block(norm(layer, f"norm{number}"), branch, rate(dropout), scale, drop_path)


def _drop_path_rate(module: Any) -> float:
    is_active = type(module) is not nn.Identity and module.training
    return as_constant(module.drop_prob) if is_active else 0.0


def _is_identity(layer: nn.Module, path: str) -> bool:
    return type(at_path(layer, path)) is nn.Identity


def _head_norms(layer: Any) -> tuple[Norm, ...] | str:
    paths = [path for path in ("attn.q_norm", "attn.k_norm") if not _is_identity(layer, path)]
    if len(paths) == 1:
        return "only one of the queries and the keys has a norm"
    for path in paths:
        if tuple(at_path(layer, path).normalized_shape) != (layer.attn.head_dim,):
            return f"{path} does not normalise over a head"
    return tuple(norm(layer, path) for path in paths)


def _why_not_joined(layer: Any, width: int) -> str | None:
    """Of what stands before and after each branch."""
    for number in 1, 2:
        if tuple(at_path(layer, f"norm{number}").normalized_shape) != (width,):
            return f"norm{number} does not normalise over the width"
        if not _is_identity(layer, f"ls{number}"):
            scale = at_path(layer, f"ls{number}")
            if scale.inplace:
                return f"ls{number} works in place"
            if tuple(scale.gamma.shape) != (width,):
                return f"ls{number}.gamma does not have the width"
        drop_path = at_path(layer, f"drop_path{number}")
        if _drop_path_rate(drop_path) and not drop_path.scale_by_keep:
            return f"drop_path{number} has scale_by_keep=False"
    return None


def _why_called(layer: Any) -> str | None:
    if vision_transformer.Block.forward is not _FORWARD:
        return "forward is patched"
    for path, plain_classes in _CHILDREN.items():
        change = difference(at_path(layer, path), plain_classes)
        if change is not None:
            return f"{path} {change}"
    # Such as a gate. An option that a later release adds is off in a probe, but shows here.
    for prefix, owner in ("", layer), ("attn.", layer.attn), ("mlp.", layer.mlp):
        for name, value in (*owner._modules.items(), *owner._parameters.items()):
            path = f"{prefix}{name}"
            if value is not None and path not in _KNOWN and difference(value, IDENTITIES):
                return f"it has {path}, which a fused layer has not"
    return None
