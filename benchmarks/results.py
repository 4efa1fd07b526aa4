"""A command's results, as its JSON file holds them. Reading them needs no PyTorch."""

import dataclasses
import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]
SIGNIFICANT_DIGITS = 5
ALL_IN_FP8 = "in FP8: every projection"  # as `explain` says it, and a row's "fp8" counts it
IN_A_GRAPH = "in a graph"  # tileformer, with its whole step replayed as one CUDA graph


@dataclasses.dataclass
class Results:
    gpu: str | None
    versions: dict[str, str]
    command: str
    unfinished: list[str]  # the races that failed, or that a run which was cut short never reached
    rows: list[Row]

    def write(self, path: Path) -> None:
        """A row a line."""
        fields = _rounded(vars(self))
        rows = ",\n".join(f"  {json.dumps(row)}" for row in fields.pop("rows"))
        head = "".join(f' "{name}": {json.dumps(value)},\n' for name, value in fields.items())
        path.write_text(f'{{\n{head} "rows": [\n{rows}\n ]\n}}\n')

    @classmethod
    def read(cls, path: Path) -> "Results":
        return cls(**json.loads(path.read_bytes()))


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
