"""The tables and the chart of whole models."""

from pathlib import Path

from ..results import IN_A_GRAPH, Results, Row
from .describing import batch_words, model_words
from .markdown import cells, heading, notes, table, times
from .peers import OURS, lead, raced
from .report import Report


def kind_of(row: Row) -> str:
    case = row["case"]
    return "inference" if case["infer"] else "everyday" if case["everyday"] else "whole"


def rows_of(kind: str, rows: list[Row]) -> list[Row]:
    return [row for row in rows if kind_of(row) == kind]


def full_size(rows: list[Row]) -> list[Row]:
    return [row for row in rows if kind_of(row) != "whole"]


def label(row: Row) -> str:
    """Several full-size cases have one title, and differ in their batches."""
    return f"{row['case']['title']}, {batch_words(row['case'])}"


def lead_of(row: Row, ours: str = "tileformer") -> float | None:
    return lead(row["ms"], raced([row["ms"]], *OURS), ours) if ours in row["ms"] else None


def whole_models(rows: list[Row]) -> str:
    return _table(rows_of("whole", rows), "a forward and a backward")


def everyday(rows: list[Row]) -> str:
    step = (
        "a forward and a backward, and in fine-tuning AdamW's step too. There each batch has new "
        "lengths, which the graphs and the compiled layers pad to one size"
    )
    return _table(rows_of("everyday", rows), step)


def inference(rows: list[Row]) -> str:
    return _table(rows_of("inference", rows), "a forward without gradients")


def _table(rows: list[Row], step: str) -> str:
    peers = raced((row["ms"] for row in rows), *OURS)
    ours = {"tileformer": "tileformer"}
    if any(IN_A_GRAPH in row["ms"] for row in rows):
        ours[IN_A_GRAPH] = "In a CUDA graph"
    header = ["Model", "What it is", *ours.values(), *map(heading, peers)]
    body = [
        [
            row["case"]["name"],
            model_words(row["case"], row["layers"]),
            *cells(row["ms"], [*ours, *peers], ".2f"),
            times(lead(row["ms"], ["eager"])),
            times(lead_of(row)),
            _share(row["peak_MiB"]),
        ]
        for row in rows
    ]
    return table(
        [*header, "Against eager", "Against the best peer", "A step's memory, of eager's"],
        body,
        f"Times are milliseconds for {step}. A step's memory is the peak's rise over what the "
        "model holds between steps, such as its weights and gradients.",
        notes([(row["case"]["name"], _notes(row)) for row in rows]),
    )


def _share(peaks: dict[str, float]) -> str:
    return f"{peaks['tileformer'] / peaks['eager']:.0%}" if peaks.get("eager") else ""


def _notes(row: Row) -> list[str]:
    count = ["{fused} of {layers} layers are fused".format(**row)]
    return count * (row["fused"] < row["layers"]) + row["notes"]


def peak_memory(rows: list[Row]) -> str:
    names = raced(row["peak_MiB"] for row in rows)
    body = [[r["case"]["name"], *cells(r["peak_MiB"], names, ".0f")] for r in rows if r["peak_MiB"]]
    return table(["Peak MiB", *names], body)


def draw(results: Results, path: Path) -> None:
    from .charts import draw_speedups

    rows = [row for row in results.rows if lead_of(row)]
    panels = {
        "A training step on a large batch, with each model cut to a few layers": {
            row["case"]["title"]: row["ms"] for row in rows_of("whole", rows)
        },
        "Full-size encoders": {label(row): row["ms"] for row in full_size(rows)},
    }
    draw_speedups(panels, results, path)


REPORT = Report(
    "models",
    [whole_models, everyday, inference, peak_memory],
    ["transformers", "peft", "timm", "liger-kernel"],
    draw,
)
