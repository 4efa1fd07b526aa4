"""Attention with windows, caps, sinks and packed sequences, and its choice of path."""

import math
import numbers

import torch
from torch import Tensor, nn

from .._ops import attention as kernels
from .._ops import stock_attention
from .._ops.masks import Masks, Sequences
from .._ops.offsets import check_offsets
from .._ops.support import cast_for_autocast
from .._ops.variant import UNBOUNDED, Variant
from .._runtime.tensors import can_read_back
from .interception import context_parallel
from .paths import AttentionCall, choose


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Tensor:
    """On [B, S, H, D], or with `cu_seqlens` on [tokens, H, D]. `k` and `v` may have fewer heads.

    The last query is aligned with the last key. It sees `window=(left, right)` keys beside that
    one, where -1 or None is no bound. `sinks` is one more logit in each head's softmax.
    """
    is_packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    _check_shapes(q, k, v, is_packed)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be from 0 to 1")
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be finite, and positive or 0 for none")
    if sinks is not None and (sinks.shape != (q.size(-2),) or not sinks.is_floating_point()):
        raise ValueError(
            f"sinks is {sinks.dtype} of shape {tuple(sinks.shape)}, but must have one floating "
            f"point logit for each of the {q.size(-2)} heads"
        )
    queries = keys = None
    if is_packed:
        queries = _sequences(q, cu_seqlens_q, max_seqlen_q, "q")
        keys = _sequences(k, cu_seqlens_k, max_seqlen_k, "k")
        if len(queries.starts) != len(keys.starts):
            raise ValueError(
                f"cu_seqlens_q has {len(queries.starts)} offsets and cu_seqlens_k has "
                f"{len(keys.starts)}, but they must have as many"
            )
        q, k, v = q[None], k[None], v[None]
    variant = Variant(*_reach(window), True, float(softcap or 0), sinks, queries, keys)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    context, _ = attend(q, k, v, Masks(causal=causal), variant, dropout_p, scale)
    context = context.transpose(1, 2).contiguous()
    return context.squeeze(0) if is_packed else context


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    variant: Variant,
    dropout: float,
    scale: float | None,
    need_weights: bool = False,
    module: nn.Module | None = None,
    intercepted: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """On [batch, heads, length, size] tensors whose shapes agree, on behalf of `module`."""
    if reason := context_parallel():
        if feature := _beyond_context_parallel(query, key, masks, variant, need_weights):
            raise RuntimeError(
                f"context_parallel cannot serve attention with {feature}: each rank would attend "
                "to its own tokens alone"
            )
        intercepted, variant = reason, Variant()
    if variant.softcap and any(m is not None and m.is_floating_point() for m in masks[:2]):
        intercepted = intercepted or "the kernels take soft-capped scores with bool masks only"
    head_size = max(query.size(3), value.size(3))
    call = AttentionCall(head_size, need_weights, dropout > 0, variant.only_for_tiles())
    others = key, value, masks.padding, masks.general, variant.sinks
    kind = choose(query, others, module=module, attention=call, stock_because=intercepted).attention
    return attend_by(kind, query, key, value, masks, variant, dropout, scale, need_weights)


def _beyond_context_parallel(
    query: Tensor, key: Tensor, masks: Masks, variant: Variant, need_weights: bool
) -> str | None:
    if need_weights:
        return "its probabilities returned"
    if variant.left != UNBOUNDED or variant.right != UNBOUNDED:
        return "a window"
    if masks.padding is not None or masks.general is not None:
        return "a mask"
    if masks.causal and query.size(2) != key.size(2):
        return "causality, and other numbers of queries and keys"
    return variant.only_for_tiles()


def attend_by(
    kind: str,  # as chosen for the call: none is PyTorch's operators
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: Masks,
    variant: Variant,
    dropout: float,
    scale: float | None,
    need_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if not kind:
        return stock_attention.attend(
            query, key, value, masks, dropout, need_weights, scale, variant
        )
    query, key, value = cast_for_autocast(query, key, value)
    if kind == "materialised":
        key, value = stock_attention.repeat_heads(query, key, value)
    return kernels.attention(
        query,
        key,
        value,
        masks,
        kind=kind,
        dropout=dropout,
        scale=scale,
        variant=variant,
        need_weights=need_weights,
    )


def shapes_agree(query: torch.Size, key: torch.Size, value: torch.Size) -> bool:
    """As [batch, heads, length, size], where query heads may share a key head."""
    if not len(query) == len(key) == len(value) == 4:
        return False
    batch, heads, length, size = key
    fits_values = value[0] == batch and value[1] == heads and value[2] == length
    shares_heads = heads > 0 and query[1] > 0 and query[1] % heads == 0
    return fits_values and shares_heads and query[0] == batch and query[3] == size


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, is_packed: bool) -> None:
    shapes = [(1, *x.shape) if is_packed else x.shape for x in (q, k, v)]
    if not shapes_agree(*(torch.Size((*s[:1], *s[2:0:-1], *s[3:])) for s in shapes)):
        form = "[tokens, H, D] with cu_seqlens" if is_packed else "[B, S, H, D]"
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}, but "
            f"must be {form}: k with q's B and D, and an H that divides q's; v as k, but for D"
        )


def _reach(window: tuple[int | None, int | None] | None) -> tuple[int, int]:
    if window is None:
        return UNBOUNDED, UNBOUNDED
    if isinstance(window, tuple | list) and len(window) == 2:
        left, right = (UNBOUNDED if side is None else side for side in window)
        if all(isinstance(side, numbers.Integral) and side >= UNBOUNDED for side in (left, right)):
            return int(left), int(right)
    raise ValueError(
        f"window is {window!r}, but must be (left, right), each a number of keys, or -1 or None "
        "for no bound"
    )


def _sequences(tokens: Tensor, starts: Tensor | None, longest: int | None, axis: str) -> Sequences:
    name = f"cu_seqlens_{axis}"
    if not isinstance(starts, Tensor) or starts.dtype not in (torch.int32, torch.int64):
        found = starts.dtype if isinstance(starts, Tensor) else repr(starts)
        raise TypeError(f"{name} is {found}, but must be a tensor of torch.int32 or torch.int64")
    if starts.dim() != 1 or len(starts) == 0:
        raise ValueError(f"{name} has shape {tuple(starts.shape)}, but must be [sequences + 1]")
    if can_read_back(starts):
        longest = None if longest is None else int(longest)
        longest = min(check_offsets(starts, tokens.size(0), longest, axis), tokens.size(0))
    starts = starts.to(tokens.device, torch.int32)
    return Sequences(starts, tokens.size(0) if longest is None else longest)
