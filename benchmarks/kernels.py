"""The race on single kernels: row kernels against copy bandwidth, attention against its peers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileformer
from tileformer import functional

from .agreement import distance, require_agreement, tolerance
from .parallel import Row
from .timing import graphed, race

ELEMENTS = 2**28  # 512 MiB in bfloat16, ten times an H100's L2 cache
WIDTHS = (768, 1024, 2048, 4096)


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    length: int
    size: int
    dropout: float = 0.0
    causal: bool = False

    def __str__(self) -> str:
        extras = [f"dropout {self.dropout}"] * bool(self.dropout) + ["causal"] * self.causal
        return ", ".join([*map(str, self[:4]), *extras])


ATTENTION_SHAPES = (
    AttentionShape(32, 12, 512, 64),
    AttentionShape(32, 12, 512, 64, 0.1),
    AttentionShape(64, 16, 128, 64, 0.1),
    AttentionShape(128, 12, 197, 64),
    AttentionShape(256, 8, 100, 16, 0.1),
    AttentionShape(2, 16, 8192, 128, causal=True),
)
SWEPT_ATTENTION_SHAPES = (
    AttentionShape(1024, 4, 50, 64, 0.1),
    AttentionShape(384, 8, 77, 64, causal=True),
    AttentionShape(128, 12, 256, 32, 0.1),
    AttentionShape(32, 16, 257, 80),
    AttentionShape(32, 16, 384, 128),
    AttentionShape(16, 16, 577, 96, 0.1),
    AttentionShape(16, 12, 1024, 64, 0.1, causal=True),
    AttentionShape(8, 16, 1500, 64),
    AttentionShape(2, 16, 4000, 128),
)


def row_kernel_job() -> Callable[[], list[Row]]:
    def measure() -> list[Row]:
        rows = [row_race(name, width) for name in ("layer_norm", "softmax") for width in WIDTHS]
        return [*rows, transform_race()]

    return measure


def attention_job(shapes: Sequence[AttentionShape]) -> Callable[[], list[Row]]:
    races = [attention_race(shape) for shape in shapes]
    return lambda: [measure() for measure in races]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def both_ways(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> tuple[Tensor, ...]:
        with tileformer.strict():
            output = function(*leaves)
        return output.detach(), *torch.autograd.grad(output, leaves, grad)

    return step


def row_race(name: str, width: int) -> Row:
    x, grad = _random(ELEMENTS // width, width), _random(ELEMENTS // width, width)
    vectors = [_random(width), _random(width)] if name == "layer_norm" else []

    def step_of(library: Any) -> Callable[[], tuple[Tensor, ...]]:
        if name == "softmax":
            return both_ways(lambda x: library.softmax(x, -1), [x], grad)
        return both_ways(lambda x, *v: library.layer_norm(x, (width,), *v), [x, *vectors], grad)

    # The forward reads and writes one matrix; the backward reads two and writes one.
    return _bandwidth_race(f"{name}, width {width}", step_of(functional), step_of(F), x, passes=5)


def transform_race() -> Row:
    x = _random(ELEMENTS // (16 * 512 * 64), 16, 512, 64)

    @tileformer.strict()  # type: ignore[operator]
    def ours() -> tuple[Tensor, ...]:
        return (functional.transform4d_0213(x),)

    def stock() -> tuple[Tensor, ...]:
        return (x.permute(0, 2, 1, 3).flatten(2),)

    return _bandwidth_race("transform4d_0213", ours, stock, x, passes=2)


def _bandwidth_race(
    name: str,
    ours: Callable[[], tuple[Tensor, ...]],
    stock: Callable[[], tuple[Tensor, ...]],
    x: Tensor,
    passes: int,
) -> Row:
    require_agreement(name, distance(ours(), stock()), tolerance(x.dtype))
    target = torch.empty_like(x)
    seconds = race({"tileformer": ours, "PyTorch": stock, "copy": lambda: target.copy_(x)})
    moved = {contender: x.nbytes * (2 if contender == "copy" else passes) for contender in seconds}
    return {"kernel": name, "TB_per_s": {c: moved[c] / time / 1e12 for c, time in seconds.items()}}


def attention_race(shape: AttentionShape) -> Callable[[], Row]:
    """Forward plus backward, each as a graph, so that the host's time does not count."""
    *inputs, grad = (_random(*shape[:4]) for _ in range(4))
    stock = F.scaled_dot_product_attention
    contenders: dict[str, Callable[..., Tensor]] = {
        "tileformer": functional.scaled_dot_product_attention,
        "cuDNN": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(stock),
        "FlashAttention-2": sdpa_kernel(SDPBackend.FLASH_ATTENTION)(stock),
    }

    def step_of(name: str, dropout: float) -> Callable[[], tuple[Tensor, ...]]:
        attend = functools.partial(contenders[name], dropout_p=dropout, is_causal=shape.causal)
        return both_ways(attend, inputs, grad)

    reference = step_of("FlashAttention-2", 0.0)()
    for name in contenders:
        found = distance(step_of(name, 0.0)(), reference)
        require_agreement(f"{name} on {shape}", found, tolerance(grad.dtype))
    steps = {name: step_of(name, shape.dropout) for name in contenders}
    steps["cuDNN"]()  # builds its plan

    def measure() -> Row:
        seconds = race({name: graphed(step) for name, step in steps.items()})
        return {"attention": str(shape), "us": {name: time * 1e6 for name, time in seconds.items()}}

    return measure
