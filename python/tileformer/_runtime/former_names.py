"""Opening a release's pickles, which name files that have since moved."""

import importlib
import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any


def keep_former_names(homes: Mapping[str, str]) -> None:
    """A present home is imported only when a pickle asks, since it may need transformers."""
    for former, present in homes.items():
        module = sys.modules[f"tileformer.{former}"] = ModuleType(f"tileformer.{former}")
        vars(module)["__getattr__"] = partial(_find, f"tileformer.{present}")


def _find(home: str, name: str) -> Any:
    if not name[0].isupper():  # tools go through all modules, asking for `__file__` and the like
        raise AttributeError(name)
    return getattr(importlib.import_module(home), name)
