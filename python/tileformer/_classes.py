"""Changing a module's class in place."""

from types import MethodType

from torch import nn


def change_class(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Returns whether a call of the module is sure to reach the new class's `forward`.

    A wrapper on the instance, such as accelerate's, keeps the bound method that it replaced in
    another attribute, and would go on calling that.
    """
    former, state = type(module).forward, vars(module)
    module.__class__ = cls
    holders = [
        name
        for name, value in state.items()
        if isinstance(value, MethodType) and value.__self__ is module and value.__func__ is former
    ]
    for name in holders:
        state[name] = MethodType(cls.forward, module)
    return bool(holders) or "forward" not in state
