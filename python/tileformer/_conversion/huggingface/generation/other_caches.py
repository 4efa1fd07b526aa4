"""Calls that reach `HuggingFaceCache`'s functions, but do not use one.

They come from another thread during a switch, or from a model that has our name for good, as those
that tileformer 0.1.0 pickled do. The latter get "sdpa".
"""

import inspect
from typing import Any

from torch import Tensor, nn
from transformers import AttentionMaskInterface

from ..arguments import SPARSE
from ..former import function_named
from . import switch


def create_mask(**arguments: Any) -> Any:
    create = AttentionMaskInterface().get(_implementation(arguments.get("config")))
    return None if create is None else create(**arguments)


def attend(module: nn.Module, *tensors: Tensor | None, **arguments: Any) -> Any:
    if any(arguments.get(name) is not None for name in SPARSE):
        raise ValueError('sparse attention needs model.set_attn_implementation("sdpa") again')
    name = _implementation(getattr(module, "config", None))
    function = function_named(name, inspect.unwrap(type(module).forward).__module__)
    return function(module, *tensors, **arguments)


def _implementation(config: Any) -> str:
    name = switch.own_implementation(config) or "eager"
    return "sdpa" if name == switch.NAME else name
