"""The results as JSON, as Markdown tables and as a chart."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .contenders import PEERS
from .tables import table

Rows = Sequence[dict[str, Any]]
_KEYWORDS = ("save_memory", "unskipped")  # contenders that have tables of their own


def write_rows(machine: dict[str, Any], rows: list[dict[str, Any]], folder: Path) -> str:
    layers, single = ([row for row in rows if ("mode" in row) == flag] for flag in (True, False))
    return write_report({**machine, "layers": layers, "kernels": single}, folder)


def write_report(results: dict[str, Any], folder: Path) -> str:
    """Returns the tables."""
    (folder / "benchmark.json").write_text(json.dumps(results, indent=1))
    modes: dict[str, Rows] = {
        mode: rows
        for mode in ("training", "inference")
        if (rows := [row for row in results["layers"] if row["mode"] == mode])
    }
    sections = [f"{results['gpu']}, PyTorch {results['torch']}"]
    sections += [_layer_table(mode, rows) for mode, rows in modes.items()]
    if padded := [row for row in results["layers"] if "unskipped" in row["ms_per_layer"]]:
        sections.append(_padding_table(padded))
    if weighed := [row for row in results["layers"] if "eager" in row["peak_MiB"]]:
        sections.append(_memory_table(weighed))
    sections += [
        f"On {row['workload']}, {row['mode']}: {note}."
        for row in results["layers"]
        for note in row["notes"]
    ]
    by_key = {
        "kernel": _bandwidth_table,
        "attention": _attention_table,
        "variants": _variant_table,
        "scaling": _scaling_table,
        "errors": _error_table,
        "compiled": _compiled_table,
    }
    for key, make_table in by_key.items():
        if rows := [row for row in results["kernels"] if key in row]:
            sections.append(make_table(rows))
    tables = "\n\n".join(sections) + "\n"
    (folder / "benchmark.md").write_text(tables)
    if modes:
        from .chart import speedup_chart  # matplotlib is optional

        speedup_chart(modes, sections[0]).savefig(folder / "benchmark.png", dpi=130)
    return tables


def _layer_table(mode: str, rows: Rows) -> str:
    names = [name for name in rows[0]["ms_per_layer"] if name not in _KEYWORDS]
    peers = [name for name in PEERS if name in names]
    header = [f"{mode}, ms a layer", *names, *(f"against {peer}" for peer in peers)]
    if "idle" in names:
        header.append("over its graph or idle")
    body = []
    for row in rows:
        times = row["ms_per_layer"]
        ratios = [f"{times[peer] / times['tileformer']:.2f}x" for peer in peers]
        if "idle" in names:  # the GPU's floor or the host's, whichever binds
            ratios.append(f"{times['tileformer'] / max(times['in a graph'], times['idle']):.2f}")
        body.append([row["workload"], *(f"{times[name]:.3f}" for name in names), *ratios])
    return table(header, body)


def _memory_table(rows: Rows) -> str:
    body = []
    for row in rows:
        peaks, times = row["peak_MiB"], row["ms_per_layer"]
        shares = [
            f"{peaks[n]:.0f} ({peaks[n] / peaks['eager']:.2f})" for n in peaks if n != "eager"
        ]
        cost = f"{times['save_memory'] / times['tileformer'] - 1:+.1%}"
        body.append([row["workload"], f"{peaks['eager']:.0f}", *shares, cost])
    return table(["peak MiB", "eager", "tileformer", "save_memory", "its time"], body)


def _padding_table(rows: Rows) -> str:
    body = []
    for row in rows:
        times = [row["ms_per_layer"][name] for name in ("tileformer", "unskipped")]
        figures = *(f"{time:.3f}" for time in times), f"{times[1] / times[0]:.2f}x"
        body.append([f"{row['workload']}, {row['mode']}", *figures])
    return table(["ms a layer", "skip_padding", "without", "gain"], body)


def _scaling_table(rows: Rows) -> str:
    first = rows[0]["figures"]
    body = [
        [row["scaling"], *(f"{x:.4g} ({x / first[k]:.1f}x)" for k, x in row["figures"].items())]
        for row in rows
    ]
    return table(["batch x length", *first], body)


def _compiled_table(rows: Rows) -> str:
    body = []
    for row in rows:
        plain, *others = row["ms_per_layer"].values()
        body.append(
            [row["compiled"], f"{plain:.3f}", *(f"{t:.3f} ({t / plain:.2f})" for t in others)]
        )
    return table(["ms a layer", *rows[0]["ms_per_layer"]], body)


def _error_table(rows: Rows) -> str:
    body = [[row["errors"], *(f"{e:.1e}" for e in row["relative"].values())] for row in rows]
    return table(["float32, relative error", *rows[0]["relative"]], body)


def _bandwidth_table(rows: Rows) -> str:
    body = []
    for row in rows:
        rates = row["TB_per_s"]
        share = f"{rates['tileformer'] / rates['copy']:.0%}"
        body.append([row["kernel"], *(f"{rate:.2f}" for rate in rates.values()), share])
    return table(["bfloat16, TB/s", *rows[0]["TB_per_s"], "share of copy"], body)


def _attention_table(rows: Rows) -> str:
    """Each ratio is the best peer's time over ours."""
    names = list(dict.fromkeys(name for row in rows for name in row["us"]))
    body = []
    for row in rows:
        us = row["us"]
        best = min(time for name, time in us.items() if name not in ("tileformer", "portable"))
        times = [f"{us[name]:.0f}" if name in us else "" for name in names]
        portable = f"{us['FlashAttention-2'] / us['portable']:.2f}x" if "portable" in us else ""
        body.append([row["attention"], *times, f"{best / us['tileformer']:.2f}x", portable])
    ratios = "against the best", "portable against FlashAttention-2"
    return table(["attention both ways, us", *names, *ratios], body)


def _variant_table(rows: Rows) -> str:
    body = [[row["variants"], *(f"{time:.0f}" for time in row["us"].values())] for row in rows]
    return table(["variants both ways, us", *rows[0]["us"]], body)
