"""`attn_implementation="tileformer"`, which importing this file registers."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, masking_utils
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from ..._dispatch import sdpa
from ..._dispatch.interception import ATTENTION, SDPA, any_mode, replaced
from ..._dispatch.paths import AttentionCall, choose
from ..._ops import stock_attention
from ..._ops.attention import attention
from ..._ops.masks import Masks
from ..._ops.support import cast_for_autocast
from ..._runtime.tensors import can_read_back
from ..._runtime.tracing import untraced
from .arguments import UNSERVED, is_requested
from .causal_mask import CausalMask, as_dense, causal_mask, is_unchanged
from .former import former_name, function_named, is_replaced

NAME = "tileformer"


@untraced
def _takes_sdpa_masks(config_class: type) -> bool:
    return _has_model_on_the_interface(config_class)


@functools.cache
def _has_model_on_the_interface(config_class: type) -> bool:
    """transformers lets any model ask for a registered attention, even one that never calls it.

    Such a model would add a bool mask to its scores. A derived config stands for its base's models.
    """
    pending, models = [PreTrainedModel], []
    while pending:
        cls = pending.pop()
        pending += cls.__subclasses__()
        if cls.config_class is config_class and cls.__module__.startswith("transformers"):
            models.append(cls)
    if models:
        return any(m._supports_sdpa and m._can_set_attn_implementation() for m in models)
    bases = [base for base in config_class.__bases__ if base is not PreTrainedConfig]
    return all(map(_has_model_on_the_interface, bases))


def create_mask(**arguments: Any) -> Tensor | None:
    """As for "sdpa", but a causal mask is never left out.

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
    mask = masking_utils.sdpa_mask(**arguments)
    if mask is None and arguments.get("allow_is_causal_skip", True):
        return causal_mask(shape, arguments.get("device", "cpu"))
    return mask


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
    former, home = former_name(module), type(module).__module__
    is_patched = former is not None and is_replaced(former, home)
    for name, feature in UNSERVED.items():
        if arguments.get(name) is not None and not is_patched:
            raise ValueError(f'attn_implementation="{NAME}" does not have {feature} ({name})')
    keeps, causal = _read_mask(attention_mask, query.size(2), key.size(2))
    # Without a mask "eager" sees every key, while "sdpa" goes by this flag. One of them is wrong.
    claims_causality = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if claims_causality and query.size(2) > 1:
        if former == "sdpa" and _without_ones(keeps) is None:
            keeps, causal = None, True
        elif former is None and attention_mask is None:
            raise ValueError(
                f'attn_implementation="{NAME}" needs an attention_mask here: '
                f'{type(module).__name__} is causal but got no mask, so under "eager" it would see '
                "future tokens"
            )
    wants_weights = is_requested("output_attentions", getattr(module, "config", None), arguments)
    watcher = replaced(ATTENTION if former == "eager" else SDPA) or any_mode()
    if is_patched or (watcher and (former or not wants_weights)):
        if watcher:
            choose(query, module=module, stock_because=watcher)
        if position_bias is not None:
            arguments["position_bias"] = position_bias
        if former == "eager":
            keeps = _as_added(attention_mask, query.dtype)
        else:
            keeps, arguments["is_causal"] = _without_ones(keeps), causal
        return function_named(former or "sdpa", home)(
            module, query, key, value, keeps, dropout=dropout, scaling=scaling, **arguments
        )
    mask = _with_bias(keeps, position_bias)
    if wants_weights:
        context, weights = _attend_with_weights(
            module, query, key, value, mask, causal, dropout, scaling
        )
    else:
        grouped = bool(key.size(1) != query.size(1))
        context = sdpa.attend(query, key, value, mask, dropout, causal, scaling, grouped, module)
        weights = None
    context = context.transpose(1, 2)
    if keeps is not None and _differs_by_query(keeps) and former != "sdpa":
        context, weights = _spread_empty_rows(context, weights, value, keeps)
    return context.contiguous(), weights


def _as_added(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """As "eager" takes it."""
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def _without_ones(mask: Tensor | None) -> Tensor | None:
    """As "sdpa" takes it: padding that hides nothing is left out."""
    if mask is None or mask.dtype is not torch.bool or _differs_by_query(mask):
        return mask
    return None if can_read_back(mask) and mask.all() else mask


def _read_mask(mask: Tensor | None, queries: int, keys: int) -> tuple[Tensor | None, bool]:
    """The mask for the kernels, and whether they are to apply causality themselves."""
    if not isinstance(mask, CausalMask):
        return mask, False
    if is_unchanged(mask) and mask.size(2) == queries and mask.size(3) == keys:
        if queries == 1:  # a branch, since a compiled comparison of sizes is not a bool
            return None, False
        return None, True
    return as_dense(mask), False


def _differs_by_query(mask: Tensor) -> bool:
    """Any other bool mask has an empty row only in a sequence that has no real token yet."""
    return mask.dtype is torch.bool and mask.dim() == 4 and mask.size(2) > 1 and mask.stride(2) != 0


def _spread_empty_rows(
    context: Tensor, weights: Tensor | None, value: Tensor, keeps: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A query that may see no key, as left padding is, gets equal weights, as under "eager".

    The kernels give it zeros. That would show in real tokens after a convolution or a recurrence.
    """
    sees = keeps.any(3, keepdim=True)  # [batch, 1 or heads, queries, 1]
    mean = value.mean(2).to(context.dtype).repeat_interleave(context.size(2) // value.size(1), 1)
    context = torch.where(sees.transpose(1, 2), context, mean[:, None])
    return context, None if weights is None else torch.where(sees, weights, 1 / value.size(2))


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -math.inf) if mask.dtype is torch.bool else mask + bias


def _attend_with_weights(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> tuple[Tensor, Tensor | None]:
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    masks = Masks(None, mask, causal, true_keeps=True)
    call = AttentionCall(query.size(3), (mask,), need_weights=True, drops=dropout > 0)
    others, intercepted = (key, value, mask), replaced(ATTENTION)
    kind = choose(query, others, module=module, attention=call, stock_because=intercepted).attention
    if not kind:
        return stock_attention.attend(query, key, value, masks, dropout, True, scale)
    query, key, value = cast_for_autocast(query, key, value)
    context, weights = attention(
        query, key, value, masks, kind=kind, dropout=dropout, scale=scale, need_weights=True
    )
    assert weights is not None
    return context, stock_attention.as_stock_weights(weights)


AttentionInterface.register(NAME, attend)
masking_utils.AttentionMaskInterface.register(NAME, create_mask)
