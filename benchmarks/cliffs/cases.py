"""A case is a few numbers and switches, from which it builds one step for each side."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tileformer
from tileformer import functional

from ..device import DEVICE

Step = Callable[[], tuple[Tensor, ...]]
Sides = tuple[Step, Step]  # ours, and stock's
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "amp": torch.float32,
}


@dataclasses.dataclass(kw_only=True)
class Case:
    precision: str = "bf16"
    trains: bool = False
    dropout: float = 0.0
    deterministic: bool = False

    def __str__(self) -> str:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        words = [
            field.name if value is True else f"{field.name} {value}"
            for field, value in values
            if value != field.default
        ]
        return f"{type(self).__name__}: {', '.join(words)}"

    def sides(self) -> Sides:
        raise NotImplementedError

    @contextlib.contextmanager
    def conditions(self) -> Iterator[None]:
        torch.use_deterministic_algorithms(self.deterministic)
        try:
            with torch.set_grad_enabled(self.trains):
                yield
        finally:
            torch.use_deterministic_algorithms(False)

    def random(self, *shape: int) -> Tensor:
        dtype = DTYPES[self.precision]
        return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=self.trains)

    def step(self, call: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Step:
        grads: list[Tensor] = []
        autocasts = self.precision == "amp"

        def run() -> tuple[Tensor, ...]:
            with torch.autocast(DEVICE, torch.bfloat16) if autocasts else contextlib.nullcontext():
                output = call()
            if not self.trains:
                return (output,)
            if not grads:
                generator = torch.Generator(DEVICE).manual_seed(1)  # not that of the inputs
                grads.append(
                    torch.randn(output.shape, generator=generator, device=DEVICE).to(output)
                )
            return output.detach(), *torch.autograd.grad(output, leaves, grads)

        return run

    def of_functions(self, call: Callable[[Any], Tensor], leaves: Sequence[Tensor]) -> Sides:
        return self.step(lambda: call(functional), leaves), self.step(lambda: call(F), leaves)

    def of_modules(
        self, stock: nn.Module, call: Callable[[nn.Module], Tensor], leaves: Sequence[Tensor]
    ) -> Sides:
        stock.to(DEVICE, DTYPES[self.precision]).train(self.trains)
        ours = tileformer.convert(copy.deepcopy(stock))
        return (
            self.step(lambda: call(ours), [*leaves, *ours.parameters()]),
            self.step(lambda: call(stock), [*leaves, *stock.parameters()]),
        )


def _real_tokens(batch: int, length: int) -> Tensor:
    lengths = torch.randint(length // 3 + 1, length + 1, (batch, 1), device=DEVICE)
    return torch.arange(length, device=DEVICE) < lengths


@dataclasses.dataclass
class Attention(Case):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    size: int
    mask: str = "none"  # or causal, padding, bool, bias, learned bias

    def sides(self) -> Sides:
        shapes = (self.heads, self.queries), *[(self.key_heads, self.keys)] * 2
        q, k, v = leaves = [self.random(self.batch, *shape, self.size) for shape in shapes]
        mask = None
        if self.mask == "padding":
            mask = _real_tokens(self.batch, self.keys)[:, None, None]
        elif self.mask == "bool":
            mask = torch.rand(self.queries, self.keys, device=DEVICE) < 0.9
        elif self.mask.endswith("bias"):
            mask = self.random(1, self.heads, self.queries, self.keys)
            leaves += [mask] * mask.requires_grad_(self.mask == "learned bias").requires_grad
        arguments = q, k, v, mask, self.dropout, self.mask == "causal"
        grouped = self.heads != self.key_heads
        return self.of_functions(
            lambda library: library.scaled_dot_product_attention(*arguments, enable_gqa=grouped),
            leaves,
        )


@dataclasses.dataclass
class Layer(Case):
    batch: int
    length: int
    heads: int
    size: int
    hidden: int
    mask: str = "none"  # or causal, padding, bias, learned bias
    activation: str = "gelu"
    norm_first: bool = False

    def sides(self) -> Sides:
        width = self.heads * self.size
        stock = nn.TransformerEncoderLayer(
            width,
            self.heads,
            self.hidden,
            self.dropout,
            self.activation,
            batch_first=True,
            norm_first=self.norm_first,
        )
        leaves = [self.random(self.batch, self.length, width)]
        mask = None
        padding = ~_real_tokens(self.batch, self.length) if self.mask == "padding" else None
        if self.mask == "causal":
            mask = torch.ones(self.length, self.length, dtype=torch.bool, device=DEVICE).triu(1)
        elif self.mask.endswith("bias"):
            mask = self.random(self.length, self.length)
            leaves += [mask] * mask.requires_grad_(self.mask == "learned bias").requires_grad
        arguments = leaves[0], mask, padding, self.mask == "causal"
        return self.of_modules(stock, lambda layer: layer(*arguments), leaves)


@dataclasses.dataclass
class Weights(Case):
    """`MultiheadAttention`, returning them."""

    batch: int
    length: int
    heads: int
    size: int
    averaged: bool = True

    def sides(self) -> Sides:
        width = self.heads * self.size
        stock = nn.MultiheadAttention(width, self.heads, self.dropout, batch_first=True)
        x = self.random(self.batch, self.length, width)
        part = 0 if self.trains else 1
        return self.of_modules(
            stock, lambda module: module(x, x, x, average_attn_weights=self.averaged)[part], [x]
        )


@dataclasses.dataclass
class Softmax(Case):
    shape: tuple[int, ...]
    axis: int = -1

    def sides(self) -> Sides:
        x = self.random(*self.shape)
        return self.of_functions(lambda library: library.softmax(x, self.axis), [x])


@dataclasses.dataclass
class LayerNorm(Case):
    rows: int
    width: int

    def sides(self) -> Sides:
        x, *vectors = (
            self.random(self.rows, self.width),
            self.random(self.width),
            self.random(self.width),
        )
        return self.of_functions(
            lambda library: library.layer_norm(x, (self.width,), *vectors), [x, *vectors]
        )


@dataclasses.dataclass
class Linear(Case):
    rows: int
    inputs: int
    outputs: int

    def sides(self) -> Sides:
        shapes = (self.rows, self.inputs), (self.outputs, self.inputs), (self.outputs,)
        leaves = [self.random(*shape) for shape in shapes]
        return self.of_functions(lambda library: library.linear(*leaves), leaves)


@dataclasses.dataclass
class Chunk(Case):
    """New tokens into a `KVCache`, against concatenated keys and causality that aligns the last."""

    batch: int
    heads: int
    key_heads: int
    held: int
    tokens: int
    bits: int = 16

    def sides(self) -> Sides:
        from torch.nn.attention.bias import causal_lower_right

        size, length = 128, self.held + self.tokens
        q = self.random(self.batch, self.tokens, self.heads, size)
        old, new = (
            [self.random(self.batch, n, self.key_heads, size) for _ in "kv"]
            for n in (self.held, self.tokens)
        )
        cache = tileformer.KVCache(
            1, self.batch, length, self.key_heads, size, bits=self.bits, device=DEVICE
        )
        cache.append(old[0], old[1])

        def ours() -> Tensor:
            cache.truncate(self.held)
            return cache.attend(q, new[0], new[1])

        def stock() -> Tensor:
            k, v = (torch.cat(pair, 1).transpose(1, 2) for pair in zip(old, new, strict=True))
            mask = causal_lower_right(self.tokens, length)
            return F.scaled_dot_product_attention(
                q.transpose(1, 2), k, v, mask, enable_gqa=True
            ).transpose(1, 2)

        return self.step(ours, []), self.step(stock, [])
