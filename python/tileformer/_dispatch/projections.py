"""Reading a layer's linear children as projections."""

from torch import nn

from .._blocks.description import Adapter, Projection
from .children import LINEARS, PlainClasses, difference
from .lora import BASE, is_lora, read_lora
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
    """Of children that stock calls on one input; or the reason why they must be called.

    Each is one of `classes`, or PEFT's LoRA around one.
    """
    prefixes: list[str] = []
    adapters: tuple[Adapter, ...] = ()
    for part, path in enumerate(paths):
        child = at_path(layer, path)
        if type(child) not in classes and is_lora(type(child)):
            own = read_lora(layer, path, part, classes, transposed)
            if isinstance(own, str):
                return own
            adapters += own
            prefixes.append(f"{path}.{BASE}.")
        elif (change := difference(child, classes)) is not None:
            return f"{path} {change}"
        else:
            prefixes.append(f"{path}.")
    plain = projection(layer, *prefixes)
    return Projection(plain.weights, plain.biases, transposed, plain.frozen, adapters)
