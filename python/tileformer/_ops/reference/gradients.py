"""Differentiating a reference, from inside the backward of the kernels that it stands for."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.internals import without_dispatch_modes

_Maybe = Tensor | None


def differentiate(
    reference: Callable[..., Sequence[Tensor]],
    inputs: Sequence[_Maybe],
    wanted: Sequence[bool],
    grads: Sequence[_Maybe],
) -> list[_Maybe]:
    """The wanted gradients of `inputs`, given any of `reference(*inputs)`'s results'."""
    create_graph = torch.is_grad_enabled()
    # A mode is to see a backward, and not the forward a second time.
    with torch.enable_grad(), torch.autocast("cuda", enabled=False), without_dispatch_modes():
        # Views end the search here, though one input may be another, or come from another.
        views: list[Any] = [None if x is None else x.view_as(x) for x in inputs]
        outputs = reference(*views)
    pairs = zip(outputs, grads, strict=True)
    given = [(output, grad) for output, grad in pairs if grad is not None and output.requires_grad]
    gradients = iter(
        torch.autograd.grad(
            [output for output, _ in given],
            [view for view, needed in zip(views, wanted, strict=True) if needed],
            [grad for _, grad in given if grad is not None],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(gradients) if needed else None for needed in wanted]
