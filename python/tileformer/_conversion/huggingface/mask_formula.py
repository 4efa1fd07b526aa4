"""Telling that two mask functions are the same, though transformers makes a new one for each call.

The function is called on symbols for the indices, which note the arithmetic that is done to them.
They refuse all else, such as a branch or a tensor, so equal formulas give equal masks at any size.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers.masking_utils import sliding_window_causal_mask_function

_OPERATORS = "add", "sub", "and", "or"
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"


def formula_of(function: Callable[..., Any]) -> str | None:
    """None unless the mask depends on the query's and the key's positions alone."""
    try:
        result = function(*map(_Symbol, ("batch", "head", "query", "key")))
    except Exception:  # if the fault is its own, evaluating it will raise that again
        return None
    return result.text if isinstance(result, _Symbol) and "batch" not in result.text else None


def is_causal_window(function: Callable[..., Any], size: int) -> bool:
    """Whether each query sees its own key, and the `size - 1` before it."""
    formula = formula_of(function)
    return formula is not None and formula == _formula_of_window(size)


@functools.lru_cache
def _formula_of_window(size: int) -> str | None:
    return formula_of(sliding_window_causal_mask_function(size))


class _Symbol:
    device = object()

    def __init__(self, text: str) -> None:
        self.text = text

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    def __abs__(self) -> "_Symbol":
        return _Symbol(f"abs({self.text})")

    def new_ones(self, size: tuple[int, ...], dtype: Any) -> "_Symbol":
        return _Symbol(f"ones({size}, {dtype})")

    def to(self, device: object) -> "_Symbol":
        if device is not self.device:
            raise TypeError("a symbol stays as it is")
        return self


def _noting(name: str) -> Callable[[_Symbol, Any], _Symbol]:
    def method(self: _Symbol, other: Any) -> _Symbol:
        if type(other) not in (_Symbol, int):
            raise TypeError("a symbol goes with whole numbers only")
        return _Symbol(f"{name}({self.text}, {getattr(other, 'text', other)})")

    return method


for _name in (*_OPERATORS, *_COMPARISONS):
    setattr(_Symbol, f"__{_name}__", _noting(_name))
_Symbol.__hash__ = None  # type: ignore[assignment]
