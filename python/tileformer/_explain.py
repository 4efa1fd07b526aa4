"""A report of the path that each module takes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ._controls import changed
from ._convert import REPLACEMENTS
from ._paths import Choice

_FASTEST_FIRST = ("fused", "kernels", "composed", "stock")
_DECIDING = (nn.TransformerEncoderLayer, nn.MultiheadAttention, nn.LayerNorm)


class Row(NamedTuple):
    name: str  # as in named_modules
    module: str
    path: str
    attention: str
    reason: str


class Report(tuple[Row, ...]):
    """The rows, which print as a table."""

    def __repr__(self) -> str:
        return table([Row._fields, *(row._replace(name=row.name or "(model)") for row in self)])


def explain(model: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Runs `model(*args, **kwargs)`, and reports the path that each module took, and why.

    A module that is called several times is reported with its slowest path. The children of a
    fused layer are not called, and have no rows.
    """
    with recorded_choices() as choices:
        model(*args, **kwargs)
    return report(model, choices)


@contextlib.contextmanager
def recorded_choices() -> Iterator[dict[int, Choice]]:
    """Each module's slowest choice within the block, by its `id`."""
    choices: dict[int, Choice] = {}

    def observe(module: nn.Module, choice: Choice) -> None:
        earlier = choices.get(id(module), choice)
        choices[id(module)] = max(earlier, choice, key=lambda c: _FASTEST_FIRST.index(c.path))

    with changed("observer", observe):
        yield choices


def report(model: nn.Module, choices: dict[int, Choice]) -> Report:
    return Report(_rows(model, choices))


def table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _rows(model: nn.Module, choices: dict[int, Choice]) -> Iterator[Row]:
    fused_away: set[int] = set()
    for name, module in model.named_modules():
        choice = choices.get(id(module))
        is_ours = isinstance(module, tuple(REPLACEMENTS.values()))
        if isinstance(module, _DECIDING) and not is_ours and id(module) not in fused_away:
            choice = Choice("stock", "it is not one of tileformer's modules")
        if choice is None:
            continue
        if choice.path == "fused":
            fused_away.update(map(id, module.modules()))
        yield Row(name, type(module).__name__, choice.path, choice.attention, choice.reason)
