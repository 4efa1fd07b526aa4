"""The runs' losses, as JSON and as a Markdown table."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from ..parallel import Row
from ..tables import table
from .training import PRECISIONS


def write_report(machine: dict[str, Any], rows: list[Row], folder: Path) -> str:
    """Returns the table, of the seeds that have been run in both precisions."""
    (folder / "convergence.json").write_text(json.dumps({**machine, "runs": rows}))
    plain, fp8 = (
        {row["seed"]: row["held_out_loss"] for row in rows if row["precision"] == precision}
        for precision in PRECISIONS
    )
    pairs = {f"seed {seed}": (plain[seed], fp8[seed]) for seed in plain if seed in fp8}
    if not pairs:
        return ""
    columns = list(zip(*pairs.values(), strict=True))
    pairs["mean"] = fmean(columns[0]), fmean(columns[1])
    lines = [[name, f"{a:.4f}", f"{b:.4f}", f"{b / a - 1:+.2%}"] for name, (a, b) in pairs.items()]
    spreads = [f"{(max(losses) - min(losses)) / fmean(losses):.2%}" for losses in columns]
    lines.append(["largest less smallest", *spreads, ""])
    size = ", ".join(f"{name} {value}" for name, value in rows[0]["size"].items())
    accounts = next(row["fp8"] for row in rows if row["precision"] == "FP8")
    sections = [
        f"{machine['gpu']}, PyTorch {machine['torch']}. On {rows[0]['text']}: {size}",
        table(["held-out loss, nats a byte", *PRECISIONS, "difference"], lines),
        *(f"{count} layers, {account}" for account, count in accounts.items()),
    ]
    text = "\n\n".join(sections) + "\n"
    (folder / "convergence.md").write_text(text)
    return text
