"""The results on whole models, as JSON and as Markdown tables."""

import json
from pathlib import Path
from typing import Any

from ..parallel import Row
from ..tables import table
from .contenders import PEERS


def write_report(machine: dict[str, Any], rows: list[Row], folder: Path) -> str:
    """Returns the tables."""
    (folder / "models.json").write_text(json.dumps({**machine, "models": rows}, indent=1))
    names = [name for name in ("tileformer", *PEERS) if any(name in row["ms"] for row in rows)]

    def cells(figures: dict[str, float], style: str) -> list[str]:
        return [format(figures[name], style) if name in figures else "" for name in names]

    times = [
        [
            row["model"],
            *cells(row["ms"], ".2f"),
            *_gains(row["ms"]),
            "{fused} of {layers}".format(**row),
        ]
        for row in rows
    ]
    peaks = [
        [row["model"], *cells(row["peak_MiB"], ".0f"), _share(row["peak_MiB"])]
        for row in rows
        if row["peak_MiB"]
    ]
    sections = [
        f"{machine['gpu']}, PyTorch {machine['torch']}",
        table(
            ["ms a step", *names, "against eager", "against the best peer", "layers fused"], times
        ),
    ]
    if peaks:
        sections.append(table(["peak MiB", *names, "of eager's"], peaks))
    sections += [f"On {row['model']}: {note}" for row in rows for note in row["notes"]]
    tables = "\n\n".join(sections) + "\n"
    (folder / "models.md").write_text(tables)
    return tables


def _gains(times: dict[str, float]) -> list[str]:
    best = min((times[peer] for peer in PEERS if peer in times), default=None)
    return [f"{t / times['tileformer']:.2f}x" if t else "" for t in (times.get("eager"), best)]


def _share(peaks: dict[str, float]) -> str:
    return f"{peaks['tileformer'] / peaks['eager']:.2f}" if peaks.get("eager") else ""
