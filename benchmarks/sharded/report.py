"""The results on one rank, as JSON and as a Markdown table."""

import json
from pathlib import Path
from typing import Any

from ..parallel import Row
from ..tables import table
from .contenders import ALONE, FSDP
from .race import OURS, PEERS


def write_report(machine: dict[str, Any], rows: list[Row], folder: Path) -> str:
    """Returns the tables."""
    (folder / "sharded.json").write_text(json.dumps({**machine, "models": rows}, indent=1))
    names = OURS, *PEERS
    lines = [
        [
            row["model"],
            setup,
            *(f"{times[name]:.2f}" if name in times else "" for name in names),
            f"{lead:.2f}x" if (lead := _lead(times)) else "",
            _kept(row) if setup == FSDP else "",
        ]
        for row in rows
        for setup, times in row["ms"].items()
    ]
    sections = [
        f"{machine['gpu']}, PyTorch {machine['torch']}, one rank",
        table(["ms a step", "setup", *names, "against the best peer", "lead kept"], lines),
    ]
    for row in rows:
        verdict = "is" if row["hands_over"] else "is NOT"
        sections.append(
            f"On {row['model']} under FSDP2, {row['fused']} of {row['layers']} layers are fused. "
            f"Each {verdict} reduced as its backward ends: {', '.join(row['order'])}."
        )
        sections += [f"On {row['model']}: {note}" for note in row["notes"]]
    tables = "\n\n".join(sections) + "\n"
    (folder / "sharded.md").write_text(tables)
    return tables


def _lead(times: dict[str, float]) -> float | None:
    best = min((times[peer] for peer in PEERS if peer in times), default=None)
    return best and best / times[OURS]


def _kept(row: Row) -> str:
    sharded, alone = _lead(row["ms"][FSDP]), _lead(row["ms"][ALONE])
    return f"{sharded / alone:.1%}" if sharded and alone else ""
