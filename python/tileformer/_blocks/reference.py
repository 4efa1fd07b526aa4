"""A description on PyTorch's operators, with the kernels' own dropout masks.

It is what the kernels are tested against, what each reader is tested against, and the backward
where the kernels cannot take it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .. import _C
from .._ops.masks import Masks, Sequences
from .._ops.reference.attention import attend, dropped, widened
from .._ops.reference.gradients import differentiate
from .._ops.reference.kernels import gather, spread, to_heads, to_tokens
from .description import (
    Attention,
    Description,
    FeedForward,
    Norm,
    Projection,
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
}


@dataclass
class Reference:
    description: Description
    tensors: Mapping[str, Tensor]
    masks: Masks = field(default_factory=Masks)
    autocast: torch.dtype | None = None
    seed: _Maybe = None
    sequences: Sequences | None = None

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has three axes, and the residual stream's dtype."""
        norm_first = self.description.norm_first
        for index, (norm, branch, rate) in enumerate(self.description.blocks):
            inner_site, join_site = 2 * index, 2 * index + 1
            y = self._project(self._normalise(x, norm) if norm_first else x, branch.first)
            if isinstance(branch, FeedForward):
                y = dropped(
                    _ACTIVATIONS[branch.activation](y), inner_site, branch.dropout, self.seed
                )
            else:
                y = self._attend(y, branch, inner_site)
            x = x + dropped(self._project(y, branch.last), join_site, rate, self.seed)
            x = x if norm_first else self._normalise(x, norm)
        return x

    def _project(self, x: Tensor, projection: Projection) -> Tensor:
        dtype = self.autocast or x.dtype
        weight, bias = (
            torch.cat([self.tensors[name] for name in names]).to(dtype) if names else None
            for names in projection
        )
        return _aten.linear(x.to(dtype), weight, bias)

    def _normalise(self, x: Tensor, norm: Norm) -> Tensor:
        wide = widened(x)
        weight, bias = (self.tensors[name].to(wide.dtype) if name else None for name in norm[:2])
        return _aten.layer_norm(wide, x.shape[-1:], weight, bias, norm.eps).to(x.dtype)

    def _attend(self, qkv: Tensor, attention: Attention, site: int) -> Tensor:
        def by_batch(qkv: Tensor, masks: Masks) -> Tensor:
            query, key, value = to_heads(qkv, attention.heads, 3, None)
            context, _ = attend(query, key, value, masks, None, attention.dropout, self.seed, site)
            return to_tokens(context[None])

        if self.sequences is not None:
            rows = self.sequences.rows(qkv.size(1))
            masks = self.sequences.with_their_ends(self.masks)
            return gather(by_batch(spread(qkv, rows), masks), rows, qkv.size(1))
        if self.description.batch_first:
            return by_batch(qkv, self.masks)
        return by_batch(qkv.transpose(0, 1), self.masks).transpose(0, 1)


def backward(
    grad_output: Tensor,
    input_or_saved: Tensor,
    text: str,
    tensors: Sequence[_Maybe],
    wanted: Sequence[bool],
    starts: _Maybe,
    seed: _Maybe,
    options: _C.LayerOptions,
) -> list[_Maybe]:
    """The gradients of the input, and then of `tensors`: the description's, and both masks."""
    description, input = from_text(text), input_or_saved
    if input.dtype is torch.uint8:  # these bytes begin with a cast of the input, in its stead
        cast = None if description.norm_first else options.autocast_dtype
        dtype = cast or grad_output.dtype
        input = input[: grad_output.numel() * dtype.itemsize].clone().view(dtype)
        input = input.view(grad_output.shape)
    sequences = None if starts is None else Sequences(starts, options.longest)

    def run(x: Tensor, *tensors: Tensor) -> tuple[Tensor]:
        named = dict(zip(tensor_names(description), tensors[:-2], strict=True))
        masks = Masks(tensors[-2], tensors[-1], options.causal, options.true_keeps)
        return (Reference(description, named, masks, options.autocast_dtype, seed, sequences)(x),)

    input = _C.as_input(input.to(grad_output.dtype), 0)
    return differentiate(run, (input, *tensors), wanted, (grad_output,))
