"""Races decode attention and a whole model's step against cuDNN, and times filling a cache."""

import argparse
import json
from pathlib import Path

import torch

import tileformer

from ..parallel import Row
from ..tables import table
from .attention import CONTEXT, HEAD_SIZE, SHAPES, Shape, attention_race
from .filling import HEAD_SIZES, filling_race
from .model import LanguageModel, model_race


def print_attention(rows: list[Row]) -> None:
    ours = {
        "INT4": "INT4, one group",
        "default rows": "KVCache's rows",
        "KVCache": "with its append",
        "bfloat16": "bfloat16",
    }
    lines = []
    for row in rows:
        times, shares = row["us"], row["share_of_copy"]
        peer = min(time for name, time in times.items() if name not in ours)
        cells = (f"{times[n]:.1f}, {peer / times[n]:.2f}x, {shares[n]:.0%}" for n in ours)
        lines.append([row["shape"], f"{peer:.1f}", *cells])
    title = (
        f"One query, context {CONTEXT}, head size {HEAD_SIZE}: us, gain, share of copy bandwidth"
    )
    _print_table(title, ["Batch, heads", "cuDNN", *ours.values()], lines)


def print_models(rows: list[Row]) -> None:
    """Fused layers are part of the gain over cuDNN. The gain over 16 bits is the format's alone."""
    lines = []
    for row in rows:
        rates = row["tokens_per_s"]
        cells = (
            f"{rate:,.0f}, {rate / rates['cuDNN']:.2f}x, {rate / rates['bits=16']:.2f}x"
            for rate in rates.values()
        )
        lines.append([str(row["batch"]), *cells])
    title = (
        f"A model of {LanguageModel.LAYERS} layers: tokens a second, gain over cuDNN and 16 bits"
    )
    _print_table(title, ["Batch", *rows[0]["tokens_per_s"]], lines)


def print_filling(rows: list[Row]) -> None:
    lines = [
        [
            str(row["head_size"]),
            *(f"{time:.0f}, {row['share_of_copy'][name]:.0%}" for name, time in row["us"].items()),
        ]
        for row in rows
    ]
    title = "Storing a long prompt: us, share of copy bandwidth"
    _print_table(title, ["Head size", *rows[0]["us"]], lines)


def _print_table(title: str, header: list[str], lines: list[list[str]]) -> None:
    print(f"\n{title}\n\n{table(header, lines)}")


def parse_shape(text: str) -> Shape:
    shape = Shape(*map(int, text.replace(":", ",").split(",")))
    if min(shape) < 1 or shape.heads % shape.kv_heads:
        raise argparse.ArgumentTypeError(f"{text} needs positive sizes, and KV heads that divide")
    return shape


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument(
        "shapes", nargs="*", type=parse_shape, default=SHAPES, metavar="BATCH,HEADS:KV_HEADS"
    )
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a CUDA GPU.\n")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with torch.no_grad(), tileformer.strict():
        attention = [attention_race(shape) for shape in arguments.shapes]
        print_attention(attention)
        generation = [model_race(batch) for batch in (1, 32)]
        print_models(generation)
        filling = [filling_race(size) for size in HEAD_SIZES]
        print_filling(filling)
    if arguments.json:
        figures = {"attention": attention, "generation": generation, "filling": filling}
        arguments.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
