"""Finding the transformer layers that `convert` has not turned, and saying why."""

import re
from collections.abc import Iterator, Mapping

from torch import nn

from .._dispatch.patches import unpatched
from .._runtime.sharding import own_class

_Classes = Mapping[type[nn.Module], type[nn.Module]]  # tileformer's, by the ones that they replace
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ATTENTION = re.compile(r"(attention|attn|mha)(module|layer|[\dv]*)$", re.IGNORECASE)


def layers_passed_over(model: nn.Module, classes: _Classes) -> dict[nn.Module, str]:
    ours = tuple(classes.values())
    return {
        layer: why_not_converted(layer, classes)
        for layer in _layers(model)
        if not isinstance(layer, ours)
    }


def why_not_converted(module: nn.Module, classes: _Classes) -> str:
    cls = own_class(module)
    if cls not in classes:
        base = next((base for base in cls.__mro__ if base in classes), None)
        if base is None:
            return "tileformer does not know its class"
        return f"it is a subclass of {base.__name__}"
    if getattr(module, "is_decoder", False):
        return "it is a decoder"
    if not unpatched(cls.forward):
        return "its class has a patched forward"
    return "it is not one of tileformer's modules"


def _layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules that look like one, each once."""
    inner = dict.fromkeys(layer for child in module.children() for layer in _layers(child))
    return [*inner] or ([module] if _looks_like_a_layer(module) else [])


def _looks_like_a_layer(module: nn.Module) -> bool:
    """By its parts, for any library's: attention, a norm, and a feed-forward block's matrices."""
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return True
    name = type(module).__name__
    if isinstance(module, _CONTAINERS) or _ATTENTION.search(name) or "AttentionPool" in name:
        return False
    parts = [*_parts(module)]
    others = [part for part in parts if not _ATTENTION.search(type(part).__name__)]
    if len(others) == len(parts):
        return False
    matrices = sum(
        not nn.parameter.is_lazy(parameter) and parameter.dim() > 1
        for part in others
        for owner in part.modules()
        if not isinstance(owner, nn.Embedding)
        for parameter in owner.parameters(recurse=False)
    )
    return matrices > 1 and any("Norm" in type(inner).__name__ for inner in module.modules())


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts(child) if isinstance(child, _CONTAINERS) else (child,)
