"""What transformers does not tell a cache, read from the functions that are calling it."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn

# A config's name for its attention. The public setter would reach sub-configs too, and is slow.
IMPLEMENTATION = "_attn_implementation_internal"


def calling_module() -> nn.Module | None:
    """The innermost module with a config that has a method running."""
    for frame in _frames():
        if "self" in _names(frame):
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and _is_config(getattr(module, "config", None)):
                return module
    return None


def config_of_mask() -> Any:
    """That for which transformers is making a mask; or None."""
    for frame in _frames():
        if frame.f_globals.get("__name__") == "transformers.masking_utils":
            config = frame.f_locals.get("config")
            if _is_config(config):
                return config
    return None


def locals_with(*names: str) -> Any:
    """The variables of the innermost method that has all of these; or None."""
    wanted = {"self", *names}
    for frame in _frames():
        if wanted.issubset(_names(frame)) and wanted.issubset(found := frame.f_locals):
            return found
    return None


def _is_config(config: Any) -> bool:
    return hasattr(config, IMPLEMENTATION)


def _names(frame: FrameType) -> tuple[str, ...]:
    """Reading its variables themselves takes longer."""
    return frame.f_code.co_varnames + frame.f_code.co_cellvars


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back
