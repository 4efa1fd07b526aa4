"""The fused layer's operators.

A graph records `encoder_layer`. Only when that is lowered does it settle whether anything is saved,
so an exported program serves both inference and training.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._autograd.support import needs_gradient
from .attention import unpadded
from .layer_plan import Plan, Saved, allocate, decode, for_training
from .library import define, draw_seed, mask_gradient

_Maybe = Tensor | None
# One argument each, since autograd passes over a list in which a tensor is None.
_PARAMETERS = ", ".join(
    f"Tensor? {child}_weight, Tensor? {child}_bias"
    for child in ("in_proj", "out_proj", "linear1", "linear2", "norm1", "norm2")
)
_TENSORS = f"{_PARAMETERS}, Tensor? padding, Tensor? general"
_WEIGHTS, _OF_LAYER, _MASKS, _SEED = slice(0, 8, 2), slice(12), slice(12, 14), 14


def _encoder_layer(input: Tensor, *arguments: Any) -> Tensor:
    tensors, (*options, autocast) = arguments[:_SEED], arguments[_SEED:]
    plan = Plan(*options, autocast and str(autocast).removeprefix("torch."))  # type: ignore[call-arg]
    if needs_gradient((input, *tensors)):
        plan = for_training(plan, input, tensors[_WEIGHTS])
    seed = draw_seed(input) if any(plan.dropout) else None
    return forward(plan.encode(), input, *tensors, seed)[0]


def _has_gates(plan: Plan, tokens: Tensor, weights: Sequence[Tensor]) -> bool:
    """A block that is narrow for most token counts need not be so for this one."""
    return plan.narrow_gate_words(tokens, tokens.size(0) * tokens.size(1), len(weights[2])) > 0


def _forward(text: str, input: Tensor, *tensors: Any) -> tuple[Tensor, list[Tensor]]:
    plan, options = decode(text)
    output, saved = _C.encoder_layer_forward(
        input, tensors[_OF_LAYER], tensors[_MASKS], tensors[_SEED], options, bool(plan.kept)
    )
    if plan.gate_words and not _has_gates(plan, input, tensors[_WEIGHTS]):
        unread = allocate(Saved.ACTIVATION_TRACE, plan, input, tensors[_WEIGHTS])
        saved[Saved.ACTIVATION_TRACE] = unread.zero_()
    kept = []
    for slot in plan.kept:
        tensor = saved[slot]
        if tensor is None:
            raise RuntimeError(
                f"tileformer: the layer was compiled to save a tensor (number {slot}) that it "
                f"does not have for an input of shape {tuple(input.shape)}"
            )
        kept.append(tensor.contiguous())
    return output, kept


def _fake_forward(text: str, input: Tensor, *tensors: Any) -> tuple[Tensor, list[Tensor]]:
    plan, _ = decode(text)
    output = input.new_empty(input.shape, dtype=plan.dtypes(input)[1])
    return output, [allocate(slot, plan, input, tensors[_WEIGHTS]) for slot in plan.kept]


def _backward(
    text: str, wanted: list[bool], grad_output: Tensor, kept: list[Tensor], *tensors: Any
) -> list[Tensor]:
    plan, options = decode(text)
    saved: list[_Maybe] = [None] * Saved.COUNT
    for slot, tensor in zip((*plan.kept, plan.input_slot), kept, strict=False):
        saved[slot] = tensor  # type: ignore[index]
    if plan.gate_words and not _has_gates(plan, grad_output, tensors[_WEIGHTS]):
        saved[Saved.ACTIVATION_TRACE] = None
    parameters = tensors[_OF_LAYER]
    *gradients, grad_scores = _C.encoder_layer_backward(
        grad_output, parameters, tensors[_MASKS], tensors[_SEED], options, saved, wanted
    )
    # A GEMM writes its operands' dtype or float32, and a weight may have a third.
    results: list[Any] = [
        gradient if gradient is None or gradient.dtype is like.dtype else gradient.to(like.dtype)
        for gradient, like, needed in zip(
            gradients, (*parameters, grad_output), wanted, strict=False
        )
        if needed
    ]
    if wanted[-1]:
        results.append(unpadded(grad_scores))
    return results


def _fake_backward(
    text: str, wanted: list[bool], grad_output: Tensor, kept: list[Tensor], *tensors: Any
) -> list[Tensor]:
    plan, _ = decode(text)
    likes = zip((*tensors[_OF_LAYER], grad_output), wanted, strict=False)
    results = [like.new_empty(like.shape) for like, needed in likes if needed]
    return [*results, allocate(Saved.SOFTMAX, plan, grad_output, ())] if wanted[-1] else results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]) -> None:
    ctx.text, input, *tensors = inputs
    kept = output[1]
    ctx.mark_non_differentiable(*kept)
    ctx.set_materialize_grads(False)
    is_input_saved = decode(ctx.text)[0].input_slot is not None
    ctx.save_for_backward(*tensors, *kept, *[input] * is_input_saved)


def _differentiate(ctx: Any, grad_output: _Maybe, _: object) -> tuple[_Maybe, ...]:
    _C.refuse_double_backward()
    if grad_output is None:
        return (None,) * len(ctx.needs_input_grad)
    variables = ctx.saved_tensors
    tensors, kept = variables[: _SEED + 1], variables[_SEED + 1 :]
    if not kept:
        raise RuntimeError("tileformer: this graph was lowered for inference, and has no backward")
    wants_input, wants = ctx.needs_input_grad[1], ctx.needs_input_grad[2:]
    wanted = [*wants[_OF_LAYER], wants_input, any(wants[_MASKS])]  # as layer::Differentiable
    results = iter(backward(ctx.text, wanted, grad_output, list(kept), *tensors))
    *grad_parameters, grad_input, grad_scores = (next(results) if w else None for w in wanted)
    grad_masks = (
        mask_gradient(grad_scores, mask) if needed and grad_scores is not None else None
        for mask, needed in zip(tensors[_MASKS], wants[_MASKS], strict=True)
    )
    return None, grad_input, *grad_parameters, *grad_masks, None


forward = define(
    "encoder_layer_forward",
    f"(str plan, Tensor input, {_TENSORS}, Tensor? seed) -> (Tensor, Tensor[])",
    _forward,
    _fake_forward,
)
backward = define(
    "encoder_layer_backward",
    f"(str plan, bool[] wanted, Tensor grad_output, Tensor[] saved, {_TENSORS}, Tensor? seed) "
    "-> Tensor[]",
    _backward,
    _fake_backward,
)
torch.library.register_autograd(forward, _differentiate, setup_context=_save)

torch.library.define(
    "tileformer::encoder_layer",
    f"(Tensor input, {_TENSORS}, int heads, bool batch_first, bool norm_first, bool causal, "
    "bool save_memory, str activation, str attention, float[] eps, float[] dropout, "
    "ScalarType? autocast_dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag, torch.Tag.nondeterministic_seeded],
)
torch.library.impl("tileformer::encoder_layer", "CompositeImplicitAutograd", _encoder_layer)
encoder_layer = torch.ops.tileformer.encoder_layer.default
