"""The results on generation, as JSON and as Markdown tables."""

import json
from pathlib import Path
from typing import Any

from ..parallel import Row
from ..tables import table
from .contenders import CONTENDERS, PEERS

# Each column's title, and its cell.
_GENERATE = {
    "ms a token": "{median_ms:.2f}",
    "mean": "{mean_ms:.2f}",
    "tokens a second": "{tokens_per_s:,.0f}",
    "first token, ms": "{first_token_ms:.1f}",
    "cache, MiB": "{cache_MiB:,.1f}",
    "logits' error": "{error:.3f}",
}
_LAYERS = {
    "layers alone": "{layers}",
    "bits": "{bits}",
    "us": "{us:.1f}",
    "MB read": "{MB_read:,.0f}",
    "TB/s": "{TB_per_s:.2f}",
    "of copy bandwidth": "{share_of_copy:.1%}",
}


def write_report(machine: dict[str, Any], rows: list[Row], folder: Path) -> str:
    """Returns the tables."""
    (folder / "generation.json").write_text(json.dumps({**machine, "rows": rows}, indent=1))
    sections = [f"{machine['gpu']}, PyTorch {machine['torch']}"]
    sections += [_generate_table(row) for row in rows if "case" in row]
    if alone := [_cells(_LAYERS, row) for row in rows if "layers" in row]:
        sections.append(table([*_LAYERS], alone))
    sections += [
        f"On {row.get('case') or row['layers']}: {note}" for row in rows for note in row["notes"]
    ]
    tables = "\n\n".join(sections) + "\n"
    (folder / "generation.md").write_text(tables)
    return tables


def _generate_table(row: Row) -> str:
    found = {name: row["contenders"][name] for name in CONTENDERS if name in row["contenders"]}
    rivals = [name for name in (*PEERS, "16-bit") if name in found]
    lines = [
        [
            name,
            *_cells(_GENERATE, figures),
            *(f"{found[rival]['median_ms'] / figures['median_ms']:.2f}x" for rival in rivals),
        ]
        for name, figures in found.items()
    ]
    return table([row["case"], *_GENERATE, *(f"against {rival}" for rival in rivals)], lines)


def _cells(columns: dict[str, str], figures: Row) -> list[str]:
    return [cell.format(**figures) for cell in columns.values()]
