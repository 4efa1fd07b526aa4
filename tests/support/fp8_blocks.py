"""One block in FP8, on values for which every rounding along its chain can be foreseen.

Inputs round to small integers times powers of two, and weights are sparse. So the products that
are quantised again stay under 13 bits, which the tensor cores sum exactly, and no rounding flips.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tileformer._blocks.call import Layers
from tileformer._blocks.description import (
    NO_NORM,
    Adapter,
    Attention,
    Block,
    Description,
    FeedForward,
    Projection,
    tensor_names,
    to_text,
)
from tileformer._ops.masks import Masks

from .layers import PRECISIONS

GROUP = 128  # columns that can share a scale, and tokens that a weight gradient takes at once


class Case(NamedTuple):
    tokens: int
    width: int
    inner: int
    kind: str = "relu"  # an activation, or "attention"
    precision: str = "bf16"
    gated: bool = False
    separate: bool = False  # a weight for each share of the first projection
    transposed: bool = False
    biased: bool = False
    dropout: float = 0.0  # 0.5 scales exactly
    rank: int = 0  # of an adapter on each weight of a gated block with separate weights
    save_memory: bool = False

    def __str__(self):
        options = [f"{n}={getattr(self, n)}" for n in self._fields[5:] if getattr(self, n)]
        return "-".join([*map(str, self[:5]), *options])

    @property
    def shares(self):
        return 3 if self.kind == "attention" else 1 + self.gated

    @property
    def firsts(self):
        return [f"first {i}" for i in range(self.shares if self.separate else 1)]


def description_of(case):
    def projection(names):
        biases = [f"{name} bias" for name in names if case.biased]
        adapters = [
            Adapter(i, f"{name} down", f"{name} up", case.rank, 1.0, 0.0)
            for i, name in enumerate(names)
            if case.rank
        ]
        return Projection((*names,), (*biases,), case.transposed, False, (*adapters,), True)

    first, last = projection(case.firsts), projection(["last"])
    branch = FeedForward(first, case.kind, case.dropout, last, case.gated)
    if case.kind == "attention":  # each token is a sequence, so its context is its value
        branch = Attention(first, case.inner // 16, 0.0, last, 2.0**-40, head_size=16)
    return Description((Block(NO_NORM, branch, 0.0),), True, True, case.save_memory)


def powers(count, low, high, run=1):
    """Of two, in runs of equal ones. Neighbouring runs always differ."""
    steps = torch.randint(1, high - low + 1, (-(-count // run),), device="cuda")
    return 2.0 ** (low + steps.cumsum(0) % (high - low + 1)).repeat_interleave(run)[:count]


def draw_values(case):
    """In float32, with every weight [outputs, inputs]. The gradients given are among them."""
    tokens, width, inner = case[:3]

    def near(exact):  # within half a step of FP8; but adapters take their inputs unrounded
        return exact if case.rank else exact * torch.empty_like(exact).uniform_(0.98, 1.02)

    def by_token(columns, for_zeros=0):
        integers = torch.randint(-3, 4, (tokens, columns), device="cuda")
        integers = integers.where(integers != 0, for_zeros)
        return near(integers * powers(tokens, -2, 0)[:, None] * powers(columns, 0, 2, GROUP))

    def signs(*shape):  # a sum over the layer's width has 128 terms or so
        is_kept = torch.rand(shape, device="cuda") < 128 / width
        return near((torch.randint(0, 2, shape, device="cuda") * 2.0 - 1) * is_kept)

    # What a group of hidden columns gains in the first weight it loses in the last, so that all
    # groups count alike in the sums over them.
    groups = powers(inner, -2, 2, GROUP)
    channels = powers(case.shares * inner, -7, -5) * groups.repeat(case.shares)
    last_channels = powers(width, -2, 0)
    values = {
        "input": by_token(width),
        "output gradient": by_token(width) / 64,
        # With no zeros, beside which the scores' rounding errors would show.
        "keys' gradient": by_token(3 * inner, 1) / groups.repeat(3) / 8,
        "last": signs(width, inner) * last_channels[:, None] / groups,
        "last bias": torch.randn(width, device="cuda"),
        "last down": signs(case.rank, inner) / groups / 8,
        "last up": signs(width, case.rank) * last_channels[:, None],
    }
    for name, own in zip(case.firsts, channels.chunk(len(case.firsts)), strict=True):
        values[name] = signs(len(own), width) * own[:, None]
        values[f"{name} bias"] = torch.randint(-8, 9, own.shape, device="cuda") * own
        values[f"{name} down"] = signs(case.rank, width) / 4
        values[f"{name} up"] = signs(len(own), case.rank) * own[:, None]
    return values


def run_block(case, values, retain_graph=False):
    """The results, and the gradients under their tensors' names."""
    description, (dtype, autocast) = description_of(case), PRECISIONS[case.precision]
    names = ["input", *tensor_names(description)]
    turned = {*case.firsts, "last"} if case.transposed else ()
    leaves = [(values[n].T if n in turned else values[n]).to(dtype).contiguous() for n in names]
    x, *tensors = leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    layers = Layers([to_text(description)], [tensors], True, Masks(), "portable")
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        outputs = layers.results(x[:, None], None, case.kind == "attention")
    given = zip(outputs, ("output gradient", "keys' gradient"), strict=False)
    given = [values[name][:, None].to(output.dtype) for output, name in given]
    if retain_graph:  # the second backward shows what the first did to the saved bytes
        torch.autograd.grad(outputs, leaves, given, retain_graph=True)
    gradients = torch.autograd.grad(outputs, leaves, given, retain_graph=retain_graph)
    results = {n: g.T if n in turned else g for n, g in zip(names, gradients, strict=True)}
    return results | {
        n: y.detach()[:, 0] for n, y in zip(("output", "keys"), outputs, strict=False)
    }


def in_fp8(x, group=None):
    """float64, rounded under a scale for each row or for each `group` of its columns."""
    columns, group = x.size(1), group or x.size(1)
    parts = F.pad(x, (0, -columns % group)).unflatten(1, (-1, group))
    largest = parts.abs().amax(2, keepdim=True).clamp_min(2.0**-200)
    scale = largest / largest.frexp().mantissa / 256
    return ((parts / scale).to(torch.float8_e4m3fn).double() * scale).flatten(1)[:, :columns]
