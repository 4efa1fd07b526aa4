"""The results in FP8, as JSON and as Markdown tables."""

import json
from pathlib import Path
from typing import Any

from ..parallel import Row
from ..precisions import ALL_IN_FP8
from ..tables import table
from .race import OURS, PEERS

LISTED_KERNELS = 14


def write_report(machine: dict[str, Any], rows: list[Row], folder: Path) -> str:
    """Returns the tables."""
    (folder / "fp8.json").write_text(json.dumps({**machine, "cases": rows}, indent=1))
    names = [name for name in (*OURS, *PEERS) if any(name in row["ms"] for row in rows)]
    rivals = [name for name in names if name != "FP8"]

    def cells(figures: dict[str, float], style: str, columns: list[str] = names) -> list[str]:
        return [format(figures[name], style) if name in figures else "" for name in columns]

    times = [
        [
            f"{row['case']}, a {row['unit']}",
            *cells(row["ms"], ".3f"),
            *(f"{row['ms'][n] / row['ms']['FP8']:.2f}x" if n in row["ms"] else "" for n in rivals),
            f"{row['fp8'].get(ALL_IN_FP8, 0)} of {sum(row['fp8'].values())}",
        ]
        for row in rows
    ]
    peaks = [
        [row["case"], *cells(peak, ".0f", [*OURS]), f"{peak['FP8'] / peak['16 bits']:.2f}"]
        for row in rows
        if (peak := row["peak_MiB"]) and peak["16 bits"]
    ]
    errors = [[row["case"], *cells(row["errors"], ".3f")] for row in rows if row["errors"]]
    tables = [
        (["ms", *names, *(f"against {name}" for name in rivals), "layers all in FP8"], times),
        (["peak MiB", *OURS, "share"], peaks),
        (["one layer's worst error against float32", *names], errors),
    ]
    tables += [
        (
            [f"{row['case']}, {name}", f"ms a {row['unit']}"],
            [[kernel[-60:], f"{ms:.3f}"] for kernel, ms in kernels.items()][:LISTED_KERNELS],
        )
        for row in rows
        for name, kernels in row["kernel_ms"].items()
    ]
    sections = [f"{machine['gpu']}, PyTorch {machine['torch']}"]
    sections += [table(header, lines) for header, lines in tables if lines]
    sections += [f"On {row['case']}: {note}" for row in rows for note in _notes(row)]
    text = "\n\n".join(sections) + "\n"
    (folder / "fp8.md").write_text(text)
    return text


def _notes(row: Row) -> list[str]:
    others = [f"{count} x {text}" for text, count in row["fp8"].items() if text != ALL_IN_FP8]
    return row["notes"] + others
