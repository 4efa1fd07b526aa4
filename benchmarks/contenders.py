"""One step of a workload, as each contender runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import tileformer

from .device import DEVICE, kernels_only
from .expert import Expert
from .idle import Idle
from .results import IN_A_GRAPH
from .workloads import Inputs, Workload, stock_stack

Step = Callable[[], tuple[Tensor, ...]]  # returns the output, and in training every gradient

# Ours, with the keywords of `convert`. A graph cannot skip padding, which takes a host sync.
OURS: dict[str, dict[str, bool]] = {
    "tileformer": {"skip_padding": True},
    IN_A_GRAPH: {},
    "save_memory": {"skip_padding": True, "save_memory": True},
    "unskipped": {},
}
PEERS = ("eager", "compile", "expert")
COMPILED = {"compiled": "default", "reduce-overhead": "reduce-overhead"}  # ours, in those modes
GRAPHED = (IN_A_GRAPH, "expert")  # these are timed as one CUDA graph


def ours_for(workload: Workload, *, training: bool) -> list[str]:
    """Those that differ from each other on this workload."""
    differs = {"save_memory": training, "unskipped": workload.lengths is not None}
    return [name for name in OURS if differs.get(name, True)]


def build_step(name: str, workload: Workload, *, training: bool, compiled: bool = True) -> Step:
    """Without `compiled`, the same maths with no compiler."""
    inputs = Inputs(workload)
    stack = stock_stack(workload, training=training)
    model: nn.Module = stack
    if name in ("expert", "idle"):
        model = Expert(stack, workload, inputs) if name == "expert" else Idle(stack)
        inputs.masks = {}
    elif name not in PEERS:
        tileformer.convert(model, **OURS.get(name, {}))
    compiles = compiled and name in ("compile", "expert", *COMPILED)
    call = torch.compile(model, dynamic=False, mode=COMPILED.get(name)) if compiles else None
    return stack_step(model, workload, inputs, training=training, call=call)


def stack_step(
    model: nn.Module,
    workload: Workload,
    inputs: Inputs,
    *,
    training: bool,
    call: Callable[..., Tensor] | None = None,
) -> Step:
    """`call` is a compiled form of `model`."""
    forward = model if call is None else call
    leaves: list[Any] = [inputs.x, *model.parameters()]

    def step() -> tuple[Tensor, ...]:
        if training:
            model.zero_grad()
            inputs.x.grad = None
        with kernels_only(), workload.autocast(), torch.set_grad_enabled(training):
            output = forward(inputs.x, **inputs.masks)
        if not training:
            return (output,)
        output.backward(inputs.grad_output)
        return output.detach(), *[leaf.grad for leaf in leaves]

    return step


def weight_gemms(workload: Workload, *, training: bool) -> Callable[[], object]:
    """The floor: the stack's cuBLAS weight GEMMs alone, on real tokens."""
    dtype = workload.gemm_dtype
    tokens = int(Inputs(workload).real.sum())
    width, hidden = workload.d_model, workload.dim_feedforward
    products = []
    for outputs, inputs in ((3 * width, width), (width, width), (hidden, width), (width, hidden)):
        x, weight, grad = (
            torch.randn(shape, device=DEVICE, dtype=dtype)
            for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
        )
        products += [(x, weight.T), (grad, weight), (grad.T, x)] if training else [(x, weight.T)]

    def step() -> None:
        for left, right in products * workload.layers:
            torch.mm(left, right)

    return step
