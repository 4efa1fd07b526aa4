"""Stands in for the extension in a build that has none. Every call then takes the stock path."""

from typing import Any, NoReturn


class _Absent:
    """A class, since annotations name some of what it stands for."""

    def __new__(cls, *_: object) -> NoReturn:
        raise RuntimeError("this build of tileformer has no kernels")


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return _Absent
