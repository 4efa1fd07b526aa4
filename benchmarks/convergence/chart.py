"""Draws the loss curves of a convergence.json, into a PNG beside it. It needs no GPU."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

POINTS = 50  # on a curve; each is the mean of its share of the steps
_STYLES = {"bfloat16": ("#e69f00", "-"), "FP8": ("#0b63c5", "--")}


def draw(results: Path) -> None:
    """The curves lie on each other, so a second panel has their difference, seed by seed."""
    runs = sorted(json.loads(results.read_bytes())["runs"], key=lambda run: run["seed"])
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
    right.plot(steps, differences.T, color=_STYLES["FP8"][0], linewidth=0.9)
    left.set(title="Training loss", xlabel="step", ylabel="nats a byte")
    left.legend(frameon=False)
    right.set(title="FP8 against bfloat16, for each seed", xlabel="step")
    right.axhline(0, color="black", linewidth=0.6)
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(results.with_suffix(".png"))


def main() -> None:
    prog = "python -m benchmarks.convergence.chart"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("results", type=Path)
    results = parser.parse_args().results
    try:
        draw(results)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw {results}: {error!r}")


if __name__ == "__main__":
    main()
