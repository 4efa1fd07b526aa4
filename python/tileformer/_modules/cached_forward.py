"""The layer and the stack, given `cache=`: the composed path, with the cache for its attention."""

import torch
from torch import Tensor, nn

from .._decoding.cache import KVCache
from .._dispatch.children import difference
from .._dispatch.linear import linear
from .._dispatch.paths import choose
from .attention import token_shape
from .reader import ATTENTIONS, is_overridden


def run_layer(
    layer: nn.TransformerEncoderLayer,
    src: Tensor,
    padding: Tensor | None,
    is_causal: bool | None,
    cache: KVCache,
) -> Tensor:
    _check_call(src, is_causal, cache, layers=1)
    _check_attention(layer)
    choose(src, module=layer, unfused_because="it has a cache")
    padding = _as_bool(padding)

    def attend(x: Tensor) -> Tensor:
        return layer.dropout1(_self_attention(layer.self_attn, x, padding, cache))

    if layer.norm_first:
        x = src + attend(layer.norm1(src))
        return x + layer._ff_block(layer.norm2(x))
    x = layer.norm1(src + attend(src))
    return layer.norm2(x + layer._ff_block(x))


def run_stack(
    stack: nn.TransformerEncoder,
    src: Tensor,
    padding: Tensor | None,
    is_causal: bool | None,
    cache: KVCache,
) -> Tensor:
    _check_call(src, is_causal, cache, len(stack.layers))
    for layer in stack.layers:  # before any of them changes the cache
        if type(layer) is nn.TransformerEncoderLayer:
            raise TypeError(
                "torch.nn's layers take no cache=; call tileformer.convert(model) first"
            )
        _check_attention(layer)
    output, padding = src, _as_bool(padding)
    for index, layer in enumerate(stack.layers):
        output = layer(output, src_key_padding_mask=padding, is_causal=True, cache=cache[index])
    return output if stack.norm is None else stack.norm(output)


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
    if len(cache) != layers:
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
