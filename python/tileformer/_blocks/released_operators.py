"""The operators that 0.1.0's exported programs name, as adapters to `layer`."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from .._ops.operators.library import define_composite
from .description import (
    Attention,
    Block,
    Description,
    FeedForward,
    Norm,
    Projection,
    tensor_names,
    to_text,
)
from .operators import Settings, inference, lower
from .reference import EXTRA_COUNT

_OWNERS = "in_proj", "out_proj", "linear1", "linear2", "norm1", "norm2"
_NAMES = [f"{owner}_{part}" for owner in _OWNERS for part in ("weight", "bias")]
_TENSORS = ", ".join(f"Tensor? {name}" for name in (*_NAMES, "padding", "general"))
_OPTIONS = (
    "int heads, bool batch_first, bool norm_first, bool causal, bool save_memory, str activation, "
    "str attention, float[] eps, float[] dropout, ScalarType? autocast_dtype"
)
_OF_BOTH_PASSES = f"{_TENSORS}, Tensor? seed, {_OPTIONS}, int gate_words"
_LATER_EXTRAS = (None,) * (EXTRA_COUNT - 2)  # it has the first two, which are the masks


def _described(parameters: Sequence[Any], options: Sequence[Any]) -> tuple[list[Tensor], Settings]:
    heads, batch_first, norm_first, causal, save_memory, activation, kind, eps, rates = options[:9]
    named = dict(zip(_NAMES, parameters, strict=True))
    names = [None if named[name] is None else name for name in _NAMES]
    into, out, up, down = (
        Projection((_NAMES[i],), (_NAMES[i + 1],) if names[i + 1] else ()) for i in range(0, 8, 2)
    )
    blocks = (
        Block(Norm(names[8], names[9], eps[0]), Attention(into, heads, rates[0], out), rates[1]),
        Block(
            Norm(names[10], names[11], eps[1]),
            FeedForward(up, activation, rates[2], down),
            rates[3],
        ),
    )
    description = Description(blocks, norm_first, batch_first, save_memory)
    tensors = [named[name] for name in tensor_names(description)]
    return tensors, Settings(to_text(description), kind, causal, False, False, options[9], False)


def _layer(input: Tensor, *arguments: Any) -> Tensor:
    tensors, settings = _described(arguments[:12], arguments[14:])
    return lower(input, tensors, (*arguments[12:14], *_LATER_EXTRAS), settings)[0]


def _forward(input: Tensor, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
    """A decomposed program holds this, and asks it to keep nothing."""
    if arguments[-1]:
        _refuse()
    tensors, settings = _described(arguments[:12], arguments[15:])
    extras = *arguments[12:14], *_LATER_EXTRAS
    return inference(input, tensors, *extras, arguments[14], *settings)[0], []


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(
        "this graph was compiled for training with tileformer 0.1.0; compile it again, after "
        "clearing torch.compile's cache if need be"
    )


define_composite(
    "encoder_layer", f"(Tensor input, {_TENSORS}, {_OPTIONS}, int lowering) -> Tensor", _layer
)
define_composite(
    "encoder_layer_forward",
    f"(Tensor input, {_OF_BOTH_PASSES}, int[] kept) -> (Tensor, Tensor[])",
    _forward,
)
define_composite(
    "encoder_layer_backward",
    f"(Tensor grad_output, {_OF_BOTH_PASSES}, Tensor?[] saved, bool[] wanted) -> Tensor[]",
    _refuse,
)
