"""The README's few lines: the range of each ratio, and the cases in which a peer is faster."""

from collections.abc import Iterable, Mapping

from ..results import IN_A_GRAPH, Row
from . import fp8, generation, models
from .markdown import listed, times
from .peers import lead

Ratios = Mapping[str, float | None]  # by each case's name; None where the peer was not raced


def headline(model_rows: list[Row], generation_rows: list[Row], fp8_rows: list[Row]) -> str:
    whole = models.rows_of("whole", model_rows)
    jobs = models.full_size(model_rows)
    lines = [
        f"**Training {len(whole)} models, each cut to a few layers:** {_models(whole)}",
        f"**Fine-tuning and embedding with full-size encoders:** {_models(jobs)}"
        f"{_in_a_graph(jobs)}",
        f"**`generate`, with a 16-bit `HuggingFaceCache`:** {_generation(generation_rows)}",
        f"**Training with `fp8=True`:** {_fp8(fp8_rows)}",
    ]
    return "\n".join(f"- {line}" for line in lines)


def _models(rows: list[Row]) -> str:
    best = {row["case"]["name"]: models.lead_of(row) for row in rows}
    eager = (lead(row["ms"], ["eager"]) for row in rows)
    return (
        f"{_span(best.values())} the speed of the best peer, and {_span(eager)} that of eager "
        f"PyTorch.{_losses('A peer', best)}"
    )


def _in_a_graph(rows: list[Row]) -> str:
    """On the rows that a peer wins."""
    ratios = [models.lead_of(row, IN_A_GRAPH) for row in rows if (models.lead_of(row) or 1) < 1]
    if not ratios or None in ratios:
        return ""
    return f" There tileformer in a CUDA graph has {_span(ratios)} that peer's speed."


def _generation(rows: list[Row]) -> str:
    stock, static = (
        {
            "{title} at batch {batch}".format(**row["case"]): lead(ms, [peer], "16-bit")
            for row in generation.races_in(rows)
            if "16-bit" in (ms := generation.token_ms(row))
        }
        for peer in ("stock", "static")
    )
    count = sum(ratio is not None for ratio in static.values())
    where = f", in the {count} of {len(static)} cases that race it" * (count < len(static))
    return (
        f"{_span(stock.values())} the speed of stock, and {_span(static.values())} that of the "
        f"best peer, transformers' compiled static cache{where}."
        f"{_losses('That cache', static)}{_losses('Stock', stock)}"
    )


def _fp8(rows: list[Row]) -> str:
    """The peers' range is on layers, since on a model they have no graph, which flatters us."""
    layers = [row for row in rows if row["unit"] == "layer"]
    own = (lead(row["ms"], ["16 bits"], "FP8") for row in rows)
    best = {fp8.label(row): lead(row["ms"], fp8.peers_in(rows), "FP8") for row in rows}
    on_layers = _span(best[fp8.label(row)] for row in layers)
    return (
        f"{_span(own)} the speed of tileformer's 16 bits, and on a layer {on_layers} that of the "
        f"best FP8 peer ({' or '.join(fp8.peers_in(layers))}).{_losses('A peer', best)}"
    )


def _span(ratios: Iterable[float | None]) -> str:
    if not (known := [ratio for ratio in ratios if ratio is not None]):
        raise LookupError("a line's peer was raced in no case")
    return " to ".join(dict.fromkeys([times(min(known)), times(max(known))]))


def _losses(who: str, ratios: Ratios) -> str:
    names = [name for name, ratio in ratios.items() if ratio is not None and ratio < 1]
    return f" {who} is faster on {listed(names)}." if names else ""
