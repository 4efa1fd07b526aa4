"""`TransformerBlock`: the pre-norm layer of Llama and its kin, for a model of one's own."""

import math
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._decoding.cache import KVCache
from .._decoding.fused import run_cached
from .._dispatch.feed_forward import run_split, splits_layers
from .._dispatch.fused import fuse
from .._dispatch.interception import context_parallel
from .._dispatch.masks import MaskNames, ScoreShape, arrange
from .._dispatch.padding import can_pack, plan_packing, run_packed, run_zeroed
from .._ops.masks import Masks, Rotation
from .._runtime.internals import member
from .._runtime.sharding import arrived
from .._runtime.tensors import needs_gradient
from .._runtime.tracing import can_leave_graph, outside_graph
from .attention import token_shape
from .block_parts import BlockAttention, BlockFeedForward
from .block_reader import describe_block, describe_feed_forward, describe_rotating_block
from .cached_forward import check_cache, fuse_cached
from .norm import LayerNorm, RMSNorm
from .rotary import checked_rotation, rotation_after, rotation_for

_NAMES = MaskNames("padding_mask", "")
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}


class TransformerBlock(nn.Module):
    """Self-attention and a feed-forward block, each after a norm, on [batch, length, d_model].

    Its children are named as in transformers' Llama layer, or with `qk_norm` Qwen3's, whose
    `state_dict` it loads. `window` counts the query's own key. `dropout` acts on the attention
    weights and on each branch's output. `skip_padding`, `save_memory` and `fp8` are as for
    `convert`.
    """

    fp8 = False  # for a pickle from before the option

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        norm: str = "rms",
        eps: float = 1e-6,
        activation: str | Callable[[Tensor], Tensor] = "silu",
        gated: bool = True,
        bias: bool = False,
        qk_norm: bool = False,
        rope_theta: float | None = 10000.0,
        causal: bool = True,
        window: int | None = None,
        dropout: float = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        skip_padding: bool = False,
        save_memory: bool = False,
        fp8: bool = False,
    ) -> None:
        super().__init__()
        _check_counts(d_model=d_model, nhead=nhead, dim_feedforward=dim_feedforward)
        optional = {"kv_heads": kv_heads, "head_size": head_size, "window": window}
        _check_counts(**{name: count for name, count in optional.items() if count is not None})
        kv_heads, head_size = _heads(d_model, nhead, kv_heads, head_size)
        _check_rotation(rope_theta, head_size)
        if norm not in ("rms", "layer"):
            raise ValueError(f"norm is {norm!r}, but must be 'rms' or 'layer'")
        if not callable(activation):
            if activation not in _ACTIVATIONS:
                raise ValueError(
                    f"activation is {activation!r}, but must be a function or one of "
                    f"{tuple(_ACTIVATIONS)}"
                )
            activation = _ACTIVATIONS[activation]()

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        linear = partial(nn.Linear, bias=bias, **place)
        norm_class: Any = RMSNorm if norm == "rms" else partial(LayerNorm, bias=bias)
        make_norm = partial(norm_class, eps=eps, **place)
        self.d_model, self.kv_heads, self.head_size = int(d_model), kv_heads, head_size
        self.rope_theta = None if rope_theta is None else float(rope_theta)
        self.skip_padding, self.save_memory, self.fp8 = skip_padding, save_memory, fp8
        self.self_attn = BlockAttention(
            linear,
            make_norm if qk_norm else None,
            width=d_model,
            heads=nhead,
            kv_heads=kv_heads,
            head_size=head_size,
            causal=bool(causal),
            window=None if window is None else int(window),
            dropout=float(dropout),
        )
        self.mlp = BlockFeedForward(
            linear, activation, width=d_model, hidden=dim_feedforward, gated=gated
        )
        self.input_layernorm = make_norm(d_model)
        self.post_attention_layernorm = make_norm(d_model)
        self.resid_attn_dropout, self.resid_mlp_dropout = nn.Dropout(dropout), nn.Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        *,
        padding_mask: Tensor | None = None,
        positions: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        cache: KVCache | None = None,
    ) -> Tensor:
        """In `padding_mask`, True is padding.

        `positions` count from 0, or from the cache's lengths, unless they are given.
        `position_embeddings`, which is `(cos, sin)`, takes the place of the block's own rotation.
        """
        arguments = arrived(x), padding_mask, positions, position_embeddings, cache
        packs = padding_mask is not None and self.skip_padding and x.is_cuda
        if packs and can_leave_graph():
            return outside_graph(_run, self, *arguments)
        return _run(self, *arguments)

    def _cached_heads(self) -> tuple[int, int]:
        """For `KVCache.for_model`."""
        return self.kv_heads, self.head_size


def _run(
    block: TransformerBlock,
    input: Tensor,
    given_padding: Tensor | None,
    positions: Tensor | None,
    tables: tuple[Tensor, Tensor] | None,
    cache: KVCache | None,
) -> Tensor:
    if input.is_nested:
        raise TypeError("TransformerBlock takes padding_mask, not a NestedTensor")
    batch, length = token_shape(input, "x", block.d_model, batch_first=True)
    hidden = _checked_padding(given_padding, batch, length)  # with the scores' four axes
    x, padding = input, given_padding
    if batch is None:
        x, padding = x[None], None if padding is None else padding[None]
    if cache is not None:
        check_cache(cache, layers=1)
    rotation = _rotation(block, x, padding, positions, tables, cache)
    reader = describe_block if rotation is None else describe_rotating_block

    def why_called(_: nn.Module) -> str | None:
        return "position_embeddings need a gradient" if needs_gradient(rotation or ()) else None

    def arrange_masks(_: object) -> Masks:
        return Masks(hidden, None, bool(member(block, "self_attn").is_causal))

    if cache is None:
        fused = fuse([block], reader, x, arrange_masks, why_called, rotation=rotation)
    elif fused := fuse_cached([block], reader, x, rotation):
        member(block, "self_attn").check_cache(cache)

    def run(x: Tensor) -> Tensor:
        if not fused and splits_layers():
            children = partial(_call_children, x=x, padding=padding, rotation=rotation, cache=cache)
            norm = "post_attention_layernorm"
            return run_split(block, children, norm, describe_feed_forward, "mlp")
        if not fused:
            return _call_children(block, x, padding, rotation, cache)
        if cache is None:
            return fused.run(x)
        return run_cached(cache._layers[0], fused, x, padding, False)

    if padding is None or given_padding is None or not block.skip_padding:
        output = run(x)
    elif fused and cache is None and can_pack():
        output = run_packed(fused, x, plan_packing(block, fused, x, given_padding))
    else:
        output = run_zeroed(run, x, padding, True, _NAMES)
    return output.squeeze(0) if batch is None else output


def _call_children(
    block: TransformerBlock,
    x: Tensor,
    padding: Tensor | None,
    rotation: Rotation | None,
    cache: KVCache | None,
) -> Tensor:
    tables = None if rotation is None else (rotation.cos, rotation.sin)
    attended = block.self_attn(
        block.input_layernorm(x), padding_mask=padding, position_embeddings=tables, cache=cache
    )
    x = x + block.resid_attn_dropout(attended)
    return x + block.resid_mlp_dropout(block.mlp(block.post_attention_layernorm(x)))


def _checked_padding(padding: Tensor | None, batch: int | None, length: int) -> Tensor | None:
    if padding is None:
        return None
    if not isinstance(padding, Tensor) or padding.dtype is not torch.bool:
        found = padding.dtype if isinstance(padding, Tensor) else type(padding).__name__
        raise TypeError(
            f"padding_mask is {found}, but must be a tensor of torch.bool in which True is "
            "padding, such as `attention_mask == 0`"
        )
    scores = ScoreShape(batch, 1, length, length)
    return arrange(scores, padding, None, _NAMES, is_causal=False).padding


def _rotation(
    block: TransformerBlock,
    x: Tensor,
    padding: Tensor | None,
    positions: Tensor | None,
    tables: tuple[Tensor, Tensor] | None,
    cache: KVCache | None,
) -> Rotation | None:
    if tables is not None:
        if positions is not None:
            raise ValueError("give positions or position_embeddings, but not both")
        return checked_rotation(tables, x, block.head_size)
    if block.rope_theta is None:
        return None
    if positions is None and context_parallel():
        raise ValueError(
            "under context_parallel a rank's tokens do not count from 0, so TransformerBlock needs "
            "positions or position_embeddings; shard them with the input"
        )
    if positions is None and cache is not None:
        return rotation_after(cache, x, padding, block.rope_theta, block.head_size)
    return rotation_for(block, x, positions, block.rope_theta, block.head_size)


def _check_counts(**counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or int(count) < 1:
            raise ValueError(f"{name} is {count!r}, but must be a positive integer")


def _heads(width: int, heads: int, kv_heads: int | None, size: int | None) -> tuple[int, int]:
    """The number of key heads, and the head size."""
    if size is None and width % heads:
        raise ValueError(f"nhead is {heads}, but must divide d_model, {width}, without a head_size")
    if kv_heads is not None and heads % kv_heads:
        raise ValueError(f"kv_heads is {kv_heads}, but must divide nhead, {heads}")
    return int(kv_heads or heads), int(size or width // heads)


def _check_rotation(theta: float | None, head_size: int) -> None:
    if theta is not None and not 0 < theta < math.inf:
        raise ValueError(f"rope_theta is {theta}, but must be positive and finite, or None")
    if theta is not None and head_size % 2:
        raise ValueError(f"the head size is {head_size}, but must be even unless rope_theta=None")
