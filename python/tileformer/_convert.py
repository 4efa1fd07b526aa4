"""Speeding up a model that exists."""

from typing import TypeVar

from torch import nn

from ._attention import MultiheadAttention
from ._encoder import TransformerEncoder
from ._layer import TransformerEncoderLayer
from ._norm import LayerNorm

_Model = TypeVar("_Model", bound=nn.Module)

REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.LayerNorm: LayerNorm,
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}


def convert(model: _Model, *, skip_padding: bool = False, save_memory: bool = False) -> _Model:
    """Turns the `torch.nn` modules in `model` into tileformer's, in place, and returns `model`.

    Only the class changes, so parameters, hooks and `state_dict` keys stay. A subclass keeps its
    class, and has its children converted. The keywords turn those options on in every layer; none
    is turned off.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be an nn.Module")
    for module in model.modules():
        if type(module) in REPLACEMENTS:
            module.__class__ = REPLACEMENTS[type(module)]
        if isinstance(module, TransformerEncoderLayer):
            module.skip_padding = module.skip_padding or skip_padding
            module.save_memory = module.save_memory or save_memory
    return model
