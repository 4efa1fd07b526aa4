"""Putting a model, and the random generators, back as they were.

The model is switched in place and not copied: a copy might not fit, and the closures in its hooks
and patched methods would go on calling the original.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .tensors import is_dense, on_host


class Generators:
    """The states, as of now, of PyTorch's generators and of Python's and NumPy's."""

    def __init__(self) -> None:
        self._torch = _torch_states()
        self._others: list[Any] = [(random.setstate, random.getstate())]
        if numpy := sys.modules.get("numpy"):
            self._others.append((numpy.random.set_state, numpy.random.get_state()))

    def restore(self) -> None:
        torch.set_rng_state(self._torch[0])
        torch.cuda.set_rng_state_all(self._torch[1:])
        for set_state, state in self._others:
            set_state(state)

    def has_torch_drawn(self) -> bool:
        return not all(map(torch.equal, self._torch, _torch_states()))


def _torch_states() -> list[Tensor]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [torch.get_rng_state(), *on_gpus]


class Values:
    """A copy on the host of every tensor that the modules hold, since a forward may edit any."""

    def __init__(self, model: nn.Module) -> None:
        held = [*model.parameters(), *model.buffers()]
        held += [value for module in model.modules() for value in vars(module).values()]
        distinct = {id(value): value for value in held if _is_plain(value)}
        self._copies = [(tensor.data, on_host(tensor)) for tensor in distinct.values()]
        self._edited: list[tuple[Tensor, Tensor]] = []

    def restore(self) -> None:
        self._edited = [
            (tensor, saved)
            for tensor, saved in self._copies
            if not torch.equal(_bytes(tensor.cpu()), _bytes(saved))
        ]
        self.restore_again()

    def restore_again(self) -> None:
        """Only what `restore` found edited, without reading a large model back once more."""
        for tensor, saved in self._edited:
            tensor.copy_(saved)


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, nn.Parameter)
    return is_tensor and is_dense(value) and not (value.is_meta or value.is_quantized)


def _bytes(tensor: Tensor) -> Tensor:
    """In which NaN equals itself."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


@contextlib.contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Restores each module's class and attributes, and what its lists, sets and dicts hold."""
    owners = [*model.modules(), *_configs(model)]
    classes = [type(owner) for owner in owners]
    containers: list[Any] = [vars(owner) for owner in owners]
    containers += [v for d in containers for v in d.values() if isinstance(v, dict | list | set)]
    contents = [dict(c) if isinstance(c, dict) else list(c) for c in containers]
    try:
        yield
    finally:
        for container, content in zip(containers, contents, strict=True):
            _refill(container, content)
        for owner, cls in zip(owners, classes, strict=True):
            if type(owner) is not cls:
                owner.__class__ = cls


def _refill(container: Any, content: Any) -> None:
    """Only if it has changed: some subclasses of these containers are frozen."""

    def identities(items: Any) -> list[int]:
        return [*map(id, items), *map(id, items.values() if isinstance(items, dict) else ())]

    if identities(container) != identities(content):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(content)


def _configs(model: nn.Module) -> list[Any]:
    """Hugging Face's, which name the attention."""
    pending, found = [vars(module).get("config") for module in model.modules()], {}
    while pending:
        config: Any = pending.pop()
        if id(config) not in found and hasattr(type(config), "_attn_implementation"):
            found[id(config)] = config
            pending += [getattr(config, name, None) for name in config.sub_configs]
    return list(found.values())


@contextlib.contextmanager
def tensors_aliased(model: nn.Module) -> Iterator[None]:
    """Gives the modules other tensors on the same memory.

    These have their own `.grad` and version, and none of the originals' hooks: an optimizer that
    steps in such a hook does not see the backward.
    """
    slots = [
        (table, name, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, tensor in table.items()
        if tensor is not None and (tensor.requires_grad or _is_plain(tensor))
    ]
    aliases: dict[int, Any] = {id(tensor): _alias(tensor) for _, _, tensor in slots}
    try:
        for table, name, tensor in slots:
            table[name] = aliases[id(tensor)]
        yield
    finally:
        for table, name, original in slots:
            table[name] = original  # type: ignore[assignment]


def _alias(tensor: Tensor) -> Tensor:
    if tensor.is_inference():  # which has neither gradient nor version
        return tensor
    if not isinstance(tensor, nn.Parameter):
        return tensor.data
    alias = nn.Parameter(tensor.data, tensor.requires_grad)
    vars(alias).update(vars(tensor))
    return alias
