"""A `KVCache` under torch.compile: one graph, however the cache fills, grows or is swapped."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tileformer
from support.decoding import assert_same_state, draw_tokens
from support.stand_in import reference_for_kernels
from tileformer import KVCache


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def step(cache, q, k, v):
    before = cache.lengths
    cache.append(k, v, 1)
    first = cache.attend(q, k, v, softcap=5.0)
    return before, first, cache[1].attend(q, k, v), cache.lengths, cache[1].lengths


def compiled_once(function, backend="aot_eager"):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_a_cache_as_it_fills_grows_and_is_swapped(device, backend):
    compiled, counter = compiled_once(step, backend)
    cache, twin = (KVCache(2, 3, None, 2, 64, window=[None, 8], device=device) for _ in range(2))
    for swap in (copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c)), lambda c: c):
        for _ in range(2):
            tokens = draw_tokens(device, 35)
            for ours, eager in zip(compiled(cache, *tokens), step(twin, *tokens), strict=True):
                assert torch.equal(ours, eager)
        left, cache = cache, swap(cache)
        assert left.lengths.tolist() == twin.lengths.tolist()
    assert_same_state(cache.state_dict(), twin.state_dict())
    assert counter.frame_count == 1


def test_it_still_raises_at_the_capacity(device):
    compiled, _ = compiled_once(lambda cache, *tokens: cache.attend(*tokens))
    cache, tokens = KVCache(1, 3, 5, 2, 64, device=device), draw_tokens(device, 3)
    compiled(cache, *tokens)
    with pytest.raises(RuntimeError, match="capacity of 5"):
        compiled(cache, *tokens)
    assert cache.lengths.tolist() == [3] * 3


def test_the_other_methods_see_what_the_graph_has_done():
    def draft(cache, q, k, v):
        cache.attend(q, k, v)
        cache.truncate(2)
        cache.reorder([2, 0, 0])
        return cache.attend(q, k, v)

    caches, tokens = [KVCache(1, 3, None, 2, 64) for _ in range(2)], draw_tokens("cpu", 3)
    output = torch.compile(draft, backend="aot_eager")(caches[0], *tokens)
    assert torch.equal(output, draft(caches[1], *tokens))


def test_a_gradient_is_refused_only_when_it_is_asked_for():
    compiled, _ = compiled_once(lambda cache, q, k, v: cache.attend(2 * q, k, v))
    cache, (q, k, v) = KVCache(1, 3, 5, 2, 64), draw_tokens("cpu", 3)
    output = compiled(cache, q.requires_grad_(), k, v)
    with pytest.raises(RuntimeError, match="no gradient"):
        output.sum().backward()
    assert cache.lengths.tolist() == [3] * 3


def test_exporting_is_refused():
    class Appending(nn.Module):
        def forward(self, k):
            cache.append(k, k)
            return k + 1

    cache = KVCache(1, 3, 5, 2, 64)
    with pytest.raises(RuntimeError, match="cannot be exported"):
        torch.export.export(Appending(), (draw_tokens("cpu", 1)[1],))


@torch.no_grad()
@pytest.mark.parametrize("kind", ["block", "stack"])
def test_fused_layers_are_one_graph(device, kind):
    if kind == "block":
        model, arguments = tileformer.TransformerBlock(64, 2, 32, window=8), {}
    else:
        layer = tileformer.TransformerEncoderLayer(64, 2, 32, batch_first=True)
        model, arguments = tileformer.TransformerEncoder(layer, 2), {"is_causal": True}
    model, targets = model.to(device).eval(), []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    cache, twin = (KVCache.for_model(model, 3, bits=16) for _ in range(2))
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(reference_for_kernels())
        else:
            stack.enter_context(torch.autocast("cuda", torch.bfloat16))
        for x in torch.randn(4, 3, 30, 64, device=device):
            ours, eager = compiled(x, cache=cache, **arguments), model(x, cache=twin, **arguments)
            torch.testing.assert_close(ours, eager, atol=0.02, rtol=0.02)
    assert targets.count(torch.ops.tileformer.cache_layer.default) == len(cache)
