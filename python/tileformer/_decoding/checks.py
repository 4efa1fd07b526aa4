"""The checks of what a layer's cache is given. They read nothing of it that ever changes."""

import math

import torch
from torch import Tensor

from .functions import check_device, softmax_scale
from .layer_cache import LayerCache
from .scoring import Scoring


def check_tokens(layer: LayerCache, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
    (batch, heads, size), shape = layer.sizes, k.shape
    if v.shape != shape or (*shape[:1], *shape[2:]) != (batch, heads, size):
        raise ValueError(
            f"k has shape {tuple(shape)} and v has {tuple(v.shape)}, but this cache takes "
            f"[{batch}, tokens, {heads}, {size}]: its batch, tokens, its KV heads and head size"
        )
    if v.dtype != k.dtype or not k.is_floating_point():
        raise TypeError(f"k is {k.dtype} and v is {v.dtype}, but they need one floating dtype")
    if padding is not None and (padding.dtype is not torch.bool or padding.shape != shape[:2]):
        raise ValueError(
            f"padding is {padding.dtype} of shape {tuple(padding.shape)}, but must be torch.bool "
            f"of shape {tuple(shape[:2])}: the new tokens alone"
        )
    check_device(layer.device, "the cache", k=k, v=v, padding=padding)


def check_queries(q: Tensor, k: Tensor) -> None:
    if (
        q.dim() != 4
        or q.shape[:2] != k.shape[:2]
        or q.size(2) % k.size(2)
        or q.size(3) != k.size(3)
    ):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but must have k's {tuple(k.shape)}, "
            "with any multiple of its heads"
        )
    if q.dtype != k.dtype:
        raise TypeError(f"q is {q.dtype}, but must be k's {k.dtype}")
    check_device(k.device, "the cache", q=q)


def checked_scoring(
    q: Tensor, scale: float | None, softcap: float | None, sinks: Tensor | None, bias: Tensor | None
) -> Scoring:
    batch, tokens, heads, size = q.shape
    if softcap is not None and not 0 <= softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, but must be finite, and positive or 0 for none")
    if sinks is not None:
        if not isinstance(sinks, Tensor) or not sinks.is_floating_point():
            found = sinks.dtype if isinstance(sinks, Tensor) else f"a {type(sinks).__name__}"
            raise TypeError(f"sinks is {found}, but must be a floating point tensor")
        if sinks.shape != (heads,):
            raise ValueError(
                f"sinks has shape {tuple(sinks.shape)}, but must have one logit for each of the "
                f"{heads} heads"
            )
        check_device(q.device, "the cache", sinks=sinks)
    if bias is not None:
        check_bias(bias, batch, heads, tokens, q.device)
    return Scoring(softmax_scale(scale, size), float(softcap or 0), sinks, bias)


def check_bias(bias: Tensor, batch: int, heads: int, tokens: int, device: torch.device) -> None:
    shape = bias.shape
    fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, heads)
    if not (fits and shape[2] == tokens and bias.is_floating_point()):
        raise ValueError(
            f"the bias is {bias.dtype} of shape {tuple(shape)}, but must be floating point, of "
            f"shape [1 or {batch}, 1 or {heads}, {tokens}, keys]"
        )
    check_device(device, "the cache", bias=bias)
