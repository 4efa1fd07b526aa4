"""Layers that are given `cache=`: fused, or composed with the cache for their attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks.call import Layers
from .._blocks.description import Description
from .._decoding.cache import KVCache
from .._decoding.fused import run_cached
from .._dispatch.children import PlainClasses, difference, is_plain_layer
from .._dispatch.fused import fuse
from .._dispatch.linear import linear
from .._dispatch.reading import Reader, read
from .._ops.masks import Masks, Rotation
from .._runtime.internals import count_dispatch_modes, member
from .._runtime.tensors import needs_gradient
from .._runtime.tracing import through_operators
from .attention import token_shape
from .reader import ATTENTIONS, describe, is_overridden

_CAUSAL = Masks(causal=True)


def fuse_cached(
    layers: Sequence[nn.Module], reader: Reader, x: Tensor, rotation: Rotation | None = None
) -> Layers | None:
    reason = None
    if torch.is_grad_enabled():
        tensors = [tensor for layer in layers for tensor in read(layer, reader)[1]]
        if needs_gradient((x, *(rotation or ()), *tensors)):
            reason = "it has a cache, and records a gradient; call it under torch.no_grad()"
    if not torch.compiler.is_compiling() and count_dispatch_modes():
        reason = "it has a cache, and a dispatch mode must see its operators"
    why_called = (lambda _: reason) if reason else None
    return fuse(layers, reader, x, lambda _: _CAUSAL, why_called, rotation=rotation, on_cache=True)


def run_layer(
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    padding: Tensor | None,
    is_causal: bool | None,
    cache: KVCache,
) -> Tensor:
    _check_call(src, is_causal, cache, layers=1)
    padding = _as_bool(padding)
    if fused := fuse_cached([layer], _describe_batch_first, src):
        return _run_fused(layer, fused, src, padding, cache)
    _check_attention(layer)

    def attend(x: Tensor) -> Tensor:
        return layer.dropout1(_self_attention(layer.self_attn, x, padding, cache))

    if layer.norm_first:
        x = src + attend(layer.norm1(src))
        return x + layer._ff_block(layer.norm2(x))
    x = layer.norm1(src + attend(src))
    return layer.norm2(x + layer._ff_block(x))


def run_stack(
    stack: nn.TransformerEncoder,
    plain_layers: PlainClasses,
    src: Tensor,
    padding: Tensor | None,
    is_causal: bool | None,
    cache: KVCache,
) -> Tensor:
    layers, norm, padding = list(member(stack, "layers")), member(stack, "norm"), _as_bool(padding)
    _check_call(src, is_causal, cache, len(layers))
    if _are_one_call(layers, plain_layers) and (
        fused := fuse_cached(layers, _describe_batch_first, src)
    ):
        output = _run_fused(layers[0], fused, src, padding, cache)
        return output if norm is None else norm(output)
    for layer in layers:  # before any of them changes the cache
        if type(layer) is nn.TransformerEncoderLayer:
            raise TypeError(
                "torch.nn's layers take no cache=; call tileformer.convert(model) first"
            )
        _check_attention(layer)
    output = src
    for index, layer in enumerate(layers):
        output = layer(output, src_key_padding_mask=padding, is_causal=True, cache=cache[index])
    return output if norm is None else norm(output)


def _describe_batch_first(layer: Any) -> Description | str:
    description = describe(layer)
    if isinstance(description, str):
        return description
    return Description(description.blocks, description.norm_first, True, description.save_memory)


def _are_one_call(layers: Sequence[nn.Module], plain_layers: PlainClasses) -> bool:
    """They must agree on the layout, which their descriptions no longer tell."""
    if through_operators() or not all(is_plain_layer(layer, plain_layers) for layer in layers):
        return False
    return len({getattr(member(each, "self_attn"), "batch_first", None) for each in layers}) == 1


def _run_fused(
    first: nn.Module, fused: Layers, src: Tensor, padding: Tensor | None, cache: KVCache
) -> Tensor:
    attention = member(first, "self_attn")
    batch, _ = token_shape(src, "src", attention.embed_dim, attention.batch_first)
    if batch is None:
        x, padding = src[None], None if padding is None else padding[None]
    else:
        x = src if attention.batch_first else src.transpose(0, 1)
    layers = [fused] if len(fused.descriptions) == 1 else fused.one_by_one()
    for layer, own in zip(layers, cache._layers, strict=True):
        x = run_cached(own, layer, x, padding, False)
    if batch is None:
        return x[0]
    return x if attention.batch_first else x.transpose(0, 1).contiguous()


def _self_attention(
    attention: nn.MultiheadAttention, x: Tensor, padding: Tensor | None, cache: KVCache
) -> Tensor:
    batch, _ = token_shape(x, "src", attention.embed_dim, attention.batch_first)
    packed = linear(x, attention.in_proj_weight, attention.in_proj_bias)
    if batch is None:
        packed, padding = packed[None], None if padding is None else padding[None]
    elif not attention.batch_first:
        packed = packed.transpose(0, 1)
    q, k, v = packed.unflatten(2, (3, attention.num_heads, attention.head_dim)).unbind(2)
    context = cache.attend(q, k, v, padding=padding).flatten(2)
    if batch is None:
        context = context[0]
    elif not attention.batch_first:
        context = context.transpose(0, 1)
    return linear(context, attention.out_proj.weight, attention.out_proj.bias)


def check_cache(cache: KVCache, layers: int) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}, but must be a tileformer.KVCache")
    if len(cache._layers) != layers:
        raise ValueError(
            f"the cache has {len(cache)} layers, but must have {layers}; cache[i] is one layer's"
        )


def _check_call(src: Tensor, is_causal: bool | None, cache: KVCache, layers: int) -> None:
    check_cache(cache, layers)
    if not is_causal:
        raise ValueError("cache= serves causal attention only, so it needs is_causal=True")
    if src.is_nested:
        raise ValueError("cache= takes src_key_padding_mask, not a NestedTensor")


def _check_attention(layer: nn.TransformerEncoderLayer) -> None:
    """The cache stands in for calling `self_attn`, so whatever that would add is refused."""
    attention = layer.self_attn
    if is_overridden(layer, "_sa_block"):
        reason = "_sa_block is overridden"
    elif (change := difference(attention, ATTENTIONS)) is not None:
        reason = f"self_attn {change}"
    elif attention.add_zero_attn or attention.bias_k is not None:
        reason = "self_attn has add_bias_kv or add_zero_attn"
    elif attention.training and attention.dropout > 0:
        reason = "self_attn applies dropout; call eval() first"
    else:
        return
    raise RuntimeError(f"cache= cannot serve this layer, because {reason}")


def _as_bool(padding: Tensor | None) -> Tensor | None:
    if padding is None or not padding.is_floating_point():
        return padding
    hidden = padding.isneginf()
    if not torch.all(hidden | (padding == 0)):
        raise ValueError("with cache=, a float src_key_padding_mask may hold only 0 and -inf")
    return hidden
