"""The fused layer's operators.

A graph records `encoder_layer`. Only when that is lowered does it settle whether anything is saved,
so an exported program serves both inference and training. It lowers to `encoder_layer_inference`,
or to `encoder_layer_forward` and `_backward`, which are in `csrc/ops/layer/compiled.cpp`.
"""

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._autograd.support import kernels_for, save
from .._paths import needs_gradient
from .._reference import layer as reference
from . import kernels
from .layer_plan import Plan, Saved, allocate, for_training
from .library import define, draw_seed, mask_gradient

_Maybe = Tensor | None
# One argument each, since autograd passes over a list in which a tensor is None.
_PARAMETERS = ", ".join(
    f"Tensor? {child}_weight, Tensor? {child}_bias"
    for child in ("in_proj", "out_proj", "linear1", "linear2", "norm1", "norm2")
)
_TENSORS = f"{_PARAMETERS}, Tensor? padding, Tensor? general"
_OPTIONS = (
    "int heads, bool batch_first, bool norm_first, bool causal, bool save_memory, str activation, "
    "str attention, float[] eps, float[] dropout, ScalarType? autocast_dtype"
)
_OF_BOTH_PASSES = f"{_TENSORS}, Tensor? seed, {_OPTIONS}, int gate_words"
_WEIGHTS, _OF_LAYER, _MASKS, _SEED = slice(0, 8, 2), slice(12), slice(12, 14), 14

# torch.compile's cache on disk knows a graph by its operators' arguments. With this among them, it
# cannot hand one release's lowering to another.
LOWERING = zlib.crc32(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in ("layer.py", "layer_plan.py"))
)


def _encoder_layer(input: Tensor, *arguments: Any) -> Tensor:
    tensors, plan = arguments[:_SEED], Plan(*arguments[_SEED:-1])
    seed = draw_seed(input) if any(plan.dropout) else None
    if not needs_gradient((input, *tensors)):
        return _inference(input, *tensors, seed, *plan[:-1])
    return LoweredLayer.apply(for_training(plan, input, tensors[_WEIGHTS]), input, *tensors, seed)


class LoweredLayer(torch.autograd.Function):
    """Joins the two passes while a graph is traced. The compiled code calls them directly."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, input: Tensor, *tensors: _Maybe) -> Tensor:
        output, kept = _forward(input, *tensors, *plan)
        saved = dict(zip(plan.kept, kept, strict=True))
        if plan.saves_input(input):
            saved[plan.input_slot] = input
        ctx.plan = plan
        save(ctx, *tensors, *map(saved.get, range(Saved.COUNT)))
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[_Maybe, ...]:
        variables = ctx.saved_tensors
        tensors, saved = variables[: _SEED + 1], list(variables[_SEED + 1 :])
        wants_input, wants = ctx.needs_input_grad[1], ctx.needs_input_grad[2:]
        if kernels_for(kernels, *grads) is not kernels:
            gradients = reference.backward(
                grads[0],
                saved[ctx.plan.input_slot],
                tensors[:_SEED],
                (wants_input, *wants[:_SEED]),
                None,
                tensors[_SEED],
                ctx.plan.options(),
            )
            return None, *gradients, None
        wanted = [*wants[_OF_LAYER], wants_input, any(wants[_MASKS])]  # as layer::Differentiable
        results = iter(_backward(grads[0], *tensors, *ctx.plan[:-1], saved, wanted))
        *grad_parameters, grad_input, grad_scores = (next(results) if w else None for w in wanted)
        grad_masks = (
            mask_gradient(grad_scores, mask) if needed and grad_scores is not None else None
            for mask, needed in zip(tensors[_MASKS], wants[_MASKS], strict=True)
        )
        return None, grad_input, *grad_parameters, *grad_masks, None


def _fake_forward(input: Tensor, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
    plan = Plan(*arguments[_SEED + 1 :])
    output = input.new_empty(input.shape, dtype=plan.dtypes(input)[1])
    return output, [allocate(slot, plan, input, arguments[_WEIGHTS]) for slot in plan.kept]


def _fake_backward(grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    plan, wanted = Plan(*arguments[_SEED + 1 : -2]), arguments[-1]
    likes = zip((*arguments[_OF_LAYER], grad_output), wanted, strict=False)
    results = [like.new_empty(like.shape) for like, needed in likes if needed]
    return [*results, allocate(Saved.SOFTMAX, plan, grad_output, ())] if wanted[-1] else results


# torch.export cannot save a node whose list of results is unused, as the forward's would be.
_inference = define(
    "encoder_layer_inference",
    f"(Tensor input, {_OF_BOTH_PASSES}) -> Tensor",
    None,
    lambda *arguments: _fake_forward(*arguments)[0],
)
_forward = define(
    "encoder_layer_forward",
    f"(Tensor input, {_OF_BOTH_PASSES}, int[] kept) -> (Tensor, Tensor[])",
    None,
    _fake_forward,
)
_backward = define(
    "encoder_layer_backward",
    f"(Tensor grad_output, {_OF_BOTH_PASSES}, Tensor?[] saved, bool[] wanted) -> Tensor[]",
    None,
    _fake_backward,
)
torch.library.define(
    "tileformer::encoder_layer",
    f"(Tensor input, {_TENSORS}, {_OPTIONS}, int lowering) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded],
)
torch.library.impl("tileformer::encoder_layer", "CompositeImplicitAutograd", _encoder_layer)
encoder_layer = torch.ops.tileformer.encoder_layer.default
