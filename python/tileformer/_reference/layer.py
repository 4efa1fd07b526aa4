"""The fused layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._masks import Masks, beyond_lengths
from .attention import attend, dropped
from .gradients import differentiate
from .kernels import gather, spread, to_heads, to_tokens

_Maybe = Tensor | None
_aten = torch.ops.aten  # torch.nn.functional may have been patched since the forward
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": _aten.relu,
    "gelu": _aten.gelu,
    "gelu_tanh": partial(_aten.gelu, approximate="tanh"),
    "silu": _aten.silu,
}
# Each is a weight's place in layer::Parameter, where its bias follows it.
_IN, _OUT, _UP, _DOWN, _NORM1, _NORM2 = range(0, 12, 2)


def encoder_layer(
    x: Tensor,
    parameters: Sequence[Any],
    masks: Masks,
    starts: _Maybe,
    seed: _Maybe,
    options: _C.LayerOptions,
) -> Tensor:
    """`x` has the residual stream's dtype."""
    on_probabilities, after_attention, after_activation, after_feed_forward = options.dropout

    def weight_and_bias(place: int, dtype: torch.dtype) -> list[_Maybe]:
        return [None if p is None else p.to(dtype) for p in parameters[place : place + 2]]

    def project(x: Tensor, place: int) -> Tensor:
        dtype = options.autocast_dtype or x.dtype
        return _aten.linear(x.to(dtype), *weight_and_bias(place, dtype))

    def norm(x: Tensor, place: int) -> Tensor:
        affine, eps = weight_and_bias(place, torch.float32), options.eps[place == _NORM2]
        return _aten.layer_norm(x.float(), x.shape[-1:], *affine, eps).to(x.dtype)

    def among_tokens(qkv: Tensor) -> Tensor:
        """On [batch, length, :]."""
        query, key, value = to_heads(qkv, options.heads, 3, None)
        return to_tokens(attend(query, key, value, masks, None, on_probabilities, seed)[0][None])

    def attention(x: Tensor) -> Tensor:
        qkv = project(x, _IN)
        if starts is not None:
            rows = starts[:-1, None] + torch.arange(options.longest, device=x.device)
            rows = torch.where(rows < starts[1:, None], rows, x.size(1))
            context = gather(among_tokens(spread(qkv, rows)), rows, x.size(1))
        elif options.batch_first:
            context = among_tokens(qkv)
        else:
            context = among_tokens(qkv.transpose(0, 1)).transpose(0, 1)
        return dropped(project(context, _OUT), "attention_output", after_attention, seed)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _ACTIVATIONS[options.activation](project(x, _UP))
        branch = project(dropped(hidden, "activation", after_activation, seed), _DOWN)
        return dropped(branch, "feed_forward_output", after_feed_forward, seed)

    if options.norm_first:
        x = x + attention(norm(x, _NORM1))
        return x + feed_forward(norm(x, _NORM2))
    x = norm(x + attention(x), _NORM1)
    return norm(x + feed_forward(x), _NORM2)


def backward(
    grad_output: Tensor,
    saved_input: Tensor,
    tensors: Sequence[_Maybe],
    wanted: Sequence[bool],
    starts: _Maybe,
    seed: _Maybe,
    options: _C.LayerOptions,
) -> list[_Maybe]:
    """The gradients of the input and then of `tensors`, which are the parameters and both masks.

    Under autocast, a post-norm layer saves only the cast of its input, which stands in for it.
    """

    def run(x: Tensor, *tensors: _Maybe) -> tuple[Tensor]:
        *parameters, padding, general = tensors
        if starts is not None and padding is None:
            padding = beyond_lengths(starts, options.longest)
        masks = Masks(padding, general, options.causal)
        return (encoder_layer(x, parameters, masks, starts, seed, options),)

    input = _C.as_input(saved_input.to(grad_output.dtype), 0)
    return differentiate(run, (input, *tensors), wanted, (grad_output,))
