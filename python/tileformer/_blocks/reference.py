"""A description on PyTorch's operators, with the kernels' own dropout masks.

It is what the kernels are tested against, what each reader is tested against, and the backward
where the kernels cannot take it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._ops.masks import Masks, Memory, Rotation, Sequences
from .._ops.reference.attention import attend, dropped, widened
from .._ops.reference.gradients import differentiate
from .._ops.reference.kernels import gather, spread, to_heads, to_tokens
from .._ops.variant import Variant
from .description import (
    SITES_OF_A_SEED,
    Attention,
    Block,
    Description,
    FeedForward,
    Norm,
    Projection,
    Sites,
    adapter_site,
    block_sites,
    from_text,
    tensor_names,
)

_Maybe = Tensor | None
_aten = torch.ops.aten  # torch.nn.functional may have been patched since the forward
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": _aten.relu,
    "gelu": _aten.gelu,
    "gelu_tanh": partial(_aten.gelu, approximate="tanh"),
    "silu": _aten.silu,
    "quick_gelu": lambda x: x * _aten.sigmoid(1.702 * x),
}
# After a description's tensors, a call has two masks, the memory's two, the rotation's cosines and
# sines, and the memory.
EXTRA_COUNT = 7


def _rounded_to_fp8(x: Tensor, axes: tuple[int, ...] = (-1,)) -> Tensor:
    """To E4M3, under the power of two that puts the largest magnitude along `axes` in [128, 256).

    An inf or a NaN makes NaN of all that shares its scale.
    """
    largest = x.abs().amax(axes, keepdim=True).double().clamp_min(1e-300)
    scale = 256 * largest.frexp().mantissa / largest
    return ((x * scale).to(torch.float8_e4m3fn).double() / scale).to(widened(x).dtype)


class _Fp8Product(torch.autograd.Function):
    """`x @ weight.T` and its two gradients, each from rounded operands, in float32 or wider.

    The kernels may scale parts of a row apart, which moves only elements under 2^-13 of its
    largest. They may also save a gate's two halves in FP8, which is not modelled here.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x = _rounded_to_fp8(x)
        ctx.save_for_backward(x, weight)
        return x @ _rounded_to_fp8(weight).to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), grad = ctx.saved_tensors, _rounded_to_fp8(grad)
        grad_x = grad @ _rounded_to_fp8(weight, (0, 1)).to(grad.dtype)
        return grad_x, grad.flatten(0, -2).T @ x.flatten(0, -2)


@dataclass
class Reference:
    description: Description
    tensors: Mapping[str, Tensor]
    masks: Masks = field(default_factory=Masks)
    autocast: torch.dtype | None = None
    seed: _Maybe = None
    sequences: Sequences | None = None
    memory: Memory | None = None
    rotation: Rotation | None = None
    heeds_fp8: bool = True  # otherwise no projection is rounded to it
    # Left by a call, for each attention: the projections of the tokens that it attends to. Their
    # last axis ends with the keys, after any norm and rotation, and then the values.
    keys: list[Tensor] = field(default_factory=list)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has three axes, and the residual stream's dtype."""
        norm_first, self.keys = self.description.norm_first, []
        for index, block in enumerate(self.description.blocks):
            branch, sites = block.branch, block_sites(index)
            y = self._normalise(x, block.norm) if norm_first else x
            if isinstance(branch, FeedForward):
                y = self._drop(self._activate(y, branch), sites.inner, branch.dropout)
            else:
                y = self._attend(y, branch, sites.inner)
            x = x + self._join(self._project(y, branch.last), block, sites)
            x = x if norm_first else self._normalise(x, block.norm)
        return x

    def _seeded(self, site: int) -> tuple[int, _Maybe]:
        """One of the seeds, and the site among its own."""
        index, site = divmod(site, SITES_OF_A_SEED)
        return site, None if self.seed is None else self.seed[index : index + 1]

    def _drop(self, x: Tensor, site: int, rate: float) -> Tensor:
        site, seed = self._seeded(site)
        return dropped(x, site, rate, seed)

    def _activate(self, x: Tensor, branch: FeedForward) -> Tensor:
        activation, product = _ACTIVATIONS[branch.activation], self._project(x, branch.first)
        if not branch.gated:
            return activation(product)
        gate, other = product.chunk(2, -1)
        return activation(gate) * other

    def _join(self, branch: Tensor, block: Block, sites: Sites) -> Tensor:
        if block.output_norm is not None:
            branch = self._normalise(branch, block.output_norm)
        branch = self._drop(branch, sites.join, block.dropout)
        if block.scale is not None:
            branch = branch * self.tensors[block.scale]
        if not block.drop_path:
            return branch
        axis = 0 if self.description.batch_first else 1
        factors = self._drop(branch.new_ones(branch.size(axis), 1), sites.path, block.drop_path)
        return branch * factors.unsqueeze(1 - axis)

    def _project(self, x: Tensor, projection: Projection, outputs: slice = slice(None)) -> Tensor:
        """`outputs` picks among the query, the key and the value."""
        dtype = self.autocast or x.dtype
        weights = [self.tensors[name] for name in projection.weights]
        weights = [weights[0].T] if projection.transposed else weights
        starts = [0, *accumulate(weight.size(0) for weight in weights)]
        biases = [
            self.tensors[name] if name else weight.new_zeros(weight.size(0))
            for name, weight in zip(projection.biases, weights, strict=False)
        ]
        first, end, _ = outputs.indices(starts[-1])
        bias = torch.cat(biases)[outputs].to(dtype) if biases else None
        weight = torch.cat(weights)[outputs]
        if projection.fp8 and self.heeds_fp8:
            y = _Fp8Product.apply(x.to(dtype), weight)
            y = (y if bias is None else y + bias).to(dtype)
        else:
            y = _aten.linear(x.to(dtype), weight.to(dtype), bias)
        for adapter in projection.adapters:
            left, right = starts[adapter.part] - first, end - starts[adapter.part + 1]
            if left < 0 or right < 0:
                continue
            down, up = (self.tensors[name] for name in (adapter.down, adapter.up))
            own = self.autocast or down.dtype
            site = adapter_site(self.description, adapter)
            inner = _aten.linear(self._drop(x.to(own), site, adapter.dropout), down.to(own))
            term = _aten.linear(inner, up.to(own)) * adapter.scale
            y = (y + _aten.constant_pad_nd(term, (left, right))).to(dtype)
        return y

    def _normalise(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.kind == "none":
            return x
        wide = widened(x)
        weight, bias = (self.tensors[name].to(wide.dtype) if name else None for name in norm[:2])
        if weight is not None and norm.weight_offset:
            weight = weight + norm.weight_offset
        if norm.kind == "layer":
            return _aten.layer_norm(wide, x.shape[-1:], weight, bias, norm.eps).to(x.dtype)
        y = wide * _aten.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).to(x.dtype)

    def _prepare_heads(self, x: Tensor, attention: Attention, which: int, size: int) -> Tensor:
        """The queries (0) or the keys (1), by token."""
        heads = x.unflatten(-1, (x.size(-1) // size, size))
        if attention.head_norms:
            heads = self._normalise(heads, attention.head_norms[which])
        if attention.rotates:
            assert self.rotation is not None
            cos, sin = (table[:, :, None] for table in self.rotation)
            turned, rest = widened(heads).split([cos.size(-1), size - cos.size(-1)], -1)
            a, b = turned.chunk(2, -1)
            heads = torch.cat([turned * cos + torch.cat([-b, a], -1) * sin, rest], -1)
        return heads.flatten(-2).to(x.dtype)

    def _attend(self, x: Tensor, attention: Attention, site: int) -> Tensor:
        widths = attention.widths(x.size(-1))
        size = widths[0] // attention.heads
        if attention.cross:
            assert self.memory is not None
            source, masks, sequences = self.memory
            query = self._project(x, attention.first, slice(widths[0]))
            key, value = self._project(source, attention.first, slice(widths[0], None)).chunk(2, -1)
        else:
            masks, sequences = self.masks, self.sequences
            query, key, value = self._project(x, attention.first).split(widths, -1)
        query, key = (
            self._prepare_heads(y, attention, i, size) for i, y in enumerate((query, key))
        )
        self.keys.append(torch.cat([key, value] if attention.cross else [query, key, value], -1))
        query, key, value = (
            to_heads(self._by_batch(y, own), y.size(-1) // size, 1, None)[0]
            for y, own in ((query, self.sequences), (key, sequences), (value, sequences))
        )
        masks = masks if sequences is None else sequences.with_their_ends(masks)
        site, seed = self._seeded(site)
        variant = Variant(*attention.window, softcap=attention.softcap)
        context, _ = attend(
            query, key, value, masks, attention.scale, attention.dropout, seed, site, variant
        )
        tokens = to_tokens(context[None])
        if self.sequences is not None:
            return gather(tokens, self.sequences.rows(x.size(1)), x.size(1))
        return self._by_batch(tokens, None)

    def _by_batch(self, tokens: Tensor, sequences: Sequences | None) -> Tensor:
        if sequences is not None:
            return spread(tokens, sequences.rows(tokens.size(1)))
        return tokens if self.description.batch_first else tokens.transpose(0, 1)


def backward(
    grads: Sequence[_Maybe],
    input_or_saved: Tensor,
    text: str,
    tensors: Sequence[_Maybe],
    wanted: Sequence[bool],
    starts: Sequence[_Maybe],
    seed: _Maybe,
    options: _C.LayerOptions,
) -> list[_Maybe]:
    """The gradients of the input, and then of `tensors`: the description's, and the extra ones.

    `grads` are the output's, and those of any keys that were returned. These are the gradients of
    the layer without FP8, which FP8's stand for: rounding has no derivative to take again.
    """
    description, input, grad_output = from_text(text), input_or_saved, grads[0]
    assert grad_output is not None
    if input.dtype is torch.uint8:  # these bytes begin with a cast of the input, in its stead
        cast = None if description.norm_first else options.autocast_dtype
        dtype = cast or grad_output.dtype
        input = input[: grad_output.numel() * dtype.itemsize].clone().view(dtype)
        input = input.view(grad_output.shape)
    sequences, memory_sequences = (
        None if own is None else Sequences(own, longest)
        for own, longest in zip(starts, options.longest, strict=True)
    )

    def run(x: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        named = dict(zip(tensor_names(description), tensors[:-EXTRA_COUNT], strict=True))
        padding, general, memory_padding, memory_general, cos, sin, source = tensors[-EXTRA_COUNT:]
        causal, memory_causal = options.causal
        masks = Masks(padding, general, causal, options.true_keeps)
        memory_masks = Masks(memory_padding, memory_general, memory_causal, options.true_keeps)
        memory = Memory(source, memory_masks, memory_sequences)
        call = masks, options.autocast_dtype, seed, sequences, memory, Rotation(cos, sin)
        layer = Reference(description, named, *call, heeds_fp8=False)
        return [layer(x), *layer.keys][: len(grads)]

    input = _C.as_input(input.to(grad_output.dtype), 0)
    return differentiate(run, (input, *tensors), wanted, grads)
