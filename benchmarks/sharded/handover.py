"""When FSDP2 gets each layer's gradients, from a profile of one step."""

import re
from collections.abc import Callable

import torch

BACKWARD = "backward"
_LAYERS_NODE = "tileformer::layer::Layer"
_NODE = "autograd::engine::evaluate_function: "
_REDUCTION = re.compile(r"FSDP::post_backward_reduce \(.*layers\.(\d+)\)")


def order_of(step: Callable[[], object], node: str = _LAYERS_NODE) -> list[str]:
    """The layers' backwards and reductions, in the order in which the host starts them.

    That is the order of their kernels: a reduction begins with a copy on the backward's stream.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    order = []
    for event in sorted(profile.events() or (), key=lambda event: event.time_range.start):
        if event.name.startswith(_NODE) and node in event.name:
            order.append(BACKWARD)
        elif reduction := _REDUCTION.fullmatch(event.name):
            order.append(f"reduce {reduction[1]}")
    return order


def ideal_order(layers: int) -> list[str]:
    """Each layer's gradients go before the next backward starts."""
    return [name for layer in reversed(range(layers)) for name in (BACKWARD, f"reduce {layer}")]
