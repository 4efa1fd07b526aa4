"""A layer's masks, memory and cache, as the kernels take them. In a bool mask, True keeps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch.reading import at_path
from ..._ops.masks import Masks, Memory
from ..._runtime.tensors import KERNEL_DTYPES
from .attention import NAME, as_added, read_mask
from .empty_cache import why_not_empty
from .former import former_name
from .lazy_mask import LazyMask

UNUSUAL = "the input or the mask does not have its usual form"
_NO_MASKS = Masks(true_keeps=True)
_CAUSAL = Masks(causal=True, true_keeps=True)


class Call(NamedTuple):
    masks: Masks
    memory: Memory | None = None
    cache: Any = None  # an empty one
    attentions: Sequence[Any] = ()  # the modules that would have filled it


def read_call(layer: Any, x: Tensor, arguments: dict[str, Any]) -> Call | str:
    """Or the reason why the children must be called."""
    family = layer.family
    source = arguments.get("encoder_hidden_states") if family.has_memory else None
    attentions, cache = [at_path(layer, family.attentions[0])], arguments.get(family.cache)
    if cache is not None:
        if source is not None:
            attentions.append(at_path(layer, family.attentions[1]))
        reason = why_not_empty(cache, attentions)
        if reason is not None:
            return reason
    if x.dim() != 3:
        return UNUSUAL
    is_causal = arguments.get("is_causal")
    masks = _own_masks(attentions[0], arguments.get("attention_mask"), x, is_causal)
    if isinstance(masks, str):
        return masks
    if source is None:
        return Call(masks, None, cache, attentions)
    if not isinstance(source, Tensor) or source.dim() != 3 or source.shape[::2] != x.shape[::2]:
        return "encoder_hidden_states does not have the input's batch and width"
    if is_causal:
        return "the cross-attention is causal"
    memory_masks = arrange(arguments.get("encoder_attention_mask"), x, source.size(1))
    if memory_masks is None:
        return UNUSUAL
    return Call(masks, Memory(source, memory_masks), cache, attentions)


def arrange(mask: Any, x: Tensor, keys: int) -> Masks | None:
    """From transformers' [batch, heads, queries, keys]. None if unusual."""
    if mask is None:
        return _NO_MASKS
    batch, queries, _ = x.shape
    if isinstance(mask, LazyMask):
        mask, structure = read_mask(mask, batch, queries, keys, takes_windows=False)
        if structure.right == 0:
            return Masks(mask, None, True, True) if mask is None or len(mask) == batch else None
        if mask is None:
            return _NO_MASKS
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        return None
    sequences, heads, rows, columns = mask.shape
    if columns != keys or not (mask.dtype is torch.bool or mask.dtype in KERNEL_DTYPES):
        return None
    has_one_row = rows == 1 or (rows == queries and mask.stride(2) == 0)
    if has_one_row and heads == 1 and sequences == batch:
        return Masks(mask[:, :, :1], None, False, True)
    return Masks(None, mask, False, True)


def _own_masks(attention: Any, mask: Any, x: Tensor, is_causal: bool | None) -> Masks | str:
    masks = arrange(mask, x, x.size(1))
    if masks is None:
        return UNUSUAL
    if not (is_causal or getattr(attention, "is_causal", False)) or x.size(1) == 1:
        return masks
    if not masks.causal and masks.general is None:
        # "sdpa" goes by the flag if it has no mask, and transformers gives it none for mere ones.
        if mask is None and is_causal is None and _follows_sdpa(attention):
            return _CAUSAL
        return "the attention is causal, and its mask is not"
    # A query that may see no key, as left padding is, gets zeros from "sdpa" and the mean from
    # "eager". A language model's loss reads one of them.
    if masks.causal:
        may_see_none = mask._structure.sees_any is not None
    else:
        may_see_none = masks.general is not None and masks.general.dtype is torch.bool
    if may_see_none and not _follows_sdpa(attention):
        return Masks(None, as_added(mask, x.dtype), False, True)
    return masks


def _follows_sdpa(attention: Any) -> bool:
    name = getattr(getattr(attention, "config", None), "_attn_implementation", None)
    return (former_name(attention) if name == NAME else name) == "sdpa"
