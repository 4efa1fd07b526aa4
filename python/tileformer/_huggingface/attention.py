"""`attn_implementation="tileformer"`, which importing this file registers."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from .. import _stock_attention
from .._autograd.attention import attention
from .._autograd.support import cast_for_autocast
from .._masks import Masks
from .._paths import AttentionCall, choose
from .._sdpa import scaled_dot_product_attention
from .._tracing import untraced
from .arguments import UNSERVED, is_requested

NAME = "tileformer"


@untraced
def _takes_sdpa_masks(config_class: type) -> bool:
    return _has_model_on_the_interface(config_class)


@functools.cache
def _has_model_on_the_interface(config_class: type) -> bool:
    """transformers lets any model ask for a registered attention, even one that never calls it.

    Such a model would add a bool mask to its scores, or lose its causality for want of a mask.
    """
    pending, models = [PreTrainedModel], []
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if cls.config_class is config_class and cls.__module__.startswith("transformers"):
            models.append(cls)
    return not models or any(m._supports_sdpa and m._can_set_attn_implementation() for m in models)


def create_mask(**arguments: Any) -> Tensor | None:
    """As for "sdpa". But mere padding is expanded and not copied, and is not read on the host."""
    config_class = type(arguments.get("config"))
    if not _takes_sdpa_masks(config_class):
        raise ValueError(
            f'attn_implementation="{NAME}" cannot serve a model with a {config_class.__name__}, '
            'which does not run "sdpa" through the attention interface of transformers'
        )
    padding = arguments.get("attention_mask")
    is_bidirectional = arguments.get("mask_function") is masking_utils.bidirectional_mask_function
    if padding is None or not is_bidirectional or padding.dim() != 2:
        return masking_utils.sdpa_mask(**arguments)
    first, keys = arguments.get("kv_offset", 0), arguments["kv_length"]
    padding = masking_utils.prepare_padding_mask(padding, keys, first)
    row = padding[:, None, None, first : first + keys]
    return row.expand(arguments["batch_size"], 1, arguments["q_length"], keys)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """From [batch, heads, length, size] to [batch, length, heads, size]. In a mask, True keeps."""
    for name, feature in UNSERVED.items():
        if arguments.get(name) is not None:
            raise ValueError(f'attn_implementation="{NAME}" does not have {feature} ({name})')
    # A mask has any causality in it, and a single query is the last one.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None or query.size(2) == 1:
        causal = False
    mask = _with_bias(attention_mask, position_bias)
    if is_requested("output_attentions", getattr(module, "config", None), arguments):
        context, weights = _attend_with_weights(query, key, value, mask, causal, dropout, scaling)
    else:
        grouped = bool(key.size(1) != query.size(1))
        context = scaled_dot_product_attention(
            query, key, value, mask, dropout, causal, scale=scaling, enable_gqa=grouped
        )
        weights = None
    return context.transpose(1, 2).contiguous(), weights


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype is torch.bool else mask + bias


def _attend_with_weights(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> tuple[Tensor, Tensor | None]:
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    masks = Masks(None, ~mask if mask is not None and mask.dtype is torch.bool else mask, causal)
    call = AttentionCall(query.size(3), (mask,), need_weights=True)
    kind = choose(query, (key, value, mask), attention=call).attention
    if not kind:
        return _stock_attention.attend(query, key, value, masks, dropout, True, scale)
    query, key, value = cast_for_autocast(query, key, value)
    context, weights = attention(
        query, key, value, masks, kind=kind, dropout=dropout, scale=scale, need_weights=True
    )
    assert weights is not None
    return context, _stock_attention.as_stock_weights(weights)


AttentionInterface.register(NAME, attend)
masking_utils.AttentionMaskInterface.register(NAME, create_mask)
