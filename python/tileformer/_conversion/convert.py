"""Speeding up a model that exists."""

import importlib
import warnings
from types import ModuleType
from typing import TypeVar

from torch import nn

from .._modules.block import TransformerBlock
from .._modules.classes import REPLACEMENTS
from .._modules.replacement import (
    HIDDEN,
    by_class_and_reason,
    change_class,
    replace_classes,
    turn_on,
)
from .._runtime.sharding import own_class
from . import huggingface, timm
from .passed_over import layers_passed_over

_Model = TypeVar("_Model", bound=nn.Module)

_ORIGINALS = {ours: stock for stock, ours in REPLACEMENTS.items()}
# By the name of each library, a folder that does not import it. Its `conversion` module does, and
# has `replacements`, `convert`, `turn_on` and `revert`.
_LIBRARIES = {"transformers": huggingface, "timm": timm}


def convert(
    model: _Model, *, skip_padding: bool = False, save_memory: bool = False, fp8: bool = False
) -> _Model:
    """Turns the `torch.nn` modules in `model` into tileformer's, in place, and returns `model`.

    Only the class changes, so parameters, hooks and `state_dict` keys stay. A subclass keeps its
    class, and has its children converted, as does a class whose `forward` is patched. The keywords
    turn those options on in every layer; none is turned off. It warns of what it cannot do.
    """
    options = {"skip_padding": skip_padding, "save_memory": save_memory, "fp8": fp8}
    for message in convert_quietly(model, **options):
        warnings.warn(f"tileformer.convert {message}", stacklevel=2)
    return model


def convert_quietly(model: nn.Module, **options: bool) -> list[str]:
    """Returns what `convert` warns of."""
    check_model(model)
    hidden = replace_classes(model, REPLACEMENTS)
    conversions = _conversions(model)
    for conversion in conversions:
        hidden += conversion.convert(model)
    classes = known_classes(model)
    left = layers_passed_over(model, classes) | dict.fromkeys(hidden, HIDDEN)
    messages = [f"leaves {group}" for group in by_class_and_reason(left)]
    if not any(isinstance(module, tuple(classes.values())) for module in model.modules()):
        messages.insert(0, f"found nothing to convert in {type(model).__name__}")
    for name, library in _LIBRARIES.items():
        if library.has_its_modules(model) and not library.is_supported():
            messages.append(f"serves the layers of {name} {library.RELEASES} only")

    for option in (name for name, is_asked in options.items() if is_asked):
        obstacles = turn_on(model, option)
        for conversion in conversions:
            obstacles |= conversion.turn_on(model, option)
        if option == "skip_padding" and any(isinstance(m, nn.Transformer) for m in model.modules()):
            messages.append(
                "leaves zeros at the encoder's padding, so the decoder of a Transformer needs its "
                "memory_key_padding_mask"
            )
        if not obstacles and not left:
            messages.append(f"found no layer for {option} in {type(model).__name__}")
        unserved = {layer: reason for layer, reason in (obstacles | left).items() if reason}
        messages += [f"cannot honour {option} in {g}" for g in by_class_and_reason(unserved)]
    return messages


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, and returns `model`, whose pickle then needs no tileformer.

    Modules that were built as tileformer's are turned into `torch.nn`'s too. A subclass keeps its
    class, and has its children reverted.
    """
    check_model(model)
    classes = [(module, own_class(module)) for module in model.modules()]
    for conversion in _conversions(model):
        conversion.revert(model)
    for module, cls in classes:
        if cls in _ORIGINALS:
            change_class(module, _ORIGINALS[cls])
        if own_class(module) is not cls:
            for option in ("skip_padding", "save_memory", "fp8"):
                module.__dict__.pop(option, None)
    return model


def known_classes(model: nn.Module) -> dict[type[nn.Module], type[nn.Module]]:
    """What `convert` turns in this model, each with the class that it becomes."""
    classes = {**REPLACEMENTS, TransformerBlock: TransformerBlock}  # which is ours from the start
    for conversion in _conversions(model):
        classes |= conversion.replacements()
    return classes


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")


def _conversions(model: nn.Module) -> list[ModuleType]:
    return [
        importlib.import_module(".conversion", library.__name__)
        for library in _LIBRARIES.values()
        if library.has_its_modules(model) and library.is_supported()
    ]
