"""The charts. This alone needs matplotlib, so it is imported only to draw."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..results import Results, Row
from .peers import OURS, raced

POINTS = 50  # on a curve; each is the mean of its share of the steps
BLUE, ORANGE, GREY = "#0b63c5", "#e69f00", "#5f6368"
_STYLES = {"bfloat16": (ORANGE, "-"), "FP8": (BLUE, "--")}


def draw_speedups(
    panels: Mapping[str, Mapping[str, Mapping[str, float]]], results: Results, path: Path
) -> None:
    """Takes the times of tileformer and its peers, by each bar's label and each panel's title."""
    panels = {title: races for title, races in panels.items() if races}
    if not panels:
        return
    counts = [len(races) + 2 for races in panels.values()]
    figure = Figure(figsize=(11, 0.25 * sum(counts) + 0.4), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, height_ratios=counts)[:, 0]
    by_panel = [[_bar(*race) for race in races.items()] for races in panels.values()]
    widest = 1.12 * max(1, *(speedup for bars in by_panel for speedup, *_ in bars))
    for axes, title, bars in zip(column, panels, by_panel, strict=True):
        speedups, labels, peers = zip(*sorted(bars, reverse=True), strict=True)
        places = range(len(bars))
        drawn = axes.barh(places, speedups, 0.7, color=[BLUE if s >= 1 else GREY for s in speedups])
        backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # hides the line at 1
        axes.bar_label(drawn, fmt="%.2fx", padding=3, fontsize=9, bbox=backing)
        axes.axvline(1, color=ORANGE, linewidth=1.5)
        axes.set_yticks(places, labels, parse_math=False)
        axes.set(title=title, xlim=(0, widest), ylim=(len(bars) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
        right = axes.secondary_yaxis("right")
        right.set_yticks(places, [f"against {peer}" for peer in peers], color=GREY, fontsize=9)
        right.spines["right"].set_visible(False)
        for side in (axes, right):
            side.tick_params(axis="y", length=0)
    machine = f"{results.gpu or 'CPU'}, PyTorch {results.versions['PyTorch']}"
    column[-1].set_xlabel(f"The best peer's time over tileformer's. {machine}", color=GREY)
    figure.savefig(path, dpi=110)


def _bar(label: str, times: Mapping[str, float]) -> tuple[float, str, str]:
    peer = min(raced([times], *OURS), key=times.__getitem__)
    return (
        times[peer] / times["tileformer"],
        label,
        peer.replace("-", " ").replace("liger", "Liger"),
    )


def draw_losses(rows: Sequence[Row], path: Path) -> None:
    """The curves lie on each other, so a second panel has their difference, seed by seed."""
    runs = sorted(rows, key=lambda run: run["seed"])
    count = len(runs[0]["losses"])

    def binned(values: list[float]) -> np.ndarray:
        return np.array([part.mean() for part in np.array_split(values, min(POINTS, count))])

    steps = binned([*range(1, count + 1)])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    curves = {
        precision: np.array(
            [binned(run["losses"]) for run in runs if run["precision"] == precision]
        )
        for precision in _STYLES
    }
    for precision, (colour, line) in _STYLES.items():
        label = f"{precision}, mean of {len(curves[precision])} seeds"
        left.plot(steps, curves[precision].mean(0), line, color=colour, label=label)
    differences = curves["FP8"] / curves["bfloat16"] - 1
    right.plot(steps, differences.T, color=BLUE, linewidth=0.9)
    left.set(title="Training loss", xlabel="step", ylabel="nats a byte")
    left.legend(frameon=False)
    right.set(title="FP8 against bfloat16, for each seed", xlabel="step")
    right.axhline(0, color="black", linewidth=0.6)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
