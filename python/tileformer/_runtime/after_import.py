"""Registering with a module that has no entry points, and is too slow to import for that alone."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, register: Callable[[], None]) -> None:
    """Calls `register` as soon as that module has been imported, which may be now."""
    if name in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _Watcher(name, register))


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, register: Callable[[], None]) -> None:
        self._name, self._register = name, register
        self._is_searching = False

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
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
                    self._register()

            spec.loader.exec_module = execute_and_register
        return spec
