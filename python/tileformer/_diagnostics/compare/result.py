"""What `compare` returns."""

import textwrap
from dataclasses import dataclass

from ..explain import table
from .differences import Worst


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints as a table. In each pair, stock comes first."""

    _outputs: Worst
    _gradients: Worst | None
    seconds: tuple[float, float]
    peak_bytes: tuple[int, int] | None
    _notes: tuple[str, ...]

    @property
    def output_difference(self) -> float:
        return self._outputs.difference

    @property
    def gradient_difference(self) -> float | None:
        return None if self._gradients is None else self._gradients.difference

    def __repr__(self) -> str:
        work = "forward" if self._gradients is None else "forward and backward"
        costs = [("", "stock", "tileformer", "ratio"), _cost(f"{work}, ms", self.seconds, 1e-3)]
        if self.peak_bytes is not None:
            costs.append(_cost("peak memory, MiB", self.peak_bytes, 2**20))
        differences = [("", "relative difference", "largest in")]
        for kind, worst in (("outputs", self._outputs), ("gradients", self._gradients)):
            if worst is not None:
                where = worst.name if worst.difference else ""
                differences.append((kind, f"{worst.difference:.1e}", where))
                if worst.together is not None:
                    differences.append((f"{kind} as one", f"{worst.together:.1e}", ""))
        notes = (textwrap.fill(note, 100, subsequent_indent="  ") for note in self._notes)
        return "\n\n".join([table(costs), table(differences), "\n".join(notes)])


def _cost(name: str, pair: tuple[float, float], unit: float) -> tuple[str, str, str, str]:
    stock, ours = pair
    return name, f"{stock / unit:.2f}", f"{ours / unit:.2f}", f"{stock / ours:.2f}x" if ours else ""
