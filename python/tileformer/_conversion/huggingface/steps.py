"""A fused layer's call that goes on from its cache: a token, a draft, or a later turn.

A `Step` has what the call's checks found, and nothing of one layer, so it serves any like it.
"""

from typing import Any

import torch
from torch import Tensor

from ..._blocks import cached
from ..._blocks.call import Layers
from ..._blocks.description import attentions, from_text
from ..._decoding import fused as decoding
from ..._dispatch.attention import attend_by
from ..._dispatch.paths import AttentionCall, choose
from ..._dispatch.reading import at_path
from ..._ops.support import cast_for_autocast
from ..._ops.variant import Variant
from ..._runtime.tensors import autocast_dtype, needs_gradient
from ..._runtime.tracing import through_operators, untraced
from . import caches
from .attention import spread_empty_rows
from .call import Call
from .generation.rows import Rows
from .reader import head_size

# With one strided input, `torch.cat` copies a whole cache at a fifth of its speed. From this many
# elements in a layer's keys, that costs more than launching the copies that prevent it.
_LARGE_CACHE = 2**22


def why_not_a_step(layer: Any, x: Tensor, call: Call, arguments: dict[str, Any]) -> str | None:
    assert call.past is not None
    if not call.past.is_packed and through_operators():
        return "its cache holds tokens, and the call is compiled or watched"
    if torch.is_grad_enabled():
        given = [value for value in arguments.values() if isinstance(value, Tensor)]
        if needs_gradient((x, *given, *layer.parameters(), *caches.rows(call.cache))):
            return "it goes on from its cache, and needs a gradient"
    return None


def make_step(fused: Layers, x: Tensor, call: Call, others: tuple[Any, ...]) -> "Step":
    assert call.past is not None
    return (_PackedStep if call.past.is_packed else _PlainStep)(fused, x, call, others)


class Step:
    def __init__(self, fused: Layers, x: Tensor, call: Call, others: tuple[Any, ...]) -> None:
        self.descriptions = fused.descriptions
        self.common = fused[2:]  # the fields of `Layers` that follow its tensors
        self.memory, self.others = fused.memory, others  # the results that follow the output
        self.cache, self.own = call.cache, caches.parts(call.cache)[0]

    def run(self, layer: Any, tensors: Any, x: Tensor, index: int) -> Tensor:
        held = None if self.memory is None else self._held(layer)
        output = self._run(Layers(self.descriptions, (tensors,), *self.common), x, index, held)
        experts = layer.family.experts
        return output if experts is None else experts.run(layer, output)

    def _run(self, layer: Layers, x: Tensor, index: int, held: cached.Held | None) -> Tensor:
        raise NotImplementedError

    def _held(self, layer: Any) -> cached.Held:
        assert self.memory is not None
        row, part = layer.family.blocks[1], self.cache.cross_attention_cache
        attention = at_path(layer, row.module)
        index = attention.layer_idx
        if self.cache.is_updated.get(index):
            keys, values = part.layers[index].keys, part.layers[index].values
        else:
            projected = [at_path(layer, path)(self.memory.tokens) for path in row.first[1:]]
            heads = [y.unflatten(2, (-1, head_size(attention))).transpose(1, 2) for y in projected]
            keys, values = part.update(*heads, index)
            self.cache.is_updated[index] = True
        keys, values = cast_for_autocast(keys, values)
        return cached.Held(keys, values, self.memory.masks)


class _PlainStep(Step):
    """On a `DynamicCache`, which is updated as the children would update it."""

    def __init__(self, fused: Layers, x: Tensor, call: Call, others: tuple[Any, ...]) -> None:
        super().__init__(fused, x, call, others)
        attention = attentions(from_text(fused.descriptions[0]))[0]
        self.scale, self.variant = attention.scale, Variant(softcap=attention.softcap)
        size = attention.head_size or x.size(2) // attention.heads
        self.kind = choose(x, attention=AttentionCall(size)).attention
        self.sees = call.sees_any
        assert call.past is not None
        rows = x.size(0) * call.past.keys * (attention.key_heads or attention.heads)
        self.is_large = rows * size >= _LARGE_CACHE

    def _run(self, layer: Layers, x: Tensor, index: int, held: cached.Held | None) -> Tensor:
        q, k, v = cached.project(layer, x)
        k = caches.as_stock_keys(k, layer.rotation)
        if self.is_large:
            k, v = k.contiguous(), v.contiguous()
        k, v = self.own.update(k, v, index)
        context, _ = attend_by(self.kind, q, k, v, layer.masks, self.variant, 0.0, self.scale)
        context = context.transpose(1, 2)
        if self.sees is not None:
            context, _ = spread_empty_rows(context, None, v, self.sees)
        return cached.finish(layer, x, context, held)


class _PackedStep(Step):
    """On a `HuggingFaceCache`, which reads the mask itself."""

    def __init__(self, fused: Layers, x: Tensor, call: Call, others: tuple[Any, ...]) -> None:
        super().__init__(fused, x, call, others)
        heads, key_heads, size = _heads(fused.descriptions[0])
        batch, self.tokens, width = x.shape
        dtype = autocast_dtype(x.device.type) or x.dtype
        self.rows = Rows(batch, key_heads, size or width // heads, dtype, x.device)
        self.mask, self.has_bias = call.unread_mask, fused.masks.general is not None

    def _run(self, layer: Layers, x: Tensor, index: int, held: cached.Held | None) -> Tensor:
        own = self.own
        try:
            call = own._enter(index)
            stored, padding = own._admit(call, self.rows, self.tokens, self.mask, self.has_bias)
            output = decoding.run_cached(stored._layers[0], layer, x, padding, True, held)
        except BaseException:
            own._undo_call()
            raise
        own._leave(index, self.tokens, padding)
        return output


@untraced
def _heads(text: str) -> tuple[int, int, int | None]:
    attention = attentions(from_text(text))[0]
    return attention.heads, attention.key_heads or attention.heads, attention.head_size
