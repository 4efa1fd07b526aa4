"""`attn_implementation="tileformer"`, which importing this file registers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.modeling_utils import AttentionInterface

from ..._dispatch import attention as variants
from ..._dispatch import sdpa
from ..._dispatch.interception import ATTENTION, SDPA, any_mode, context_parallel, replaced
from ..._dispatch.paths import choose
from ..._ops.masks import Masks
from ..._ops.variant import Variant
from ..._runtime.sharding import own_class
from ..._runtime.tensors import can_read_back
from .arguments import SPARSE, is_requested
from .former import DECODES, former_name, function_named, is_replaced
from .lazy_mask import LazyMask, as_dense, is_unchanged
from .mask_structure import CAUSAL, EVERYTHING, Structure
from .masks import NAME, create_mask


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
    former, home = former_name(module), own_class(module).__module__
    is_patched = former is not None and is_replaced(former, home)
    for name, feature in SPARSE.items():
        if arguments.get(name) is not None and not is_patched:
            raise ValueError(f'attn_implementation="{NAME}" does not have {feature} ({name})')
    softcap, sinks = arguments.get("softcap"), arguments.get("s_aux", arguments.get("sinks"))
    sdpa_serves = not softcap and sinks is None
    wants_weights = is_requested("output_attentions", getattr(module, "config", None), arguments)
    if former is None and sdpa_serves and not wants_weights and context_parallel():
        former = "sdpa"  # whose causal flag accelerate sets, in place of the mask
    watcher = replaced(ATTENTION if former == "eager" else SDPA) or any_mode()
    hands_over = is_patched or bool(watcher and (former or (sdpa_serves and not wants_weights)))
    only_causal = hands_over or wants_weights or position_bias is not None
    sizes = query.size(0), query.size(2), key.size(2)
    keeps, structure = read_mask(
        attention_mask, *sizes, takes_windows=not only_causal, takes_padding=not only_causal
    )
    # Without a mask "eager" sees every key, while "sdpa" goes by this flag. One of them is wrong.
    claims_causality = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if claims_causality and query.size(2) > 1:
        # A decoder's model makes no mask of mere ones, so that is the user's, and "sdpa" gets it.
        is_users = keeps is not None and module.__dict__.get(DECODES, False)
        may_be_left_out = structure is EVERYTHING and not is_users
        if former == "sdpa" and may_be_left_out and _without_ones(keeps) is None:
            keeps, structure = None, CAUSAL
        elif former is None and attention_mask is None:
            raise ValueError(
                f'attn_implementation="{NAME}" needs an attention_mask here: '
                f'{type(module).__name__} is causal but got no mask, so under "eager" it would see '
                "future tokens"
            )
    if hands_over:
        if watcher:
            choose(query, module=module, stock_because=watcher)
        if position_bias is not None:
            arguments["position_bias"] = position_bias
        if former == "eager":
            keeps = None if attention_mask is None else as_added(attention_mask, query.dtype)
        else:
            keeps, arguments["is_causal"] = _without_ones(keeps), structure.right == 0
        return function_named(former or "sdpa", home)(
            module, query, key, value, keeps, dropout=dropout, scaling=scaling, **arguments
        )

    if sdpa_serves and not wants_weights and position_bias is None and _is_plain(structure):
        grouped, causal = bool(key.size(1) != query.size(1)), structure.right == 0
        context = sdpa.attend(query, key, value, keeps, dropout, causal, scaling, grouped, module)
        context, weights = context.transpose(1, 2), None
    else:
        documents = structure.documents
        variant = Variant(*structure[:2], False, float(softcap or 0), sinks, documents, documents)
        masks = Masks(_four_axes(keeps), _four_axes(position_bias), False, True)
        intercepted = replaced(ATTENTION) if wants_weights else None
        heads = _as_kernels_take(query, key, value, documents is not None)
        context, weights = variants.attend(
            *heads, masks, variant, dropout, scaling, wants_weights, module, intercepted
        )
        context = context.transpose(1, 2).reshape(-1, query.size(2), query.size(1), value.size(3))
    # Beside a bias, "sdpa" masks as "eager" does. A sink takes all the weight of an empty row.
    if (former != "sdpa" or position_bias is not None) and sinks is None:
        sees = structure.sees_any
        if keeps is not None and _differs_by_query(keeps):
            sees = keeps.any(3, keepdim=True)
        if sees is not None:
            context, weights = spread_empty_rows(context, weights, value, sees)
    return context.contiguous(), weights


def _is_plain(structure: Structure) -> bool:
    return structure.documents is None and structure[:2] in (CAUSAL[:2], EVERYTHING[:2])


def _four_axes(mask: Tensor | None) -> Tensor | None:
    return mask if mask is None or mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]


def _as_kernels_take(
    query: Tensor, key: Tensor, value: Tensor, packs: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if not variants.shapes_agree(query.shape, key.shape, value.shape):
        batch = max(query.size(0), key.size(0), value.size(0))
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
        if not variants.shapes_agree(query.shape, key.shape, value.shape):
            raise RuntimeError(f"{sdpa.describe_shapes(query, key, value)}, which do not agree")
    if packs:
        query, key, value = (
            x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value)
        )
    return query, key, value


def as_added(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """As "eager" takes it."""
    if mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def _without_ones(mask: Tensor | None) -> Tensor | None:
    """As "sdpa" takes it: padding that hides nothing is left out."""
    if mask is None or mask.dtype is not torch.bool or _differs_by_query(mask):
        return mask
    return None if can_read_back(mask) and mask.all() else mask


def read_mask(
    mask: Tensor | None,
    batch: int,
    queries: int,
    keys: int,
    *,
    takes_windows: bool,  # and documents
    takes_padding: bool = True,
) -> tuple[Tensor | None, Structure]:
    """The mask for the kernels, and the structure that they are to apply themselves."""
    if not isinstance(mask, LazyMask):
        return mask, EVERYTHING
    structure, shape = mask._structure, mask.shape
    fits = shape[2] == queries and shape[3] == keys
    if structure.documents is not None:
        fits = fits and shape[0] == batch
    fits = fits and (takes_windows or _is_plain(structure))
    if fits and (takes_padding or structure.padding is None) and is_unchanged(mask):
        return structure.padding, structure
    return as_dense(mask), EVERYTHING


def _differs_by_query(mask: Tensor) -> bool:
    """Any other bool mask has an empty row only in a sequence that has no real token yet."""
    return mask.dtype is torch.bool and mask.dim() == 4 and mask.size(2) > 1 and mask.stride(2) != 0


def spread_empty_rows(
    context: Tensor, weights: Tensor | None, value: Tensor, sees: Tensor
) -> tuple[Tensor, Tensor | None]:
    """A query that may see no key, as left padding is, gets equal weights, as under "eager".

    The kernels give it zeros. That would show in real tokens after a convolution or a recurrence.
    `sees` is [batch, 1 or heads, queries, 1].
    """
    mean = value.mean(2).to(context.dtype).repeat_interleave(context.size(2) // value.size(1), 1)
    context = torch.where(sees.transpose(1, 2), context, mean[:, None])
    return context, None if weights is None else torch.where(sees, weights, 1 / value.size(2))


AttentionInterface.register(NAME, attend)
masking_utils.AttentionMaskInterface.register(NAME, create_mask)
