"""A report of the path that each module takes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from .._conversion.convert import known_classes
from .._conversion.passed_over import layers_passed_over, why_not_converted
from .._dispatch.controls import changed
from .._dispatch.paths import Choice
from .._dispatch.recomputation import FASTEST_FIRST
from .._modules.replacement import HIDDEN

_WITHOUT_FP8 = "the children that it calls run without FP8"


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
    fused layer are not called, and have no rows. A transformer layer that is not tileformer's has
    one, which says why. With `fp8`, a layer's reason goes on to say which projections ran in FP8.
    """
    with recorded_choices() as choices:
        model(*args, **kwargs)
    return report(model, choices)


@contextlib.contextmanager
def recorded_choices() -> Iterator[dict[int, Choice]]:
    """Once the block has ended, each module's slowest choice within it, by its `id`."""
    choices: dict[int, Choice] = {}
    precisions: dict[int, tuple[int, str]] = {}  # how many parts were in FP8, and in words

    def observe(module: nn.Module, choice: Choice) -> None:
        earlier = choices.get(id(module), choice)
        choices[id(module)] = max(earlier, choice, key=lambda c: FASTEST_FIRST.index(c.path))

    def observe_fp8(module: nn.Module, count: int, account: str) -> None:
        """On a tie the later one stands, since packing chooses again for the real tokens."""
        if count <= precisions.get(id(module), (count,))[0]:
            precisions[id(module)] = count, account

    with changed("observer", observe), changed("fp8_observer", observe_fp8):
        yield choices
    for key, (_, account) in precisions.items():
        if (choice := choices[key]).path == "fused":
            choices[key] = choice._replace(reason=f"{choice.reason}; {account}")


def report(model: nn.Module, choices: dict[int, Choice]) -> Report:
    return Report(_rows(model, choices))


def layers_with_fp8(model: nn.Module) -> list[Any]:
    """Another library's modules may have an attribute of that name too."""
    ours = tuple(known_classes(model).values())
    return [m for m in model.modules() if isinstance(m, ours) and vars(m).get("fp8")]


def table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _makes_no_choice(module: nn.Module) -> bool:
    """A stack, or a module that runs none of the kernels."""
    has_layers = any(isinstance(child, nn.ModuleList) for child in module.children())
    return has_layers or isinstance(module, nn.Transformer) or hasattr(module, "_has_no_path")


def _rows(model: nn.Module, choices: dict[int, Choice]) -> Iterator[Row]:
    classes = known_classes(model)
    ours, passed_over = tuple(classes.values()), layers_passed_over(model, classes)

    def without_choice(module: nn.Module) -> Choice | None:
        if module in passed_over:
            reason = passed_over[module]
        elif not isinstance(module, ours):
            if not isinstance(module, (nn.MultiheadAttention, nn.LayerNorm, nn.RMSNorm)):
                return None
            reason = why_not_converted(module, classes)
        elif "forward" in vars(module) and not _makes_no_choice(module):
            reason = f"tileformer's forward was not reached, and {HIDDEN}"
        else:
            return None
        inside = (choices.get(id(child)) for child in module.modules())
        has_kernels = any(choice is not None and choice.path != "stock" for choice in inside)
        return Choice("composed" if has_kernels else "stock", reason)

    fused_away: set[int] = set()
    with_fp8 = set(map(id, layers_with_fp8(model)))
    for name, module in model.named_modules():
        choice = choices.get(id(module))
        if choice is None and id(module) not in fused_away:
            choice = without_choice(module)
        if choice is None:
            continue
        if choice.path == "fused":
            fused_away.update(map(id, module.modules()))
        elif id(module) in with_fp8:
            choice = choice._replace(reason=f"{choice.reason}; {_WITHOUT_FP8}")
        yield Row(name, type(module).__name__, choice.path, choice.attention, choice.reason)
