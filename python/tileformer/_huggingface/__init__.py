"""Hugging Face's `transformers`, which this file does not import."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import nn

RELEASES = "5.17 to 5.x"
_HOME_OF_THE_REGISTRY = "transformers.modeling_utils"


def is_supported() -> bool:
    """For a `transformers` that has been imported. These are the releases whose layers it knows."""
    release = sys.modules["transformers"].__version__.split(".")[:2]
    return (5, 17) <= tuple(map(int, release)) < (6,)


def has_its_modules(model: nn.Module) -> bool:
    prefixes = ("transformers.models.", __name__)
    return any(type(module).__module__.startswith(prefixes) for module in model.modules())


def _register_attention() -> None:
    if is_supported():
        importlib.import_module(".attention", __name__)


class _RegisterAfterImport(importlib.abc.MetaPathFinder):
    """`transformers` has no entry points, so this waits for the module that has its registry."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != _HOME_OF_THE_REGISTRY or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == fullname:  # a loader may serve several modules
                    _register_attention()

            spec.loader.exec_module = execute_and_register
        return spec


def offer_attention() -> None:
    """Makes `attn_implementation="tileformer"` work, whichever package is imported first."""
    if _HOME_OF_THE_REGISTRY in sys.modules:
        _register_attention()
    else:
        sys.meta_path.insert(0, _RegisterAfterImport())
