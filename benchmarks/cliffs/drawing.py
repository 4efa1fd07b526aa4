"""The cases that once lost, and random ones."""

import math
import random
from collections.abc import Callable
from typing import Any

from .cases import Attention, Case, Chunk, Layer, LayerNorm, Linear, Softmax, Weights

NAMED = (
    Attention(1, 8, 8, 1, 32768, 128),
    Attention(2, 32, 1, 2048, 2048, 128, "causal", trains=True),
    Attention(4, 14, 2, 2048, 2048, 64, "causal", trains=True),
    Layer(1, 16384, 12, 64, 3072, trains=True, deterministic=True),
    Chunk(1, 32, 8, 16, 4096),
    Chunk(1, 32, 8, 16, 4096, bits=4),
    Layer(4, 4096, 12, 64, 3072, "bias", trains=True),
    Layer(4, 4096, 12, 64, 3072, "learned bias", trains=True),
    Weights(16, 1024, 12, 64),
    Softmax((2**24, 2)),
    Softmax((8, 151936)),
    Softmax((64, 1024, 1024), 1),
)
_HEAD_SIZES = (8, 16, 32, 40, 48, 64, 64, 64, 80, 96, 128, 128, 160, 256)
_MOST_SCORES = 2**29


class _Drawing(random.Random):
    def size(self, least: int, most: int) -> int:
        """Uniform in the logarithm. Half of them are round, as real sizes are."""
        size = round(math.exp(self.uniform(math.log(least), math.log(max(most, least)))))
        return size if self.random() < 0.5 else max(least, 1 << size.bit_length() - 1)

    def options(self, *precisions: str, drops: bool = False) -> dict[str, Any]:
        trains = self.random() < 0.5
        dropout = self.choice((0.0, 0.1)) if trains and drops else 0.0
        precision = self.choice(("bf16", "bf16", "fp16", "fp32", *precisions))
        return {"precision": precision, "trains": trains, "dropout": dropout}

    def mask(self, trains: bool, *others: str) -> str:
        masks = "none", "none", "causal", "causal", "padding", "bias", *others
        return self.choice(masks + ("learned bias",) * trains)

    def attention(self) -> Case:
        options, keys = self.options(drops=True), self.size(16, 8192)
        queries = self.choice((keys, keys, keys, self.size(1, 4096), 1))
        key_heads = self.size(1, 16)
        heads = key_heads * self.choice((1, 1, 1, 2, 4))
        most = min(_MOST_SCORES // (queries * keys), 2**20 // max(queries, keys)) // heads
        sizes = self.size(1, most), heads, key_heads, queries, keys, self.choice(_HEAD_SIZES)
        return Attention(*sizes, self.mask(options["trains"], "bool"), **options)

    def layer(self) -> Case:
        options, length = self.options("amp", drops=True), self.size(8, 4096)
        heads, size = self.size(1, 16), self.choice(_HEAD_SIZES[:-2])
        batch = self.size(1, min(_MOST_SCORES // (heads * length**2), 2**15 // length))
        hidden = self.choice((4 * heads * size, 2048, self.size(32, 4096)))
        switches = self.mask(options["trains"]), self.choice(("gelu", "relu")), self.random() < 0.5
        return Layer(batch, length, heads, size, hidden, *switches, **options)

    def weights(self) -> Case:
        length, heads = self.size(16, 2048), self.size(1, 16)
        sizes = self.size(1, min(2**27 // (heads * length**2), 2**15 // length)), length, heads
        return Weights(*sizes, self.choice(_HEAD_SIZES[:-2]), self.random() < 0.7, **self.options())

    def softmax(self) -> Case:
        width, inner = self.size(2, 2**18), self.choice((1, 1, self.size(2, 4096)))
        inner = min(inner, 2**26 // width)
        shape = max(self.size(2**20, 2**27) // (width * inner), 1), width, inner
        return Softmax(shape, 1, **self.options())

    def layer_norm(self) -> Case:
        width = self.size(4, 2**15)
        return LayerNorm(self.size(2**20, 2**27) // width, width, **self.options())

    def linear(self) -> Case:
        return Linear(
            self.size(1, 2**15), self.size(16, 8192), self.size(16, 8192), **self.options("amp")
        )


def draw_cases(count: int, seed: int) -> list[Case]:
    drawing = _Drawing(seed)
    shares: dict[Callable[[], Case], int] = {
        drawing.attention: 7,
        drawing.layer: 6,
        drawing.softmax: 3,
        drawing.layer_norm: 2,
        drawing.weights: 1,
        drawing.linear: 1,
    }
    return [draw() for draw in drawing.choices([*shares], [*shares.values()], k=count)]
