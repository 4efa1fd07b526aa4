"""A described layer as an operator.

A graph records `layer`. Only when that is lowered does it settle whether anything is saved, so an
exported program serves both inference and training. It lowers to `layer_inference`, or to
`layer_forward` and `layer_backward`, which run the very plans that a plain call does.
"""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._ops.operators import kernels
from .._ops.operators.library import define, define_composite, draw_seed
from .._ops.support import kernels_for, save
from .._runtime import extension
from .._runtime.tensors import needs_gradient
from . import reference
from .description import from_text, has_dropout, projections, tensor_names

_Maybe = Tensor | None
_TENSORS = "Tensor[] tensors, Tensor? padding, Tensor? general"
_SETTINGS = (
    "str description, str attention, bool causal, bool true_keeps, ScalarType? autocast_dtype"
)
_OF_BOTH_PASSES = f"{_TENSORS}, Tensor? seed, {_SETTINGS}"

# torch.compile's cache on disk knows a graph by its operators' arguments. With this among them, it
# cannot hand one build's lowering, with its size of the saved bytes, to another.
LOWERING = zlib.crc32(Path(__file__).read_bytes(), extension.build_number())


class Settings(NamedTuple):
    """The operators take these in this order."""

    text: str
    attention: str
    causal: bool
    true_keeps: bool
    autocast: torch.dtype | None

    def options(self) -> _C.LayerOptions:
        return _C.LayerOptions(*self[1:], 0)

    def problem(self, input: Tensor, tensors: Sequence[Tensor]) -> _C.Problem:
        """For one token: what is saved does not depend on how many there are."""
        description = from_text(self.text)
        named = dict(zip(tensor_names(description), tensors, strict=True))
        inner = [int(named[block.branch.last.weights[0]].size(1)) for block in description.blocks]
        gpu = torch.cuda.get_device_properties(input.device)
        facts = 10 * gpu.major + gpu.minor, gpu.multi_processor_count
        sizes, dtypes = (1, 1, int(input.size(2))), [tensor.dtype for tensor in tensors]
        return _C.Problem(
            self.text, sizes, inner, input.dtype, dtypes, self.options(), *facts, 0, None
        )

    def parts(self) -> list[list[int]]:
        """The places of the tensors that have one gradient, among the input and the tensors."""
        description = from_text(self.text)
        places = {name: 1 + index for index, name in enumerate(tensor_names(description))}
        groups = (names for projection in projections(description) for names in projection)
        return [[places[name] for name in names] for names in groups if len(names) > 1]


def lower(
    input: Tensor, tensors: Sequence[Tensor], padding: _Maybe, general: _Maybe, settings: Settings
) -> Tensor:
    seed = draw_seed(input) if has_dropout(from_text(settings.text)) else None
    if needs_gradient((input, *tensors, padding, general)):
        return _Lowered.apply(settings, seed, input, *tensors, padding, general)
    return inference(input, tensors, padding, general, seed, *settings)


class _Lowered(torch.autograd.Function):
    """Joins the two passes while a graph is traced. The compiled code calls them directly."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, seed: _Maybe, input: Tensor, *others: Any) -> Tensor:
        *tensors, padding, general = others
        output, saved = _forward(input, tensors, padding, general, seed, *settings)
        ctx.settings, ctx.input_dtype = settings, input.dtype
        saves_input = settings.problem(input, tensors).saves_input()
        save(ctx, input if saves_input else None, saved, seed, *others)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[_Maybe, ...]:
        input, saved, seed, *others = ctx.saved_tensors
        settings, needed = ctx.settings, ctx.needs_input_grad[2:]
        if kernels_for(kernels, *grads) is not kernels:
            source, options = saved if input is None else input, settings.options()
            arguments = settings.text, others, needed, None, seed, options
            return None, None, *reference.backward(grads[0], source, *arguments)
        wanted, groups = list(needed), settings.parts()
        for places in groups:
            for place in places:
                wanted[place] = place == places[0] and any(needed[p] for p in places)
        arguments = others[:-2], *others[-2:], seed, *settings
        results = iter(_backward(grads[0], input, saved, *arguments, ctx.input_dtype, wanted))
        gradients = [next(results) if is_wanted else None for is_wanted in wanted]
        for places in groups:
            if (whole := gradients[places[0]]) is not None:
                for place, part in zip(places, whole.chunk(len(places)), strict=True):
                    gradients[place] = part
        return None, None, *(g if n else None for g, n in zip(gradients, needed, strict=True))


def _run_forward(saves: bool, input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, padding, general, seed, text, *others = arguments
    options = _C.LayerOptions(*others, 0)  # type: ignore[call-arg]
    return _C.layer_forward(input, text, tensors, (padding, general), seed, options, saves)


def _run_backward(grad: Tensor, input: _Maybe, saved: Tensor, *arguments: Any) -> list[Tensor]:
    """`wanted` counts the input, the tensors and the masks. So do the results, if wanted."""
    tensors, padding, general, seed, text, *others, input_dtype, wanted = arguments
    masks, options = (padding, general), _C.LayerOptions(*others, 0)  # type: ignore[call-arg]
    gradients = _C.layer_backward(
        grad, input, input_dtype, saved, text, tensors, masks, seed, options, wanted
    )
    return [g.contiguous() for g, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def _fake_inference(input: Tensor, *arguments: Any) -> Tensor:
    settings = Settings(*arguments[4:])
    norm_first = from_text(settings.text).norm_first
    stays = settings.autocast is None or (norm_first and settings.autocast == input.dtype)
    return input.new_empty(input.shape, dtype=input.dtype if stays else torch.float32)


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    settings = Settings(*arguments[4:])
    fixed, for_each_token, for_each_score = settings.problem(input, arguments[0]).saved_size()
    if for_each_score:
        length, step = input.size(int(from_text(settings.text).batch_first)), _C.score_pitch(1)
        for_each_token += for_each_score * ((length + step - 1) // step * step)
    size = fixed + for_each_token * math.prod(input.shape[:2])
    return _fake_inference(input, *arguments), input.new_empty(size, dtype=torch.uint8)


def _fake_backward(grad: Tensor, input: _Maybe, saved: Tensor, *arguments: Any) -> list[Tensor]:
    tensors, padding, general, _, *settings, input_dtype, wanted = arguments
    counts = {places[0]: len(places) for places in Settings(*settings).parts()}
    return [
        like.new_empty(
            (counts.get(place, 1) * like.size(0), *like.shape[1:]),
            dtype=like.dtype if place else input_dtype,
        )
        for place, like in enumerate((grad, *tensors, padding, general))
        if wanted[place]
    ]


inference = define(
    "layer_inference",
    f"(Tensor input, {_OF_BOTH_PASSES}) -> Tensor",
    lambda *arguments: _run_forward(False, *arguments)[0],
    _fake_inference,
)
_forward = define(
    "layer_forward",
    f"(Tensor input, {_OF_BOTH_PASSES}) -> (Tensor, Tensor)",
    lambda *arguments: _run_forward(True, *arguments),
    _fake_forward,
)
_backward = define(
    "layer_backward",
    f"(Tensor grad_output, Tensor? input, Tensor saved, {_OF_BOTH_PASSES}, "
    "ScalarType input_dtype, bool[] wanted) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
layer = define_composite(
    "layer",
    f"(Tensor input, {_TENSORS}, {_SETTINGS}, int lowering) -> Tensor",
    lambda input, tensors, padding, general, *settings: lower(
        input, tensors, padding, general, Settings(*settings[:-1])
    ),
)
