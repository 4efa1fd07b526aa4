"""Noticing what intercepts the functions and operators that stock PyTorch would call.

The kernels call none of them. So a module that finds one replaced, or a mode active, goes to stock.
"""

import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime import internals
from .._runtime.internals import DEFAULT_FUNCTION_HOMES
from .._runtime.tracing import untraced

# Selective checkpointing and FlopCounterMode deal with tileformer's operators as with PyTorch's.
_HOMES_OF_KNOWN_MODES = ("torch.utils.checkpoint", "torch.utils.flop_counter")
# ZeRO-3's differs only in saving the weight itself and no view of it, as the kernels do. It stays
# for the rest of the process.
_HOME_OF_ZEROS_LINEAR = "deepspeed.runtime.zero.linear"
_OWNERS: dict[str, Any] = {
    "torch": torch,
    "F": F,
    "nn.LayerNorm": nn.LayerNorm,
    "nn.MultiheadAttention": nn.MultiheadAttention,
    "nn.RMSNorm": nn.RMSNorm,
    "nn.TransformerDecoder": nn.TransformerDecoder,
    "nn.TransformerDecoderLayer": nn.TransformerDecoderLayer,
    "nn.TransformerEncoder": nn.TransformerEncoder,
    "nn.TransformerEncoderLayer": nn.TransformerEncoderLayer,
}

# For each function: its full name, its owner, its name there, and PyTorch's own if that was there.
Watched = tuple[tuple[str, Any, str, Any], ...]


def _look_up(path: str) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    return _OWNERS[owner], name


@untraced
def _home_of(path: str) -> str:
    """The module in which the function that is there now was written."""
    return getattr(getattr(*_look_up(path)), "__globals__", {}).get("__name__", "")


@untraced
def _is_replaced(path: str) -> bool:
    """By what it is, since a patch may be older than the import of tileformer."""
    owner, name = _look_up(path)
    function = getattr(owner, name)
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ != name
    home = owner if isinstance(owner, ModuleType) else sys.modules[owner.__module__]
    defined_in = _home_of(path)
    if defined_in.startswith("tileformer."):  # the kernels, by another way
        return False
    if path == "F.linear" and defined_in == _HOME_OF_ZEROS_LINEAR:
        return False
    return defined_in != home.__name__ or function.__code__.co_name != name


def original(path: str) -> Any:
    """The function of that name, unless it is replaced."""
    return None if _is_replaced(path) else getattr(*_look_up(path))


def _watch(*paths: str) -> Watched:
    return tuple((path, *_look_up(path), original(path)) for path in paths)


NORM_FORWARD = _watch("nn.LayerNorm.forward")
RMS_NORM_FORWARD = _watch("nn.RMSNorm.forward")
ATTENTION_FORWARD = _watch("nn.MultiheadAttention.forward")
ENCODER_LAYER_FORWARD = _watch("nn.TransformerEncoderLayer.forward")
ENCODER_FORWARD = _watch("nn.TransformerEncoder.forward")
DECODER_LAYER_FORWARD = _watch("nn.TransformerDecoderLayer.forward")
DECODER_FORWARD = _watch("nn.TransformerDecoder.forward")
SDPA = _watch("F.scaled_dot_product_attention")
NORM = _watch("F.layer_norm", "torch.layer_norm")
RMS_NORM = _watch("F.rms_norm", "torch.rms_norm")
_AROUND_SDPA = _watch(
    "F.multi_head_attention_forward",
    "F.linear",
    "F.softmax",
    "F.dropout",
    "torch.baddbmm",
    "torch.bmm",
    "torch.matmul",
)
ATTENTION = SDPA + _AROUND_SDPA
_ACTIVATIONS = _watch("F.gelu", "F.relu", "F.silu", "torch.relu")
_CHILDREN = NORM_FORWARD + RMS_NORM_FORWARD + ATTENTION_FORWARD
BESIDE_SDPA = _AROUND_SDPA + NORM + RMS_NORM + _ACTIVATIONS + _CHILDREN
INSIDE_A_LAYER = SDPA + BESIDE_SDPA


def replaced(functions: Watched) -> str | None:
    for path, owner, name, own in functions:
        if getattr(owner, name) is not own and _is_replaced(path):
            return f"{path} is replaced"
    return None


def context_parallel() -> str | None:
    """PyTorch's own replacement of attention. Anyone else's may be what is calling tileformer's."""
    reason = replaced(SDPA)
    return reason if reason and _home_of(SDPA[0][0]).startswith("torch.") else None


def function_mode() -> str | None:
    """A `TorchFunctionMode`, other than the default device's and those that tracing runs under."""
    if not internals.has_function_modes():
        return None
    for mode in internals.function_modes():
        is_tracing = torch.compiler.is_compiling() and type(mode).__module__.startswith("torch.")
        if not (is_tracing or isinstance(mode, internals.DeviceContext)):
            return f"{type(mode).__name__} intercepts PyTorch's functions"
    return None


def function_override(tensors: Iterable[Tensor | None]) -> str | None:
    """A subclass with a `__torch_function__` of its own."""
    for tensor in tensors:
        if tensor is None or type(tensor) is Tensor or type(tensor) is nn.Parameter:
            continue
        if (
            getattr(type(tensor).__torch_function__, "__module__", None)
            not in DEFAULT_FUNCTION_HOMES
        ):
            return f"{type(tensor).__name__} intercepts PyTorch's functions"
    return None


def dispatch_mode() -> str | None:
    """A `TorchDispatchMode` that would not know what to make of tileformer's operators."""
    if torch.compiler.is_compiling() or not internals.count_dispatch_modes():
        return None
    for mode in internals.dispatch_modes():
        if type(mode).__module__ not in _HOMES_OF_KNOWN_MODES:
            return f"{type(mode).__name__} intercepts PyTorch's operators"
    return None


def any_mode() -> str | None:
    return function_mode() or dispatch_mode()
