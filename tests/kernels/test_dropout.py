"""The statistics of dropout's masks, and their tie to PyTorch's generator."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import replay
from support.accuracy import assert_identical, differentiate
from support.layers import our_layer

pytestmark = pytest.mark.gpu


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs().item()


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 0.999])
def test_rate_and_scale(rate):
    factors = replay.dropout_factors("activation", rate, replay.next_seed(), (8192, 4096))
    measured = (factors == 0).double().mean().item()
    assert abs(measured - rate) < min(0.002, rate / 20)
    assert (
        abs(factors.double().mean().item() - 1) < 5 * (rate / (1 - rate) / factors.numel()) ** 0.5
    )


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_independent_along_every_axis(rate):
    factors = replay.dropout_factors("attention", rate, replay.next_seed(), (8, 8, 256, 256))
    limit = 5 / factors.numel() ** 0.5
    for axis, shift in itertools.product(range(4), [1, 2, 3, 4, 8, 16, 32, 64]):
        if 2 * shift < factors.size(axis):
            assert correlation(factors, factors.roll(shift, axis)) < limit, (axis, shift)


def test_independent_across_sites_and_calls():
    first = replay.next_seed()
    our_layer("cuda", dropout=0.1)(torch.randn(1, 2, 64, device="cuda"))
    masks = [
        replay.dropout_factors(site, 0.1, seed, (1024, 1024))
        for site, seed in itertools.product(replay.SITES, [first, replay.next_seed()])
    ]
    assert all(correlation(a, b) < 5 / 1024 for a, b in itertools.combinations(masks, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rate_of_one_gives_zeros(dtype):
    layer = our_layer("cuda", dtype, dropout=1.0, norm_first=True)
    x = torch.randn(2, 30, 64, device="cuda", dtype=dtype, requires_grad=True)
    results = differentiate(layer(x), dict(layer.named_parameters()))
    assert torch.equal(results.pop("output 0"), x)
    assert not any(gradient.any() for gradient in results.values())


def test_the_generator_advances_only_with_dropout():
    layer, x = our_layer("cuda", dropout=0.1), torch.randn(2, 30, 64, device="cuda")
    state = torch.cuda.get_rng_state()
    layer.eval()(x)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not torch.equal(layer.train()(x), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_masks(reentrant):
    layer = our_layer("cuda", torch.bfloat16, dropout=0.2)
    x = torch.randn(2, 90, 64, device="cuda", dtype=torch.bfloat16)

    def gradients(call):
        torch.manual_seed(3)
        layer.zero_grad()
        call(x.clone().requires_grad_()).square().sum().backward()
        return {name: parameter.grad for name, parameter in layer.named_parameters()}

    checkpointed = gradients(lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    assert_identical(checkpointed, gradients(layer))


def test_each_graph_replay_draws_new_masks():
    layer = our_layer("cuda", torch.bfloat16, dropout=0.2).requires_grad_(False)
    x = torch.randn(2, 90, 64, device="cuda", dtype=torch.bfloat16)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(x)
    graph.replay()
    first = output.clone()
    graph.replay()
    assert output.isfinite().all()
    assert not torch.equal(first, output)
