"""Running `torch.nn`'s layers, an encoder's or a decoder's: fused, packed or by their children."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._blocks.call import Layers
from .._dispatch.feed_forward import run_split, splits_layers
from .._dispatch.fused import fuse
from .._dispatch.masks import MaskNames, ScoreShape, arrange, check_dtypes
from .._dispatch.padding import can_pack, plan_packing, run_decoders_packed, run_packed, run_zeroed
from .._dispatch.readback import read_once
from .._dispatch.reading import Reading
from .._ops.masks import Masks, Memory, causal_mask, hidden_positions
from .._runtime.internals import member
from .attention import MultiheadAttention, token_shape
from .reader import describe, describe_feed_forward, last_norm


class Side(NamedTuple):
    """A layer's own tokens or its memory, with the masks on attention to them, as given."""

    name: str
    mask_names: MaskNames
    tokens: Tensor
    padding: Tensor | None
    general: Tensor | None
    is_causal: bool

    def arranged(self, batch: int | None, heads: int, queries: int, keys: int) -> Masks:
        if self.padding is None and self.general is None:
            return Masks(None, None, self.is_causal)
        scores = ScoreShape(batch, heads, queries, keys)
        masks = self.padding, self.general
        return arrange(scores, *masks, self.mask_names, is_causal=self.is_causal)


def has_padding(own: Side, memory: Side | None) -> bool:
    return own.padding is not None or (memory is not None and memory.padding is not None)


def fuse_layers(
    layers: Sequence[nn.Module], own: Side, memory: Side | None = None
) -> Layers | None:
    def arrange_masks(reading: Reading) -> Masks:
        width = member(layers[0], "self_attn").embed_dim
        batch, length = token_shape(own.tokens, own.name, width, reading.description.batch_first)
        return own.arranged(batch, reading.heads, length, length)

    if memory is None:
        return fuse(layers, describe, own.tokens, arrange_masks)

    def arrange_memory(reading: Reading) -> Memory:
        batch, queries, keys = _cross_shape(own, memory, reading.description.batch_first)
        return Memory(memory.tokens, memory.arranged(batch, reading.heads, queries, keys))

    fused = fuse(layers, describe, own.tokens, arrange_masks, arrange_memory=arrange_memory)
    if fused:  # stock's decoder leaves this to its children, and a replaced one may take any dtype
        for side in (own, memory):
            check_dtypes(own.tokens, side.padding, side.general, side.mask_names)
    return fused


def run_one_layer(layer: Any, own: Side, memory: Side | None = None) -> Tensor:
    fused = fuse_layers([layer], own, memory)
    if not (layer.skip_padding and has_padding(own, memory)):
        return fused.run(own.tokens) if fused else _compose(layer, own, memory)
    if fused and can_pack():
        return pack_and_run(layer, fused, own, memory)

    batch_first = _is_batch_first(layer)
    if memory is not None and memory.padding is not None:
        memory = memory._replace(tokens=_checked_and_zeroed(memory, batch_first))
        if fused and fused.memory:
            fused = fused._replace(memory=fused.memory._replace(tokens=memory.tokens))

    def run(x: Tensor) -> Tensor:
        return fused.run(x) if fused else _compose(layer, own._replace(tokens=x), memory)

    if own.padding is None:
        return run(own.tokens)
    check_dtypes(own.tokens, own.padding, None, own.mask_names)
    return run_zeroed(run, own.tokens, own.padding, batch_first, own.mask_names)


def _compose(layer: Any, own: Side, memory: Side | None) -> Tensor:
    if not splits_layers():
        return layer._call_children(own, memory)

    def call_children(twin: Any) -> Tensor:
        return twin._call_children(own, memory)

    entrance = last_norm(layer) if layer.norm_first else "_ff_block"
    return run_split(layer, call_children, entrance, describe_feed_forward, "linear1")


def pack_and_run(asker: nn.Module, layers: Layers, own: Side, memory: Side | None) -> Tensor:
    """At least one of the sides has a padding mask."""
    x, padding = own.tokens, own.padding
    if memory is None:
        assert padding is not None
        return run_packed(layers, x, plan_packing(asker, layers, x, padding))
    if padding is None:
        assert memory.padding is not None
        batch, length = token_shape(x, own.name, x.size(-1), layers.batch_first)
        sizes = 1 if batch is None else batch, 1, 1, length

        def hiding_nothing() -> Tensor:
            return torch.zeros(sizes, dtype=torch.bool, device=x.device)

        # One tensor for all of a model's layers, which then share its plan.
        padding = read_once(asker, memory.padding, hiding_nothing, f"no padding in {length}")
        layers = layers._replace(masks=layers.masks._replace(padding=padding))
    return run_decoders_packed(asker, layers, x, padding, memory.padding)[0]


def zeroed(tokens: Tensor, padding: Tensor | None, batch_first: bool) -> Tensor:
    """At the padded positions. TorchScript compiles this."""
    if padding is None:
        return tokens
    hidden = hidden_positions(padding)
    return tokens.masked_fill((hidden if batch_first else hidden.t()).unsqueeze(-1), 0.0)


def mask_for_child(attention: nn.Module, queries: Tensor, side: Side) -> Tensor | None:
    """Only tileformer's attention is causal by the hint alone."""
    if side.general is not None or not side.is_causal or isinstance(attention, MultiheadAttention):
        return side.general
    if queries.is_nested:
        return None
    axis = -2 if getattr(attention, "batch_first", False) else 0
    mask = causal_mask(queries.size(axis), side.tokens.size(axis), queries)
    return mask if side.padding is None or side.padding.is_floating_point() else mask.isinf()


def _cross_shape(own: Side, memory: Side, batch_first: bool) -> tuple[int | None, int, int]:
    """The batch size, the queries and the keys. The exception types are stock's."""
    sizes, others = own.tokens.shape, memory.tokens.shape
    if len(others) == len(sizes) and others[-1] == sizes[-1]:
        axis = 1 if batch_first else 0
        if len(sizes) == 2:
            return None, sizes[0], others[0]
        if others[1 - axis] == sizes[1 - axis]:
            return sizes[1 - axis], sizes[axis], others[axis]
    raise (RuntimeError if len(others) == len(sizes) else AssertionError)(
        f"{memory.name} has shape {tuple(others)}, but may differ from {own.name}'s, "
        f"{tuple(sizes)}, only in its length"
    )


def _checked_and_zeroed(side: Side, batch_first: bool) -> Tensor:
    tokens = side.tokens
    batch, length = token_shape(tokens, side.name, tokens.size(-1), batch_first)
    check_dtypes(tokens, side.padding, None, side.mask_names)
    side._replace(general=None).arranged(batch, 1, length, length)
    return zeroed(tokens, side.padding, batch_first)


def _is_batch_first(layer: nn.Module) -> bool:
    """A replaced attention may not say."""
    of_the_other = getattr(member(layer, "multihead_attn"), "batch_first", False)
    return getattr(member(layer, "self_attn"), "batch_first", of_the_other)
