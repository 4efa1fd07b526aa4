"""transformers' RMS norms, which are called outside fused layers."""

import copy
import functools
from unittest import mock

import pytest
import torch

import tileformer
from support.accuracy import assert_accurate, short
from support.huggingface import LLAMAS, build
from support.layers import run_module
from support.profiling import kernels_of
from tileformer._conversion.huggingface import norm
from tileformer._conversion.probe import StaysFloat64

KINDS = ["Llama", "Gemma2", "T5"]
# The weight's dtype, the input's, and autocast's.
PRECISIONS = [
    (torch.float32, torch.float32, None),
    (torch.bfloat16, torch.bfloat16, None),
    (torch.bfloat16, torch.bfloat16, torch.bfloat16),
    (torch.float32, torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.float32, None),
]


def twins(family, device):
    model = build(family, device)
    stock = model.encoder.final_layer_norm if family == "T5" else model.norm
    return stock, tileformer.convert(copy.deepcopy(stock))


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("dtypes", PRECISIONS, ids=lambda dtypes: "-".join(map(short, dtypes)))
def test_results_gradients_and_dtypes(device, family, dtypes):
    weight, input, autocast = dtypes
    stock, ours = (module.to(weight) for module in twins(family, device))
    x = torch.randn(3, 7, 4, 64, device=device).to(input).transpose(1, 2)
    if device == "cpu":  # all but the kernel
        ours.forward = functools.partial(ours._normalise, weight=ours.weight)

    def widely(x, shape, weight, eps):
        return torch.rms_norm(x.float(), shape, weight.float(), eps).to(x.dtype)

    with mock.patch.object(norm, "rms_norm", widely if device == "cpu" else norm.rms_norm):
        results = run_module(ours, x, autocast=autocast)
    peer = run_module(stock, x, autocast=autocast)
    with StaysFloat64():
        exact = run_module(stock.double(), x.double())
    assert_accurate(results, peer, exact, max(weight, input, key=lambda d: torch.finfo(d).eps))


@pytest.mark.gpu
def test_it_is_one_kernel():
    ours, x = twins("Llama", "cuda")[1], torch.randn(3, 64, device="cuda")
    ours(x)
    with kernels_of() as names:
        ours(x)
    assert sum("tileformer" in name for name in names) == 1
    assert not any("reduce" in name for name in names)


@pytest.mark.parametrize("family", [*LLAMAS, "T5"])
def test_the_probe_agrees_and_draws_nothing(family):
    ours, x = twins(family, "cpu")[1], torch.ones(64)
    state = torch.get_rng_state()
    norm._probe.cache_clear()
    assert ours._why_stock(x, ours.weight) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "change", [lambda y: y + 1e-3, lambda y: y.double()], ids=["value", "dtype"]
)
def test_the_probe_notices_a_release_that_computes_otherwise(change, request):
    stock, ours = twins("Llama", "cpu")
    true = type(stock).forward

    def forward(self, x):
        return change(true(self, x))

    norm._probe.cache_clear()
    request.addfinalizer(norm._probe.cache_clear)
    with (
        mock.patch.object(type(stock), "forward", forward),
        mock.patch.dict(ours._methods, forward=forward),
    ):
        assert ours._why_stock(torch.ones(64), ours.weight).endswith("differs from ours on a probe")


@pytest.mark.parametrize(("family", "method"), [("Llama", "forward"), ("Gemma2", "_norm")])
@pytest.mark.filterwarnings("ignore:tileformer is using stock")
def test_a_patched_class_is_called(device, family, method, lenient):
    (stock, ours), x = twins(family, device), torch.randn(3, 64, device=device)
    with mock.patch.object(type(stock), method, lambda self, x: 2 * x):
        assert ours._why_stock(x, ours.weight) == f"{family}RMSNorm has a patched {method}"
        assert torch.equal(ours(x), stock(x))
