"""Telling a class's own methods from patches, which may be older than the import of tileformer."""

from collections.abc import Callable
from typing import Any

from torch import nn

_LIBRARIES = (
    *("torch.", "transformers.", "timm.", "peft.", "tileformer."),
    "kernels._internals.layer.",  # which wraps transformers' attention as soon as it is installed
)


def unpatched(method: Callable[..., Any]) -> Callable[..., Any] | None:
    """None if it, or anything that it wraps, is from outside those libraries."""
    function: Any = method
    while getattr(function, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        function = getattr(function, "__wrapped__", None)
    return method if function is None else None


def forwards(*classes: type[nn.Module]) -> dict[type[nn.Module], Any]:
    """Each class with its own `forward`, which a patched one will not equal."""
    return {cls: unpatched(cls.forward) for cls in classes}
