"""Strided NestedTensors, which stock's stack hands to its layers: padded on the way in."""

from collections.abc import Callable

import torch
from torch import Tensor


def run_padded(
    nested: Tensor, function: Callable[[Tensor, Tensor], Tensor], *masks: Tensor | None
) -> Tensor:
    """Calls `function(padded, padding_mask)` on [batch, length, width], and nests its result."""
    if nested.layout is not torch.strided:
        raise RuntimeError("a NestedTensor input must have layout torch.strided, but it is jagged")
    if nested.dim() != 3:
        raise AssertionError(f"a NestedTensor input must have 3 axes, but has {nested.dim()}")
    if any(mask is not None for mask in masks):
        raise AssertionError("a NestedTensor input cannot be given together with a mask")
    padded = nested.to_padded_tensor(0.0)
    lengths = nested._nested_tensor_size()[:, :1]
    real = (torch.arange(padded.size(1), device=lengths.device) < lengths).to(padded.device)
    return torch._nested_tensor_from_mask(function(padded, ~real), real, mask_check=False)
