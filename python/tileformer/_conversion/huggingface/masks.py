"""The mask function that goes with `attn_implementation="tileformer"`."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils

from ..._runtime.tensors import can_read_back
from ..._runtime.tracing import untraced
from .lazy_mask import lazy_mask
from .mask_formula import is_causal_window
from .mask_structure import CAUSAL, EVERYTHING, find_structure

NAME = "tileformer"
# These would take "sdpa" and its masks, if that had sinks and caps.
TYPES_BEYOND_SDPA = ("gemma2", "vaultgemma", "gpt_oss", "granite_swa", "granitemoe_swa")
_DOCUMENTS_ON = "cuda"  # elsewhere they would be padded to the longest


@untraced
def _takes_sdpa_masks(config_class: type) -> bool:
    return _has_model_on_the_interface(config_class)


@functools.cache
def _has_model_on_the_interface(config_class: type) -> bool:
    """transformers lets any model ask for a registered attention, even one that never calls it.

    Such a model would add a bool mask to its scores. A derived config stands for its base's models.
    """
    pending, models = [transformers.PreTrainedModel], []
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if cls.config_class is config_class and cls.__module__.startswith("transformers"):
            models.append(cls)
    if models:
        is_listed = getattr(config_class, "model_type", None) in TYPES_BEYOND_SDPA
        return any(
            (m._supports_sdpa or is_listed) and m._can_set_attn_implementation() for m in models
        )
    bases = [base for base in config_class.__bases__ if base is not PreTrainedConfig]
    return all(map(_has_model_on_the_interface, bases))


def _is_at_hand(padding: Tensor | None, device: torch.device) -> bool:
    return can_read_back(torch.empty(0, device=device) if padding is None else padding)


def create_mask(**arguments: Any) -> Tensor | None:
    """As for "sdpa", but a causal mask is never left out, and one with a structure is lazy.

    Mere padding is expanded and not copied, and is not read on the host.
    """
    config_class = type(arguments.get("config"))
    if not _takes_sdpa_masks(config_class):
        raise ValueError(
            f'attn_implementation="{NAME}" cannot serve a model with a {config_class.__name__}, '
            'which does not run "sdpa" through the attention interface of transformers'
        )
    padding = arguments.get("attention_mask")
    is_bidirectional = arguments.get("mask_function") is masking_utils.bidirectional_mask_function
    keys = arguments["kv_length"]
    shape = (arguments["batch_size"], 1, arguments["q_length"], keys)
    if padding is not None and is_bidirectional and padding.dim() == 2:
        first = arguments.get("kv_offset", 0)
        padding = masking_utils.prepare_padding_mask(padding, keys, first)
        return padding[:, None, None, first : first + keys].expand(shape)
    device = torch.device(arguments.get("device", "cpu"))
    is_at_hand = not is_bidirectional and _is_at_hand(padding, device)
    if is_at_hand and shape[2] == 1 and _sees_every_key(arguments):
        return _mask_of_a_step(padding, arguments.get("kv_offset", 0), shape, device)
    if is_at_hand or torch.compiler.is_dynamo_compiling():
        structure = find_structure(arguments, can_wait=is_at_hand)
        if structure is not None and (structure.documents is None or device.type == _DOCUMENTS_ON):
            return lazy_mask(structure, shape, device)
    mask = masking_utils.sdpa_mask(**arguments)
    if mask is None and arguments.get("allow_is_causal_skip", True):
        if shape[2] == 1:  # a branch, since a compiled comparison of sizes is not a bool
            return lazy_mask(EVERYTHING, shape, device)
        return lazy_mask(CAUSAL, shape, device)
    return mask


def _sees_every_key(arguments: dict[str, Any]) -> bool:
    """A lone query, but for a 2-D mask of padding."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    padding = arguments.get("attention_mask")
    query, keys = arguments.get("q_offset"), arguments["kv_length"]
    window = arguments.get("local_size")
    if not isinstance(query, int) or arguments.get("kv_offset", 0) + keys != query + 1:
        return False
    if padding is not None and (padding.dim() != 2 or padding.dtype is not torch.bool):
        return False
    if function is masking_utils.causal_mask_function:
        return True
    return window is not None and keys <= window and is_causal_window(function, window)


def _mask_of_a_step(
    padding: Tensor | None, first: int, shape: tuple[int, ...], device: torch.device
) -> Tensor:
    """One host sync, if it finds no padding, spares each layer a mask."""
    if padding is not None:
        if first or padding.size(1) != shape[3]:
            padding = masking_utils.prepare_padding_mask(padding, shape[3], first)
            padding = padding[:, first : first + shape[3]]
        if not padding.all():
            return padding[:, None, None].expand(shape)
    return lazy_mask(EVERYTHING, shape, device)
