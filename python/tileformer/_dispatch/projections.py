"""Reading a layer's linear children as projections."""

from torch import nn

from .._blocks.description import Projection
from .children import LINEARS, PlainClasses, difference
from .reading import at_path


def projection(layer: nn.Module, *prefixes: str) -> Projection:
    """Of tensors that are read, whatever holds them.

    Each prefix, such as "self_attn.in_proj_", is followed by "weight" and by "bias".
    """
    weights = tuple(f"{prefix}weight" for prefix in prefixes)
    names = (f"{prefix}bias" for prefix in prefixes)
    biases = tuple(None if at_path(layer, name) is None else name for name in names)
    frozen = not any(at_path(layer, name).requires_grad for name in weights)
    return Projection(weights, biases if any(biases) else (), frozen=frozen)


def read_linears(
    layer: nn.Module, *paths: str, classes: PlainClasses = LINEARS, transposed: bool = False
) -> Projection | str:
    """Of children that stock calls on one input; or the reason why they must be called."""
    for path in paths:
        change = difference(at_path(layer, path), classes)
        if change is not None:
            return f"{path} {change}"
    return projection(layer, *(f"{path}." for path in paths))._replace(transposed=transposed)
