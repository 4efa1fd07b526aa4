"""The tables and the chart of `torch.nn` stacks, and of single kernels."""

from pathlib import Path

from ..results import IN_A_GRAPH, Results, Row
from .describing import workload_words
from .markdown import cells, heading, notes, table, times
from .peers import lead, raced
from .profiles import profile_tables
from .report import Report


def _having(key: str, rows: list[Row]) -> list[Row]:
    return [row for row in rows if key in row]


def _in_mode(mode: str, rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.get("mode") == mode]


def _name(row: Row) -> str:
    return row["workload"]["name"]


def _words(row: Row) -> str:
    return workload_words(row["workload"] | ({} if row["mode"] == "training" else {"dropout": 0}))


def training(rows: list[Row]) -> str:
    return _speed_table(_in_mode("training", rows), "a forward and a backward")


def inference(rows: list[Row]) -> str:
    return _speed_table(_in_mode("inference", rows), "a forward without gradients")


def _speed_table(rows: list[Row], step: str) -> str:
    peers = raced(row["peers"] for row in rows)
    header = ["Workload", "What it is", "tileformer", "In a CUDA graph", *map(heading, peers)]
    body = [
        [
            _name(row),
            _words(row),
            *cells(row["ms_per_layer"], ["tileformer", IN_A_GRAPH, *peers], ".3f"),
            times(lead(row["ms_per_layer"], peers)),
        ]
        for row in rows
    ]
    return table(
        [*header, "Against the best peer"],
        body,
        f"Times are milliseconds a layer, for {step}. The ratio is that of tileformer called "
        "plainly. In a graph it cannot skip padding.",
        notes([(_name(row), row["notes"]) for row in rows]),
    )


def floors(rows: list[Row]) -> str:
    """The last column is our time over the GPU's floor or the host's, whichever binds."""
    body = []
    for row in _having("mode", rows):
        ms = row["ms_per_layer"]
        over = ms["tileformer"] / max(ms[IN_A_GRAPH], ms.get("idle", 0))
        label = f"{_name(row)}, {row['mode']}"
        body.append([label, *cells(ms, ["GEMMs", "idle"], ".3f"), f"{over:.2f}"])
    return table(["Floors, ms a layer", "GEMMs", "Idle", "Ours over its graph or idle"], body)


def padding(rows: list[Row]) -> str:
    body = [
        [
            f"{_name(row)}, {row['mode']}",
            _words(row),
            *cells(ms, ["unskipped", "tileformer"], ".3f"),
            times(lead(ms, ["unskipped"])),
        ]
        for row in _having("mode", rows)
        if "unskipped" in (ms := row["ms_per_layer"])
    ]
    header = "Workload", "What it is", "Without", "With `skip_padding`", "Gain"
    return table(header, body, "Times are milliseconds a layer.")


def save_memory(rows: list[Row]) -> str:
    body = [
        [
            _name(row),
            _words(row),
            f"{peaks['eager']:.0f}",
            *(f"{peaks[name] / peaks['eager']:.0%}" for name in ("tileformer", "save_memory")),
            f"{row['ms_per_layer']['save_memory'] / row['ms_per_layer']['tileformer'] - 1:+.1%}",
        ]
        for row in _in_mode("training", rows)
        if "eager" in (peaks := row["peak_MiB"])
    ]
    return table(
        [
            "Workload",
            "What it is",
            "Eager, MiB",
            "tileformer",
            "With `save_memory`",
            "Its extra time",
        ],
        body,
        "Memory is the peak's rise over a training step of the stack, and tileformer's is given as "
        "a share of eager's.",
    )


def attention(rows: list[Row]) -> str:
    rows = _having("attention", rows)
    peers = raced((row["us"] for row in rows), "tileformer", "portable")
    body = [
        [
            row["attention"],
            *cells(row["us"], ["tileformer", *peers], ".0f"),
            times(lead(row["us"], peers)),
            *cells(row["us"], ["portable"], ".0f"),
            times(lead(row["us"], ["FlashAttention-2"], "portable")),
        ]
        for row in rows
    ]
    header = ["Batch, heads, length, head size", "tileformer", *peers, "Against the best peer"]
    absence = "has no dropout" if "FlashAttention-3" in peers else "was not installed"
    return table(
        [*header, "Portable kernels", "Those against FlashAttention-2"],
        body,
        "Times are microseconds for a forward and a backward in bfloat16, each as a CUDA graph. "
        f"16:8 is 16 query heads on 8 key heads. FlashAttention-3 {absence}.",
    )


def attention_options(rows: list[Row]) -> str:
    body = [
        [f"{row['variants']}: {name}", f"{us:.0f}", f"{us / row['us']['plain']:.2f}"]
        for row in _having("variants", rows)
        for name, us in row["us"].items()
    ]
    return table(["Attention's options", "Microseconds", "Share of plain"], body)


def float32_errors(rows: list[Row]) -> str:
    body = [
        [row["errors"], *cells(row["relative"], ["tileformer", "stock"], ".1e")]
        for row in _having("errors", rows)
    ]
    return table(
        ["Call in float32", "tileformer", "Stock"],
        body,
        "Each is the worst relative error against float64, in the norm, over the output and the "
        "gradients.",
    )


def bandwidth(rows: list[Row]) -> str:
    names = "tileformer", "PyTorch", "copy"
    body = []
    for row in _having("kernel", rows):
        rates = row["TB_per_s"]
        share = f"{rates['tileformer'] / rates['copy']:.0%}"
        body.append([row["kernel"], *cells(rates, names, ".2f"), share])
    return table(["TB/s in bfloat16", *names, "Share of copy"], body)


def scaling(rows: list[Row]) -> str:
    rows = _having("scaling", rows)
    first = rows[0]["figures"] if rows else {}
    body = [
        [row["scaling"], *(f"{x:.4g} ({x / first[k]:.1f}x)" for k, x in row["figures"].items())]
        for row in rows
    ]
    return table(["Batch x length", *first], body)


def compiled(rows: list[Row]) -> str:
    rows = _having("compiled", rows)
    body = []
    for row in rows:
        plain, *others = row["ms_per_layer"].values()
        shares = (f"{time:.3f} ({time / plain:.2f})" for time in others)
        body.append([row["compiled"], f"{plain:.3f}", *shares])
    return table(["ms a layer", *raced(row["ms_per_layer"] for row in rows)], body)


def profiles(rows: list[Row]) -> str:
    races = _having("mode", rows)
    return profile_tables({f"{_name(r)}, {r['mode']}": r["kernel_ms_per_layer"] for r in races})


def draw(results: Results, path: Path) -> None:
    from .charts import draw_speedups

    panels = {
        f"A layer in {mode}: speed-up over the best peer": {
            _name(row): {name: row["ms_per_layer"][name] for name in ("tileformer", *row["peers"])}
            for row in _in_mode(mode, results.rows)
            if row["peers"]
        }
        for mode in ("training", "inference")
    }
    draw_speedups(panels, results, path)


_FLASH_ATTENTION_3 = "flash-attn-3", "xformers"
ATTENTION_REPORT = Report("attention", [attention, attention_options], _FLASH_ATTENTION_3)
REPORT = Report(
    "layers",
    [
        *(training, inference, floors, padding, save_memory, compiled, profiles),
        *(attention, bandwidth, float32_errors, scaling),
    ],
    _FLASH_ATTENTION_3,
    draw,
)
