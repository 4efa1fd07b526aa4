"""What `compare` returns."""

import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from ..explain import table
from .differences import Worst


class Figures(NamedTuple):
    """Of one way to run on tileformer. In each pair, stock comes first."""

    outputs: Worst
    gradients: Worst | None
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int] | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table. In each pair, stock comes first."""

    _outputs: Worst
    _gradients: Worst | None
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int] | None
    _notes: tuple[str, ...]
    _without_fp8: Figures | None = None  # for a model that has the keyword

    @property
    def output_difference(self) -> float:
        return self._outputs.difference

    @property
    def gradient_difference(self) -> float | None:
        return None if self._gradients is None else self._gradients.difference

    def __repr__(self) -> str:
        own = Figures(self._outputs, self._gradients, self.seconds, self.peak_bytes)
        costs = [["", "stock", "tileformer", "ratio"]]
        costs += [[name, *_cost(pair)] for name, pair in _costs(own).items()]
        differences = [["", "relative difference", "largest in"]]
        differences += [[name, *cells] for name, cells in _differences(own).items()]
        if self._without_fp8 is not None:
            costs[0] += "without fp8", "fp8's gain"
            pairs = zip(_costs(own).values(), _costs(self._without_fp8).values(), strict=True)
            for line, ((_, ours), (_, without)) in zip(costs[1:], pairs, strict=True):
                line += _cost((without, ours))[::2]
            differences[0] += "without fp8", "largest in"
            others = _differences(self._without_fp8)
            for line in differences[1:]:
                line += others.get(line[0], ("", ""))
        notes = (textwrap.fill(note, 100, subsequent_indent="  ") for note in self._notes)
        return "\n\n".join([table(costs), table(differences), "\n".join(notes)])


def _costs(figures: Figures) -> dict[str, tuple[float, float]]:
    work = "forward" if figures.gradients is None else "forward and backward"
    kinds = (f"{work}, ms", figures.seconds, 1e-3), ("peak memory, MiB", figures.peak_bytes, 2**20)
    return {name: (pair[0] / unit, pair[1] / unit) for name, pair, unit in kinds if pair}


def _cost(pair: tuple[float, float]) -> tuple[str, str, str]:
    before, after = pair
    return f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x" if after else ""


def _differences(figures: Figures) -> dict[str, tuple[str, str]]:
    lines = {}
    for kind, worst in (("outputs", figures.outputs), ("gradients", figures.gradients)):
        if worst is not None:
            lines[kind] = f"{worst.difference:.1e}", worst.name if worst.difference else ""
            if worst.together is not None:
                lines[f"{kind} as one"] = f"{worst.together:.1e}", ""
    return lines
