"""One step of a workload, as each contender runs it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import tileformer

from .expert import Expert
from .workloads import Inputs, Workload, stock_stack

Step = Callable[[], tuple[Tensor, ...]]  # returns the output, and in training every gradient

# Ours, with the keywords of `convert`. A graph cannot skip padding, which takes a host sync.
OURS: dict[str, dict[str, bool]] = {
    "tileformer": {"skip_padding": True},
    "in a graph": {},
    "save_memory": {"skip_padding": True, "save_memory": True},
    "unskipped": {},
    "one thread": {"skip_padding": True},
}
PEERS = ("eager", "compile", "expert")
COMPILED = {"compiled": "default", "reduce-overhead": "reduce-overhead"}  # ours, in those modes
GRAPHED = ("in a graph", "expert")  # these are timed as one CUDA graph


def ours_for(workload: Workload, *, training: bool) -> list[str]:
    """Those that differ from each other on this workload."""
    idle = dict.fromkeys(("save_memory", "one thread"), not training)
    idle["unskipped"] = workload.lengths is None
    return [name for name in OURS if not idle.get(name)]


def build_step(name: str, workload: Workload, *, training: bool, compiled: bool = True) -> Step:
    """Without `compiled`, the same maths with no compiler."""
    inputs = Inputs(workload)
    stack = stock_stack(workload, training=training)
    model: nn.Module = Expert(stack, workload, inputs) if name == "expert" else stack
    if name not in PEERS:
        tileformer.convert(model, **OURS.get(name, {}))
    compiles = compiled and name in ("compile", "expert", *COMPILED)
    call = torch.compile(model, dynamic=False, mode=COMPILED.get(name)) if compiles else model
    leaves = [inputs.x, *model.parameters()]

    def step() -> tuple[Tensor, ...]:
        masks = {} if name == "expert" else inputs.masks
        with tileformer.strict(), workload.autocast(), torch.set_grad_enabled(training):
            output = call(inputs.x, **masks)
        if not training:
            return (output,)
        with torch.autograd.set_multithreading_enabled(name != "one thread"):
            return output.detach(), *torch.autograd.grad(output, leaves, inputs.grad_output)

    return step


def weight_gemms(workload: Workload, *, training: bool) -> Callable[[], object]:
    """The floor: the stack's cuBLAS weight GEMMs alone, on real tokens."""
    dtype = workload.gemm_dtype
    tokens = int(Inputs(workload).real.sum())
    width, hidden = workload.d_model, workload.dim_feedforward
    products = []
    for outputs, inputs in ((3 * width, width), (width, width), (hidden, width), (width, hidden)):
        x, weight, grad = (
            torch.randn(shape, device="cuda", dtype=dtype)
            for shape in ((tokens, inputs), (outputs, inputs), (tokens, outputs))
        )
        products += [(x, weight.T), (grad, weight), (grad.T, x)] if training else [(x, weight.T)]

    def step() -> None:
        for left, right in products * workload.layers:
            torch.mm(left, right)

    return step
