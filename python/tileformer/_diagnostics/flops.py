"""What the operators count for in `FlopCounterMode`: as PyTorch's own of the same work do.

Each formula takes an operator's arguments, with shapes in place of tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._blocks.description import Attention, Projection, from_text, tensor_names
from .._blocks.operators import Settings
from .._ops.operators.attention import INPUT_COUNT

_Shape = Sequence[int]
_MASKS = "the masks"


def _products(attention: str, *, backward: bool) -> tuple[int, int]:
    """How many products of the scores' size run along a key's width, and along a value's."""
    if not backward:
        return 1, 1
    return (2, 2) if attention == "materialised" else (3, 2)  # tiles compute their scores again


def _linear_forward(input: _Shape, weight: _Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(input) * weight[0]


def _linear_backward(grad: _Shape, input: Any, weight: Any, *_: Any, **__: Any) -> int:
    return sum(2 * math.prod(grad) * other[-1] for other in (input, weight) if other is not None)


def _batched_product(a: _Shape, *_: Any, out_shape: _Shape) -> int:
    return 2 * math.prod(a) * out_shape[-1]


def _attention(inputs: Sequence[Any], settings: Sequence[Any], *, backward: bool) -> int:
    """Packed queries count against the longest sequence's keys."""
    query, key, value, *_, key_starts, _ = inputs
    keys = key[2] if key_starts is None else settings[-1]
    along_key, along_value = _products(settings[0], backward=backward)
    return 2 * math.prod(query[:3]) * keys * (along_key * key[3] + along_value * value[3])


def _attention_forward(*arguments: Any, **_: Any) -> int:
    return _attention(arguments[:INPUT_COUNT], arguments[INPUT_COUNT:], backward=False)


def _attention_backward(grad_out: _Shape, grad_weights: Any, *arguments: Any, **_: Any) -> int:
    return _attention(arguments[:INPUT_COUNT], arguments[INPUT_COUNT + 3 : -1], backward=True)


def _decode_attention(query: _Shape, keys: _Shape, *_: Any, **__: Any) -> int:
    """For every row that it is given, as attention under a mask counts."""
    return 4 * math.prod(query) * keys[1]


def _layer_forward(input: _Shape, tensors: Sequence[_Shape], *arguments: Any, **_: Any) -> int:
    steps = _layer_steps(input, tensors, Settings(*arguments[3:8]), backward=False)
    return sum(flops for flops, _ in steps)


def _layer_backward(grad_output: _Shape, *arguments: Any, **_: Any) -> int:
    """A step passes a gradient back only if something before it wants one."""
    tensors, settings, wanted = arguments[2], Settings(*arguments[6:11]), arguments[-1]
    names = (*tensor_names(from_text(settings.text)), _MASKS, _MASKS)
    wants = {name for name, is_wanted in zip(names, wanted[1:], strict=True) if is_wanted}
    total, passes_back = 0, wanted[0]
    for flops, owned in _layer_steps(grad_output, tensors, settings, backward=True):
        wants_own = not wants.isdisjoint(owned)
        if owned == (_MASKS,):  # all of attention's backward, or none
            total += flops * (passes_back or wants_own)
        else:  # a product for the input, and one for the weight
            total += flops * (passes_back + (owned[0] in wants))
        passes_back = passes_back or wants_own
    return total


def _layer_steps(
    tokens: _Shape, tensors: Sequence[_Shape], settings: Settings, *, backward: bool
) -> Iterator[tuple[int, tuple[str | None, ...]]]:
    """In the forward's order: a step's operations for one product, and its tensors' names."""
    description = from_text(settings.text)
    shapes = dict(zip(tensor_names(description), tensors, strict=True))

    def project(projection: Projection) -> tuple[int, tuple[str, ...]]:
        weights = sum(math.prod(shapes[name]) for name in projection.weights)
        return 2 * tokens[0] * tokens[1] * weights, (*projection.weights, *projection.biases)

    for norm, branch, _ in description.blocks:
        if description.norm_first:
            yield 0, norm[:2]
        yield project(branch.first)
        if isinstance(branch, Attention):
            scores_by_width = 2 * math.prod(tokens) * tokens[int(description.batch_first)]
            yield sum(_products(settings.attention, backward=backward)) * scores_by_width, (_MASKS,)
        yield project(branch.last)
        if not description.norm_first:
            yield 0, norm[:2]


_FORMULAS: dict[str, Callable[..., int]] = {
    "attention": _attention_forward,
    "attention_gradients": _attention_backward,
    "batched_product": _batched_product,
    "decode_attention": _decode_attention,
    "layer_backward": _layer_backward,
    "layer_forward": _layer_forward,
    "layer_inference": _layer_forward,
    "linear_backward": _linear_backward,
    "linear_forward": _linear_forward,
}


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for name, formula in _FORMULAS.items():
        register_flop_formula(getattr(torch.ops.tileformer, name))(formula)
