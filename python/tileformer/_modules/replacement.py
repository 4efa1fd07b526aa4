"""Turning `torch.nn`'s modules into these, in place, and turning their options on."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from types import MethodType

from torch import nn

from .._dispatch.patches import unpatched
from .._dispatch.reading import why_unfused
from .._runtime.sharding import own_class, set_own_class
from .attention import MultiheadAttention
from .block import TransformerBlock
from .block_reader import describe_block
from .decoder_layer import TransformerDecoderLayer
from .layer import TransformerEncoderLayer
from .norm import LayerNorm, RMSNorm
from .reader import describe

Replacements = Mapping[type[nn.Module], type[nn.Module]]
IN_A_LAYER: Replacements = {
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
}
_LAYERS = TransformerEncoderLayer, TransformerDecoderLayer, TransformerBlock
HIDDEN = "the instance has a forward of its own"


def replace_classes(model: nn.Module, replacements: Replacements) -> list[nn.Module]:
    """Returns the modules whose own `forward` may hide the new class's."""
    hidden = [
        module
        for module in model.modules()
        if (cls := own_class(module)) in replacements
        and unpatched(cls.forward)
        and not change_class(module, replacements[cls])
    ]
    for layer in model.modules():
        if isinstance(layer, _LAYERS):  # TorchScript sees no class attribute
            layer.skip_padding, layer.save_memory = layer.skip_padding, layer.save_memory
    return hidden


def change_class(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Returns whether a call of the module is sure to reach the new class's `forward`.

    A wrapper on the instance, such as accelerate's, keeps the bound method that it replaced in
    another attribute, and would go on calling that.
    """
    former, state = type(module).forward, vars(module)
    set_own_class(module, cls)
    holders = [
        name
        for name, value in state.items()
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is former
    ]
    for name in holders:
        state[name] = MethodType(type(module).forward, module)
    return bool(holders) or "forward" not in state


def turn_on(model: nn.Module, option: str) -> dict[nn.Module, str | None]:
    """Returns the layers, each with whatever now keeps the option from gaining anything."""
    obstacles: dict[nn.Module, str | None] = {}
    for layer in model.modules():
        if isinstance(layer, _LAYERS):
            setattr(layer, option, True)
            reader = describe_block if isinstance(layer, TransformerBlock) else describe
            obstacles[layer] = why_unfused(layer, reader)
    return obstacles


def by_class_and_reason(reasons: Mapping[nn.Module, str]) -> Iterator[str]:
    counts = Counter((type(module).__name__, reason) for module, reason in reasons.items())
    return (f"{name} ({count}), because {reason}" for (name, reason), count in counts.items())


def turn_on_in_parts(
    parts: Iterable[nn.Module], replacements: Replacements, options: Mapping[str, bool]
) -> None:
    """For a module that is being built. Its parts are converted only if an option is asked for."""
    if not any(options.values()):
        return
    whole = nn.ModuleList(parts)
    hidden = dict.fromkeys(replace_classes(whole, replacements), HIDDEN)
    others = {
        part: "it is not one of tileformer's layers"
        for part in whole
        if not any(isinstance(module, _LAYERS) for module in part.modules())
    }
    for option in (name for name, is_asked in options.items() if is_asked):
        obstacles = others | turn_on(whole, option) | hidden
        for group in by_class_and_reason({m: why for m, why in obstacles.items() if why}):
            warnings.warn(f"tileformer cannot honour {option} in {group}", stacklevel=3)
