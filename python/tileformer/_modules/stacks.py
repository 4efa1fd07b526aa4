"""What the encoder's and the decoder's stacks share."""

from typing import Any

import torch
from torch import Tensor

from .._blocks.call import Layers
from .._dispatch.children import PlainClasses, difference, is_plain_layer
from .._ops.masks import additive, causal_mask
from .._runtime.internals import member
from .._runtime.tensors import can_read_back
from .._runtime.tracing import through_operators
from .reader import shows_attention_arguments
from .running import Side, fuse_layers


def any_layer_packs(stack: Any, x: Tensor) -> bool:
    return x.is_cuda and any(getattr(layer, "skip_padding", False) for layer in stack.layers)


def all_layers_skip(stack: Any) -> bool:
    return all(getattr(layer, "skip_padding", False) for layer in stack.layers)


def looks_causal(stack: Any, plain_layers: PlainClasses, mask: Tensor | None) -> bool:
    """The hint that stock finds by a host sync, where any code but tileformer's would get it.

    The kernels skip the hidden tiles of any mask, so they do not need to be told.
    """
    if mask is None or mask.dim() != 2 or not can_read_back(mask):
        return False
    if not any(
        difference(layer, plain_layers) or shows_attention_arguments(layer)
        for layer in stack.layers
    ):
        return False
    bias = additive(mask, torch.float32)
    assert bias is not None
    return torch.equal(bias, causal_mask(len(mask), len(mask), bias))


def fuse_stack(
    stack: Any, plain_layers: PlainClasses, own: Side, memory: Side | None = None
) -> Layers | None:
    """All of the layers, if they can be one call."""
    if not own.tokens.is_cuda or own.tokens.is_nested or through_operators():
        return None
    layers = list(member(stack, "layers"))
    for layer in layers:
        if not is_plain_layer(layer, plain_layers):
            return None
    return fuse_layers(layers, own, memory)
