"""What the operators count for in `FlopCounterMode`: as PyTorch's own of the same work do.

Each formula takes an operator's arguments, with shapes in place of tensors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .layer_plan import Plan

_Shape = Sequence[int]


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


def _attention(query: _Shape, key: _Shape, value: _Shape, kind: str, *, backward: bool) -> int:
    along_key, along_value = _products(kind, backward=backward)
    return 2 * math.prod(query[:3]) * key[2] * (along_key * key[3] + along_value * value[3])


def _attention_forward(*arguments: Any, **_: Any) -> int:
    query, key, value, *_others, kind = arguments[:7]
    return _attention(query, key, value, kind, backward=False)


def _attention_backward(*arguments: Any, **_: Any) -> int:
    query, key, value, *_others, kind = arguments[2:12]
    return _attention(query, key, value, kind, backward=True)


def _decode_attention(query: _Shape, keys: _Shape, *_: Any, **__: Any) -> int:
    """For every row that it is given, as attention under a mask counts."""
    return 4 * math.prod(query) * keys[1]


def _layer_steps(tokens: _Shape, arguments: Sequence[Any], *, backward: bool) -> list[int]:
    """One product with each of the four weights, and then attention."""
    plan = Plan(*arguments[15:25])
    scores_by_width = 2 * math.prod(tokens) * tokens[1 if plan.batch_first else 0]
    projections = [2 * tokens[0] * tokens[1] * math.prod(weight) for weight in arguments[0:8:2]]
    return [*projections, sum(_products(plan.attention, backward=backward)) * scores_by_width]


def _layer_forward(input: _Shape, *arguments: Any, **_: Any) -> int:
    return sum(_layer_steps(input, arguments, backward=False))


def _layer_backward(grad_output: _Shape, *arguments: Any, **_: Any) -> int:
    """A step passes a gradient back only if something before it wants one."""
    *projections, attention = _layer_steps(grad_output, arguments, backward=True)
    wanted, norm_first = arguments[-1], Plan(*arguments[15:25]).norm_first
    norm1, norm2, input, masks = any(wanted[8:10]), any(wanted[10:12]), wanted[12], wanted[13]
    joining_before = (
        input or (norm_first and norm1),
        masks,
        norm2 if norm_first else norm1,
        False,
    )
    total, passes_back = 0, False
    for index, flops in enumerate(projections):
        passes_back = passes_back or joining_before[index]
        total += flops * (passes_back + wanted[2 * index]) + attention * (index == 1) * passes_back
        passes_back = passes_back or any(wanted[2 * index : 2 * index + 2])
    return total


_FORMULAS: dict[str, Callable[..., int]] = {
    "attention_backward": _attention_backward,
    "attention_forward": _attention_forward,
    "batched_product": _batched_product,
    "decode_attention": _decode_attention,
    "encoder_layer_backward": _layer_backward,
    "encoder_layer_forward": _layer_forward,
    "encoder_layer_inference": _layer_forward,
    "linear_backward": _linear_backward,
    "linear_forward": _linear_forward,
}


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for name, formula in _FORMULAS.items():
        register_flop_formula(getattr(torch.ops.tileformer, name))(formula)
