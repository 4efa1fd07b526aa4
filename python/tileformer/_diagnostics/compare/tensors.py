"""Finding the tensors in a model's arguments and results, and copying them."""

from collections.abc import Iterator, Mapping
from types import ModuleType

import torch
from torch import Tensor


def tensors_in(
    value: object, name: str, parents: tuple[int, ...] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Through containers and attributes. Each has the name by which Python would reach it."""
    if isinstance(value, Tensor):
        yield name, value
        return
    if id(value) in parents or callable(value) or isinstance(value, ModuleType):
        return
    if isinstance(value, Mapping):
        parts = {f"{name}[{key!r}]": part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = {f"{name}[{index}]": part for index, part in enumerate(value)}
    else:
        keys = (*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ()))
        parts = {f"{name}.{key}": getattr(value, key, None) for key in keys}
    for part_name, part in parts.items():
        yield from tensors_in(part, part_name, (*parents, id(value)))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.contiguous().values()
    return tensor if is_dense(tensor) else tensor.to_dense()


def on_host(tensor: Tensor) -> Tensor:
    """A copy that takes no room on the GPU."""
    return dense(tensor).detach().to("cpu", copy=True)


def clone(tensor: Tensor) -> Tensor:
    """An expanded tensor stays so: the strides of a mask can decide the path."""
    if not is_dense(tensor) or 0 not in tensor.stride():
        return tensor.clone()
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[distinct].clone().expand(tensor.shape)
