"""The chart of speed-ups on whole layers."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

# Each contender's label and colour.
_BARS = {
    "tileformer": ("tileformer", "#0b63c5"),
    "compile": ("torch.compile", "#e69f00"),
    "expert": ("expert: rewritten, compiled, in a CUDA graph", "#9aa0a6"),
}
_THICKNESS = 0.27


def speedup_chart(modes: Mapping[str, Sequence[dict[str, Any]]], machine: str) -> Figure:
    """A panel for each mode. The bars are against eager, or the first peer that was raced."""
    most_rows = max(map(len, modes.values()))
    figure = Figure(figsize=(5 * len(modes) + 1, 0.42 * most_rows + 1.3), layout="constrained")
    for axes, (mode, rows) in zip(
        figure.subplots(1, len(modes), squeeze=False)[0], modes.items(), strict=True
    ):
        times = [row["ms_per_layer"] for row in rows]
        base = next(name for name in ("eager", "compile", "expert", "GEMMs") if name in times[0])
        for place, name in enumerate(name for name in _BARS if name in times[0]):
            label, colour = _BARS[name]
            places = [i + (place - 1) * _THICKNESS for i in range(len(rows))]
            speedups = [time[base] / time[name] for time in times]
            bars = axes.barh(places, speedups, _THICKNESS, label=label, color=colour)
            weight = "bold" if name == "tileformer" else "normal"
            axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=7, fontweight=weight)
        axes.axvline(1, color="black", linewidth=0.6)
        axes.set_yticks(range(len(rows)), [row["workload"] for row in rows], parse_math=False)
        axes.set(title=f"{mode.capitalize()}: speed-up over {base}", ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(
        handles, labels, loc="outside lower center", ncols=3, frameon=False, title=machine
    )
    return figure
