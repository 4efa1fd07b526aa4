"""Tiled float32 attention, on data that splitting into parts could get wrong."""

import functools

import pytest
import torch
import torch.nn.functional as F

import tileformer
from support import replay
from support.accuracy import (
    assert_accurate,
    assert_identical,
    short,
    stock_training_path,
    unaligned,
)
from tileformer import functional

pytestmark = pytest.mark.gpu
ours = functional.scaled_dot_product_attention
NAMES = ("query", "key", "value", "grad_out")
LARGEST, SMALLEST = torch.finfo().max, torch.finfo().tiny

each_size = pytest.mark.parametrize("size", [8, 16, 32, 64, 128])
# One block holds all keys of the first, and several share the second.
each_length = pytest.mark.parametrize("length", [50, 700])


def draw(queries, keys, size, sample=torch.randn, batch=2, heads=3):
    lengths = (queries, keys, keys, queries)
    return {
        name: sample(batch, heads, length, size, device="cuda")
        for name, length in zip(NAMES, lengths, strict=True)
    }


def run(attend, tensors, dtype=torch.float32):
    *leaves, grad_out = (tensors[name].detach().to(dtype) for name in NAMES)
    out = attend(*(leaf.requires_grad_() for leaf in leaves))
    gradients = torch.autograd.grad(out, leaves, grad_out)
    return {"out": out.detach(), **dict(zip(NAMES, gradients, strict=False))}


def run_all(tensors, dropout=0.0, **options):
    """Ours, stock's and the reference."""
    stock = F.scaled_dot_product_attention
    if dropout:
        scores = (*tensors["query"].shape[:3], tensors["key"].size(2))
        factors = replay.dropout_factors("attention", dropout, replay.next_seed(), scores)
        stock = replay.attention_with(factors)
    stock = functools.partial(stock, **options)
    results = run(functools.partial(ours, dropout_p=dropout, **options), tensors)
    with stock_training_path():
        return results, run(stock, tensors), run(stock, tensors, torch.float64)


def check(tensors, **options):
    results, peer, reference = run_all(tensors, **options)
    assert all(tensor.isfinite().all() for tensor in peer.values())
    assert_accurate(results, peer, reference, torch.float32)


def check_ill_conditioned(tensors):
    """With huge scores, the largest error is the luck of one near tie, for stock as for us.

    So the rule is applied to the errors that half and nine tenths of the heads stay under, and the
    worst head must be of stock's order.
    """
    results, peer, reference = run_all(tensors)
    shares, factors = torch.tensor([[0.5, 0.9, 1.0], [2, 2, 50]], device="cuda").double()
    for name, exact in reference.items():
        own, stocks, scale = (
            t.abs().amax((2, 3)).quantile(shares)
            for t in (results[name] - exact, peer[name] - exact, exact)
        )
        assert (own <= factors * stocks + 2 * torch.finfo().eps * scale).all(), (name, own, stocks)


def scales(*shape):
    """From 1e-8 to 1e8."""
    return 10 ** (16 * torch.rand(shape, device="cuda") - 8)


@pytest.mark.parametrize("size", [3, 8, 12, 32, 50, 64, 128])
@pytest.mark.parametrize("length", [15, 16, 17, 33, 48, 64, 65, 100, 128, 129, 257])
def test_every_number_of_warps(length, size):
    check(draw(length, length, size, batch=9), dropout=0.1)
    check(draw(length, length, size, batch=9), is_causal=True)


@pytest.mark.parametrize("size", [8, 64])
@pytest.mark.parametrize("lengths", [(64, 100_000), (100_000, 64), (4096, 4096)], ids=short)
@pytest.mark.parametrize("sample", [torch.randn, torch.rand], ids=["signed", "positive"])
def test_long_sums(sample, lengths, size, either_order):
    check(draw(*lengths, size, sample, batch=1, heads=2))


@each_size
@each_length
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_all_positive_terms(dropout, length, size):
    check(draw(length, length, size, torch.rand), dropout=dropout)


@each_size
def test_scores_that_keep_growing(size):
    tensors = draw(200, 3000, size)
    tensors["query"][..., 0] = 1
    tensors["key"][..., 0] = torch.linspace(0, 12 * size**0.5, 3000, device="cuda")
    check(tensors)


@each_size
@each_length
@pytest.mark.parametrize("factor", [4, 30, 1000])
def test_large_logits(factor, length, size):
    tensors = draw(length, length, size, batch=30_000 // length)
    tensors["query"] *= factor
    check_ill_conditioned(tensors)


@each_size
@each_length
@pytest.mark.parametrize("scaled", [*NAMES, "all"])
def test_token_scales(scaled, length, size):
    tensors = draw(length, length, size, batch=40_000 // length)
    factors = scales(*tensors["key"].shape[:3], 1)
    for name in NAMES if scaled == "all" else [scaled]:
        tensors[name] *= factors
    (check if scaled in ("value", "grad_out") else check_ill_conditioned)(tensors)


@each_size
@each_length
def test_feature_scales(length, size):
    """Each feature is judged alone, or the largest would hide the rest."""
    tensors = draw(length, length, size)
    matching, carrying = scales(size), scales(size)
    factors = dict(zip(NAMES, (matching, 1 / matching, carrying, 1 / carrying), strict=True))
    units = {"out": carrying, **{name: 1 / factors[name] for name in NAMES[:3]}}
    sides = run_all({name: tensors[name] * factors[name] for name in NAMES})
    unscaled = ({name: t.double() / units[name] for name, t in side.items()} for side in sides)
    assert_accurate(*unscaled, torch.float32)


def near_one(*shape, device):
    """Either sign, with magnitudes from 1/2 to 1."""
    signs = torch.randn(shape, device=device).sign()
    return signs * (1 - torch.rand(shape, device=device) / 2)


@each_size
@each_length
@pytest.mark.parametrize(
    "factors",
    [
        {"value": LARGEST, "grad_out": 1e-3},
        {"value": LARGEST, "grad_out": 2 * SMALLEST},
        {"value": 2 * SMALLEST, "grad_out": LARGEST / 8},
        {"value": 2 * SMALLEST},
        {"grad_out": 2 * SMALLEST},
        {"grad_out": 2.0**-112},
        {"query": LARGEST, "key": 2 * SMALLEST, "grad_out": 1e-2},
        {"query": 2 * SMALLEST, "key": LARGEST, "grad_out": 1e-2},
        {"query": 2.0**-29, "key": 2.0**29, "value": 2.0**29, "grad_out": 2.0**29},
    ],
    ids=lambda factors: ",".join(f"{name}={factor:.0e}" for name, factor in factors.items()),
)
def test_the_ends_of_the_range(factors, length, size, either_order):
    tensors = draw(length, length, size, near_one)
    for name, factor in factors.items():
        tensors[name][..., 0, 0] = 1
        tensors[name] *= factor
    check(tensors)


@each_length
def test_a_mean_of_huge_values_does_not_overflow(length):
    tensors = draw(length, length, 16, torch.rand)
    tensors["value"][:, :, length * 4 // 5 :] *= LARGEST
    tensors["grad_out"] = torch.randn_like(tensors["grad_out"]) / 100
    check(tensors)


@each_size
@each_length
def test_scores_that_only_plain_arithmetic_can_hold(length, size):
    tensors = draw(length, length, size)
    tensors["query"][:, :, 1::7] *= 1e17
    tensors["key"][:, :, 40] *= 1e17
    check(tensors)


@pytest.mark.parametrize("size", [8, 64])
@each_length
@pytest.mark.parametrize("special", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("name", NAMES)
def test_inf_and_nan_show_where_stocks_do(name, special, length, size, either_order):
    tensors = draw(length, length, size)
    tensors[name][1, 1, 37, 5] = special
    results, peer, reference = run_all(tensors)
    for result, expected in peer.items():
        assert torch.equal(results[result].isfinite(), expected.isfinite()), result
    assert torch.equal(results["out"].isnan(), peer["out"].isnan())
    finite = (
        {result: t.where(peer[result].isfinite(), 0) for result, t in side.items()}
        for side in (results, peer, reference)
    )
    assert_accurate(*finite, torch.float32)


@each_length
def test_unaligned_rows_change_nothing(length, deterministic):
    tensors = draw(length, length, 24)
    shifted = {name: unaligned(tensor) for name, tensor in tensors.items()}
    assert_identical(run(ours, shifted), run(ours, tensors))


def test_memory_is_linear_in_the_length():
    tensors = draw(16384, 16384, 16, batch=1, heads=2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(ours, tensors)
    assert torch.cuda.max_memory_allocated() - before < 6 * tensors["query"].nbytes


@pytest.mark.parametrize("kind", ["portable", "hopper"])
def test_either_tiled_pin_runs_the_same_kernels(kind, deterministic):
    tensors = draw(70, 70, 32)
    with tileformer.use_attention(kind):
        pinned = run(ours, tensors)
    assert_identical(pinned, run(ours, tensors))
