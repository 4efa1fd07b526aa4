"""Speeding up a model that exists."""

import warnings
from types import ModuleType
from typing import Any, TypeVar

from torch import nn

from . import _huggingface
from ._attention import MultiheadAttention
from ._encoder import TransformerEncoder
from ._layer import TransformerEncoderLayer
from ._norm import LayerNorm
from ._patches import unpatched

_Model = TypeVar("_Model", bound=nn.Module)

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: LayerNorm,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}
_ORIGINALS = {ours: stock for stock, ours in REPLACEMENTS.items()}


def convert(model: _Model, *, skip_padding: bool = False, save_memory: bool = False) -> _Model:
    """Turns the `torch.nn` modules in `model` into tileformer's, in place, and returns `model`.

    Only the class changes, so parameters, hooks and `state_dict` keys stay. A subclass keeps its
    class, and has its children converted, as does a class whose `forward` is patched. The keywords
    turn those options on in every layer; none is turned off.
    """
    check_model(model)
    for module in model.modules():
        if type(module) in REPLACEMENTS and unpatched(type(module).forward):
            module.__class__ = REPLACEMENTS[type(module)]
    layers: list[Any] = [m for m in model.modules() if isinstance(m, TransformerEncoderLayer)]
    if conversion := _huggingface_conversion(model):
        layers += conversion.convert(model)
    for layer in layers:
        layer.skip_padding = layer.skip_padding or skip_padding
        layer.save_memory = layer.save_memory or save_memory
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, and returns `model`, whose pickle then needs no tileformer.

    Modules that were built as tileformer's are turned into `torch.nn`'s too. A subclass keeps its
    class, and has its children reverted.
    """
    check_model(model)
    classes = [(module, type(module)) for module in model.modules()]
    if conversion := _huggingface_conversion(model):
        conversion.revert(model)
    for module, cls in classes:
        if cls in _ORIGINALS:
            module.__class__ = _ORIGINALS[cls]
        if type(module) is not cls:
            for option in ("skip_padding", "save_memory"):
                module.__dict__.pop(option, None)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")


def _huggingface_conversion(model: nn.Module) -> ModuleType | None:
    if not _huggingface.has_its_modules(model):
        return None
    if not _huggingface.is_supported():
        message = f"tileformer converts the layers of transformers {_huggingface.RELEASES} only"
        warnings.warn(message, stacklevel=3)
        return None
    from ._huggingface import conversion

    return conversion
