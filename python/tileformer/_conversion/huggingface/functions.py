"""The functions of a model's file that its layers call, and that Liger Kernel, for one, replaces.

With the `kernels` package installed, transformers makes a module of such a function, and a kernel
from the Hub becomes that module's own `forward`.
"""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..._dispatch.patches import unpatched
from ..._runtime.tracing import untraced

# For each: the model's file, its name there, and transformers' own if that was there.
Functions = tuple[tuple[Any, str, Any], ...]


def watch(home: str, names: Iterable[str]) -> Functions:
    file = sys.modules[home]
    return tuple((file, n, getattr(file, n) if _is_own(home, n) else None) for n in names)


def why_replaced(functions: Functions, attention: nn.Module) -> str | None:
    for file, name, own in functions:
        found = getattr(file, name)
        if found is not own and not _is_own(file.__name__, name):
            return f"{name} is patched"
        if isinstance(found, nn.Module) and "forward" in found.__dict__:
            return f"{name} is a kernel from the Hub"
    for name, held in attention.__dict__.get("_kernel_funcs", {}).items():
        if "forward" in held.__dict__:
            return f"{name} is a kernel from the Hub"
    return None


@untraced
def _is_own(home: str, name: str) -> bool:
    """By what it is, since a patch may be older than the import of the family."""
    function = getattr(sys.modules[home], name)
    if isinstance(function, nn.Module):
        return type(function).__module__ == home and hasattr(function, "kernel_layer_name")
    if not inspect.isfunction(function) or unpatched(function) is None:
        return False
    inner = inspect.unwrap(function)
    return inner.__globals__["__name__"] == home and inner.__code__.co_name == name
