"""What a block of `fp8_blocks.py` must give: each element in float64, and how far it may be off."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from tileformer._ops.reference.attention import dropped

from .fp8_blocks import GROUP, in_fp8
from .layers import PRECISIONS

ACTIVATIONS = {"identity": torch.clone, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}


class Bounded(NamedTuple):
    value: torch.Tensor
    slack: torch.Tensor

    def plus(self, other):
        return Bounded(self.value + other.value, self.slack + other.slack)

    def rounded(self, dtype):
        info = torch.finfo(dtype)
        return Bounded(self.value, self.slack + info.eps * (self.value.abs() + info.tiny))

    def transposed(self):
        return Bounded(self.value.T, self.slack.T)


def exactly(value):
    return Bounded(value, torch.zeros_like(value))


def spread(a, b):
    """The root of the sum of the terms' squares, in a @ b."""
    return (a.square() @ b.square()).sqrt()


def product(a, b, longest=None):
    """Each term is cut to 2^-13 of the largest term or of the sum so far, whose size is `spread`.

    The terms' signs are random, so the cuts add up as the root of their number; this allows four
    times that. Those of `a`'s elements that may have flipped add up likewise.
    """
    value, terms = a.value @ b, min(len(b), longest or len(b))
    cuts = 2.0**-11 * terms**0.5 * (spread(a.value, b) + value.abs() / 4)
    return Bounded(value, cuts + torch.minimum(a.slack @ b.abs(), 4 * spread(a.slack, b)))


def over_tokens(a, b):
    """a.T @ b, whose sum starts afresh every 1024 tokens.

    128 tokens are brought to one scale, which may cost each term 2^-15 of their largest.
    """
    sizes = F.pad(a.value.abs().amax(1) * b.abs().amax(1), (0, -len(b) % GROUP))
    largest = sizes.unflatten(0, (-1, GROUP)).amax(1).repeat_interleave(GROUP)[: len(b), None]
    value, slack = product(a.transposed(), b, 1024)
    return Bounded(value, slack + 2.0**-14 * spread((a.value.sign() * largest).T, b.sign()))


def column_sums(a, dtype):
    """The terms may have been rounded to `dtype` first, which is four deviations of this."""
    return Bounded(
        a.value.sum(0), a.slack.sum(0) + 2 * torch.finfo(dtype).eps * a.value.norm(dim=0)
    )


def quantised(x, group):
    """Where x is in doubt, so is its rounding."""
    value = in_fp8(x.value, group)
    if not x.slack.any():
        return exactly(value)
    return Bounded(value, in_fp8(x.value + x.slack, group) - in_fp8(x.value - x.slack, group))


class Foresight:
    def __init__(self, case, values, seed):
        self.case, self.seed = case, seed
        self.dtype, autocast = PRECISIONS[case.precision]
        self.half = autocast or self.dtype
        self.values = {name: value.to(self.dtype).double() for name, value in values.items()}
        for name in (*case.firsts, "last") if not case.biased else ():
            self.values[f"{name} bias"].zero_()
        # Otherwise the hidden activations and their gradient are rounded to 16 bits first.
        is_plain = not (case.biased or case.dropout or case.rank) and case.inner % GROUP == 0
        self.in_epilogue = case.kind != "attention" and (is_plain or not case.gated)

    def short(self, x):
        return x.to(self.half).double()

    def joined(self, suffix=""):
        return torch.cat([self.values[name + suffix] for name in self.case.firsts])

    def results(self):
        """By the names that `run_block` gives them, and some more."""
        case, values, half, short = self.case, self.values, self.half, self.short
        x, g = short(values["input"]), short(values["output gradient"])
        x8, g8, first8, last8 = map(in_fp8, (x, g, self.joined(), values["last"]))
        downs, last_down, last_up = self.joined(" down"), values["last down"], values["last up"]
        ups = torch.block_diag(*(values[f"{name} up"] for name in case.firsts))
        reduced, reduced_g = short(x @ downs.T), short(g @ last_up)

        inner = short(x8 @ first8.T + reduced @ ups.T) + self.joined(" bias")
        grad_hidden = short(g8 @ last8 + reduced_g @ last_down)
        inner = short(inner) if case.shares > 1 else inner
        hidden, grad = self.between(inner, grad_hidden)
        if self.in_epilogue:
            hidden8 = quantised(hidden, GROUP if case.gated else 2 * GROUP)
            halves = zip(*(part.chunk(case.shares, 1) for part in grad), strict=True)
            halves = [quantised(Bounded(*own), 2 * GROUP) for own in halves]
            grad8 = Bounded(*(torch.cat(parts, 1) for parts in zip(*halves, strict=True)))
        else:
            hidden, grad = exactly(short(hidden.value)), exactly(short(grad.value))
            hidden8, grad8 = quantised(hidden, None), quantised(grad, 2 * GROUP)

        reduced_hidden = exactly(hidden.value @ last_down.T).rounded(half)
        reduced_grad = exactly(grad.value @ ups).rounded(half)
        branch = product(hidden8, last8.T).plus(product(reduced_hidden, last_up.T))
        back = product(grad8, first8).rounded(half).plus(product(reduced_grad, downs))
        found = {
            "output": branch.rounded(half).plus(exactly(values["input"] + values["last bias"])),
            "keys": exactly(inner),
            "input": back.rounded(half).plus(exactly(values["output gradient"])),
            "last": over_tokens(hidden8, g8).transposed(),
            "last bias": column_sums(exactly(values["output gradient"]), half),
            "last up": product(reduced_hidden.transposed(), g).transposed(),
            "last down": product(exactly(reduced_g.T), hidden.value),
        }
        of_first = {
            "": over_tokens(grad8, x8),
            " bias": column_sums(grad, half),
            " down": product(reduced_grad.transposed(), x),
        }
        count = len(case.firsts)
        for i, name in enumerate(case.firsts):
            for suffix, whole in of_first.items():
                found[name + suffix] = Bounded(*(part.tensor_split(count)[i] for part in whole))
            own, own_reduced = (m.tensor_split(count, 1)[i] for m in (grad.value, reduced))
            found[f"{name} up"] = product(exactly(own.T), own_reduced)
        return {name: result.rounded(self.dtype) for name, result in found.items()}

    def between(self, inner, grad_hidden):
        """The last projection's input, and the gradient of the first one's output."""
        case = self.case
        if case.kind == "attention":
            own = F.pad(grad_hidden, (2 * case.inner, 0))
            given = self.short(self.values["keys' gradient"])
            return exactly(inner[:, 2 * case.inner :]), exactly(own + given)

        def activate(x):  # with the slope
            x = x.detach().requires_grad_()
            y = ACTIVATIONS[case.kind](x)
            return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]

        # The kernels' tanh has 11 bits, and a slope is saved in 8.
        is_smooth = case.kind in ("gelu", "silu")
        value_doubt, slope_doubt = is_smooth * 2.0**-10, is_smooth * 2.0**-7
        kept = dropped(torch.ones_like(grad_hidden), 0, case.dropout, self.seed)
        grad_hidden = grad_hidden * kept
        gate, other = inner.chunk(2, 1) if case.gated else (inner, 1.0)
        hidden = Bounded(
            activate(gate)[0] * other * kept, value_doubt * (gate * other * kept).abs()
        )
        if case.gated and self.in_epilogue:
            gate, other = in_fp8(inner, GROUP).chunk(2, 1)
        value, slope = activate(gate)
        grads = [Bounded(slope * other * grad_hidden, slope_doubt * (other * grad_hidden).abs())]
        grads += [Bounded(value * grad_hidden, value_doubt * (gate * grad_hidden).abs())]
        sides = zip(*grads[: case.shares], strict=True)
        return hidden, Bounded(*(torch.cat(parts, 1) for parts in sides))


def assert_foreseen(results, foreseen):
    failures = []
    for name, ours in results.items():
        value, slack = foreseen[name]
        assert ours.shape == value.shape, name
        excess = ((ours - value).abs() / (slack + 1e-300)).nan_to_num(torch.inf)
        if not (excess > 1).any():
            continue
        wrong, worst = (excess > 1).nonzero(), excess.argmax()
        places = [axis.unique().tolist() for axis in wrong.T]
        places = [f"{len(axis)} of {axis[:6]} .. {axis[-2:]}" for axis in places]
        got, expected, allowed = (t.flatten()[worst].item() for t in (ours, value, slack))
        failures.append(
            f"{name} {[*value.shape]}: {len(wrong)} wrong, {int((~ours.isfinite()).sum())} not "
            f"finite, along the axes at {places}; at worst {got:.6g} for {expected:.6g} +- "
            f"{allowed:.3g}; by the norm off by {(ours - value).norm() / value.norm():.3g}"
        )
    assert not failures, "\n".join(failures)
