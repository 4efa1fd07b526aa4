"""Races decode attention against cuDNN on a bfloat16 cache, and a whole model's step likewise."""

import argparse
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileformer
from tileformer import KVCache, functional

from .agreement import distance, require_agreement, tolerance
from .timing import graphed, race

CONTEXT = 8192
HEAD_SIZE = 128
ROTATED_BYTES = 400e6  # the caches that a contender goes round: eight times an H100's L2
ROUND_SECONDS = 0.01
INT4_TOLERANCE = 0.2  # on normal data, 4 bits change attention by about 0.14
DEFAULT_GROUPS = inspect.signature(KVCache).parameters["groups"].default

Step = Callable[[], Tensor]


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int

    def __str__(self) -> str:
        return f"{self.batch}, {self.heads}:{self.kv_heads}"


SHAPES = (
    Shape(32, 8, 1),
    Shape(128, 8, 1),
    Shape(512, 8, 1),
    Shape(32, 32, 8),
    Shape(32, 28, 4),
    Shape(64, 32, 2),
)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All are [batch, tokens, heads, size]."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)


def _head_major(x: Tensor) -> Tensor:
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def attention_race(shape: Shape) -> dict[str, Any]:
    """Each contender goes round its own copies of one cache, inside one graph."""
    q = _random(shape.batch, 1, shape.heads, HEAD_SIZE)
    k, v = (_random(shape.batch, CONTEXT, shape.kv_heads, HEAD_SIZE) for _ in range(2))
    lengths = torch.full((shape.batch,), CONTEXT, dtype=torch.int32, device="cuda")

    caches: list[KVCache] = []

    def on_cudnn(layout: Callable[[Tensor], Tensor]) -> Step:
        keys, values = layout(k.clone()), layout(v.clone())
        return lambda: cudnn_attention(q, keys, values)

    def on_kernel(store: Callable[[Tensor], Tensor]) -> Step:
        keys, values = store(k), store(v)
        return lambda: functional.decode_attention(q, keys, values, lengths)

    def on_default_cache() -> Step:
        cache = KVCache(1, shape.batch, CONTEXT, shape.kv_heads, HEAD_SIZE, device="cuda")
        cache.append(k[:, :-1], v[:, :-1])
        caches.append(cache)
        return lambda: cache.attend(q, k[:, -1:], v[:, -1:])

    def on_default_rows() -> Step:
        sizes = 1, shape.batch, CONTEXT, shape.kv_heads, HEAD_SIZE
        cache = KVCache(*sizes, rotate=False, centre=False, device="cuda")
        cache.append(k, v)
        rows = cache._layers[0]
        return lambda: functional.decode_attention(q, rows.keys, rows.values, lengths)

    def cache_bytes(groups: int) -> int:
        return 2 * k[..., 0].numel() * (HEAD_SIZE // 2 + 4 * groups)

    contenders: dict[str, tuple[Callable[[], Step], int]] = {
        "cuDNN by token": (lambda: on_cudnn(Tensor.contiguous), 2 * k.nbytes),
        "cuDNN by head": (lambda: on_cudnn(_head_major), 2 * k.nbytes),
        "INT4": (lambda: on_kernel(functional.quantize_kv), cache_bytes(1)),
        "default rows": (on_default_rows, cache_bytes(DEFAULT_GROUPS)),
        "KVCache": (on_default_cache, cache_bytes(DEFAULT_GROUPS)),
        "bfloat16": (lambda: on_kernel(Tensor.clone), 2 * k.nbytes),
    }
    if shape.kv_heads == 1:
        del contenders["cuDNN by head"]  # the same layout
    reference = cudnn_attention(q, k, v)
    steps, copies = {}, {}
    for name, (build, size) in contenders.items():
        caches.clear()
        calls = [build() for _ in range(max(2, round(ROTATED_BYTES / size)))]
        steps[name], copies[name] = graphed(_repeatable(calls, caches)), len(calls)
        limit = INT4_TOLERANCE if size < k.nbytes else tolerance(q.dtype)
        require_agreement(f"{name} on {shape}", distance([steps[name]()], [reference]), limit)
    source = torch.empty(2**29, dtype=torch.uint8, device="cuda").random_()
    target = torch.empty_like(source)
    seconds = race({**steps, "copy": lambda: target.copy_(source)}, ROUND_SECONDS)
    copy_rate = 2 * source.nbytes / seconds.pop("copy")
    seconds = {name: time / copies[name] for name, time in seconds.items()}
    return {
        "shape": str(shape),
        "us": {name: time * 1e6 for name, time in seconds.items()},
        "share_of_copy": {n: contenders[n][1] / time / copy_rate for n, time in seconds.items()},
    }


def _repeatable(calls: list[Step], caches: list[KVCache]) -> Step:
    """Makes the calls, then winds the caches back by a token in one launch, which is timed too."""
    lengths = [layer.lengths for cache in caches for layer in cache._layers]

    def run() -> Tensor:
        outputs = [call() for call in calls]
        if lengths:
            torch._foreach_sub_(lengths, 1)
        return outputs[-1]

    return run


class LanguageModel(nn.Module):
    """With random weights, and as many KV heads as query heads, which is all that the layer has."""

    VOCABULARY, HEADS, LAYERS = 32000, 16, 4

    def __init__(self) -> None:
        super().__init__()
        width = self.HEADS * HEAD_SIZE
        layer = tileformer.TransformerEncoderLayer(
            width, self.HEADS, 4 * width, activation="gelu", batch_first=True, norm_first=True
        )
        self.embedding = nn.Embedding(self.VOCABULARY, width)
        self.stack = tileformer.TransformerEncoder(layer, self.LAYERS, enable_nested_tensor=False)
        self.head = nn.Linear(width, self.VOCABULARY)

    def on_cache(self, tokens: Tensor, cache: KVCache) -> Tensor:
        return self.head(self.stack(self.embedding(tokens), is_causal=True, cache=cache))

    def on_cudnn(self, tokens: Tensor, caches: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The same step in PyTorch's own operators, at one fixed length."""
        x = self.embedding(tokens)
        layer: Any
        for layer, (keys, values) in zip(self.stack.layers, caches, strict=True):
            attention = layer.self_attn
            normalised = nn.LayerNorm.forward(layer.norm1, x)
            packed = F.linear(normalised, attention.in_proj_weight, attention.in_proj_bias)
            q, keys[:, -1:], values[:, -1:] = packed.unflatten(2, (3, self.HEADS, -1)).unbind(2)
            x = x + attention.out_proj(cudnn_attention(q, keys, values).flatten(2))
            x = x + layer._ff_block(nn.LayerNorm.forward(layer.norm2, x))
        return self.head(x)


def generation_race(batch: int) -> dict[str, Any]:
    """From a token to the next, as one graph."""
    with torch.device("cuda"):
        model = LanguageModel().bfloat16().eval()
        tokens = torch.randint(model.VOCABULARY, (batch, 1))
    k, v = (_head_major(_random(batch, CONTEXT, model.HEADS, HEAD_SIZE)) for _ in range(2))
    plain = [(k.clone(), v.clone()) for _ in range(model.LAYERS)]

    def on_cache(**options: Any) -> Step:
        cache = KVCache.for_model(model, batch, CONTEXT, **options)
        for layer in range(model.LAYERS):
            cache.append(k[:, :-1], v[:, :-1], layer)
        return _repeatable([lambda: model.on_cache(tokens, cache)], [cache])

    logits = {
        "cuDNN": lambda: model.on_cudnn(tokens, plain),
        "bits=16": on_cache(bits=16),
        "defaults": on_cache(),
        "groups=1": on_cache(groups=1),
    }
    for name, step in logits.items():
        found = distance([step()], [logits["cuDNN"]()])
        require_agreement(f"the model on {name}", found, tolerance(torch.bfloat16))
    seconds = race({name: graphed(_choosing(step)) for name, step in logits.items()}, ROUND_SECONDS)
    return {"batch": batch, "tokens_per_s": {name: batch / time for name, time in seconds.items()}}


def _choosing(logits: Step) -> Step:
    return lambda: logits().argmax(-1)


def print_attention(rows: list[dict[str, Any]]) -> None:
    ours = ("INT4", "default rows", "KVCache", "bfloat16")
    print(
        f"One query, context {CONTEXT}, head size {HEAD_SIZE}: us, gain, share of copy bandwidth\n"
    )
    print(
        "| Batch, heads | cuDNN | INT4, one group | KVCache's rows | with its append | bfloat16 |"
    )
    print("|---|---|---|---|---|---|")
    for row in rows:
        times, shares = row["us"], row["share_of_copy"]
        peer = min(time for name, time in times.items() if name not in ours)
        cells = (f"{times[n]:.1f}, {peer / times[n]:.2f}x, {shares[n]:.0%}" for n in ours)
        print(f"| {row['shape']} | {peer:.1f} | {' | '.join(cells)} |")


def print_generation(rows: list[dict[str, Any]]) -> None:
    names = list(rows[0]["tokens_per_s"])
    print(f"\nTokens a second from a model of {LanguageModel.LAYERS} layers, and the gain\n")
    print(f"| Batch | {' | '.join(names)} |\n|{'---|' * (1 + len(names))}")
    for row in rows:
        rates = row["tokens_per_s"]
        cells = (f"{rate:,.0f}, {rate / rates['cuDNN']:.2f}x" for rate in rates.values())
        print(f"| {row['batch']} | {' | '.join(cells)} |")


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

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    with torch.no_grad(), tileformer.strict():
        attention = [attention_race(shape) for shape in arguments.shapes]
        print_attention(attention)
        generation = [generation_race(batch) for batch in (1, 32)]
        print_generation(generation)
    if arguments.json:
        arguments.json.write_text(json.dumps({"attention": attention, "generation": generation}))


if __name__ == "__main__":
    main()
