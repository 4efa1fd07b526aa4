"""What the operators count for in `FlopCounterMode`: as PyTorch's own of the same work do.

Each formula takes an operator's arguments, with shapes in place of tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from .._blocks.description import Attention, Projection, from_text, tensor_names
from .._blocks.operators import Arguments
from .._ops.operators.attention import INPUT_COUNT

_Shape = Sequence[int]
_STREAM, _MEMORY = "the stream", "the memory"
_EXTRAS = *["the masks"] * 2, *["the memory's masks"] * 2, *["the rotation"] * 2, _MEMORY
_ALL = Fraction(1)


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


class _Step(NamedTuple):
    flops: int  # of one product
    weights: Sequence[str]  # whose gradient is one more
    others: Sequence[str | None] = ()
    reads: str = _STREAM


def _layer_forward(input: _Shape, *arguments: Any, **_: Any) -> int:
    return sum(step.flops for step in _layer_steps(input, Arguments.of(arguments), backward=False))


def _layer_backward(grads: Sequence[_Shape], *arguments: Any, **_: Any) -> int:
    """A step passes a gradient back only if something before it wants one."""
    call = Arguments.of(arguments[2:])
    names = (_STREAM, *tensor_names(from_text(call.settings.text)), *_EXTRAS)
    wants = {name for name, is_wanted in zip(names, arguments[-1], strict=True) if is_wanted}
    total = 0
    for flops, weights, others, reads in _layer_steps(grads[0], call, backward=True):
        wants_own = not wants.isdisjoint((*weights, *others, reads))
        if weights:  # a product for the input, and one for the weight
            total += flops * ((reads in wants) + (not wants.isdisjoint(weights)))
        else:  # all of attention's backward, or none
            total += flops * wants_own
        if wants_own:
            wants.add(_STREAM)
    return total


def _layer_steps(tokens: _Shape, call: Arguments, *, backward: bool) -> Iterator[_Step]:
    """In the forward's order."""
    description, memory = from_text(call.settings.text), call.extras[-1]
    shapes = dict(zip(tensor_names(description), call.tensors, strict=True))

    def project(
        projection: Projection, share: Fraction = _ALL, reads: str = _STREAM
    ) -> Iterator[_Step]:
        """In cross-attention, the queries' share reads the stream, and the rest the memory."""
        rows = 2 * math.prod((memory if reads == _MEMORY else tokens)[:2])
        size = int(sum(math.prod(shapes[name]) for name in projection.weights) * share)
        yield _Step(rows * size, projection.weights, projection.biases, reads)
        for part, down, up, *_ in projection.adapters:
            if share == _ALL or (part > 0) == (reads == _MEMORY):
                yield _Step(rows * math.prod(shapes[down]), (down,), (), reads)
                yield _Step(rows * math.prod(shapes[up]), (up,))

    def attend(attention: Attention) -> Iterator[_Step]:
        """Each query head counts every key, as PyTorch's attention does under a window's mask."""
        cross, widths = attention.cross, attention.widths(tokens[2])
        queries = Fraction(widths[0], sum(widths))
        yield from project(attention.first, queries if cross else _ALL)
        if cross:
            yield from project(attention.first, 1 - queries, _MEMORY)
        keys = (memory if cross else tokens)[int(description.batch_first)]
        products = sum(_products(call.settings.attention, backward=backward))
        flops = products * 2 * math.prod(tokens[:2]) * widths[0] * keys
        norms = [name for head_norm in attention.head_norms for name in head_norm[:2]]
        yield _Step(flops, (), (_EXTRAS[2 * cross], *norms))

    for block in description.blocks:
        branch = block.branch
        if description.norm_first:
            yield _Step(0, (), block.norm[:2])
        yield from attend(branch) if isinstance(branch, Attention) else project(branch.first)
        yield from project(branch.last)
        after = block.output_norm if description.norm_first else block.norm
        yield _Step(0, (), (block.scale, *(() if after is None else after[:2])))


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
