"""A `KVCache` with windows, soft caps, sinks and biases, and one that grows."""

import copy
import io
import pickle

import pytest
import torch

from support.decoding import (
    assert_same_state,
    draw_tokens,
    elements,
    hadamard,
    int32,
    no_host_sync,
)
from tileformer import KVCache
from tileformer._decoding.kv_format import dequantize
from tileformer._decoding.long_chunks import attend_to_rows
from tileformer._decoding.scoring import Scoring

WINDOW, RING = 20, 96
FORMATS = {"defaults": {}, "16-bit": {"bits": 16}}
each_format = pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)


def expected(q, k, v, positions, window=None, softcap=None, sinks=None, bias=None):
    """For one sequence, in float64: its queries have those `positions` among its keys."""
    k, v = (t.double().repeat_interleave(3, 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / q.size(2) ** 0.5
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores if bias is None else scores + bias[..., : len(k)]
    back = positions[:, None] - torch.arange(len(k), device=k.device)
    weights = scores.exp() * ((back >= 0) & (back < (window or len(k))))
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def check_calls(device, options, pieces, window, capacity=None, padded=False, size=64, **scoring):
    """Against the rows of a plain cache. A call's last token attends, even if it is padding."""
    cache = KVCache(1, 3, capacity, 2, size, window=window, device=device, **options)
    plain = KVCache(1, 3, sum(pieces), 2, size, device=device, **options)
    has_bias = scoring.pop("bias", False)
    for index, tokens in enumerate(pieces):
        q, k, v = draw_tokens(device, tokens, size=size)
        k += 0.5  # which a centre takes off
        padding = torch.rand(3, tokens).to(device) < (0.3 if padded else 0)
        padding[0, -1], padding[1, 0] = padded, False
        given = padding if padded else None
        bias = torch.randn(1, 6, tokens, sum(pieces[: index + 1])).to(device) if has_bias else None
        before = plain.lengths
        output = cache._attend(q, k, v, 0, given, None, True, **scoring, bias=bias)
        plain.append(k, v, padding=given)
        state = plain.state_dict()
        keys, values = elements(state["keys"][0]), elements(state["values"][0])
        keys = keys @ hadamard(keys.size(3), device) if state["rotate"] else keys
        keys = keys + state["centres"][0, :, None] if state["centre"] else keys
        for b, real in enumerate(~padding):
            rows = keys[b, ..., :size], values[b, ..., :size]
            if index == 0 and not (has_bias and "softcap" in scoring):
                rows = k[b, real], v[b, real]
            asked = real.clone()
            asked[-1] = True
            positions = (before[b] + real.cumsum(0) - 1)[asked]
            own = None if bias is None else bias[0][:, asked]
            exact = expected(q[b, asked], *rows, positions, window, **scoring, bias=own)
            torch.testing.assert_close(output[b, asked].double(), exact, atol=0.03, rtol=0.02)
    assert torch.equal(cache.lengths, plain.lengths)
    return cache


@each_format
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("capacity", "pieces"),
    [(None, [9, 1, 30, 1, 70, 3, 1, 200, 1]), (300, [170, 1, 76, 1, 5]), (60, [33, 1, 25, 1])],
    ids=["growing", "ring", "straight"],
)
def test_a_window_for_prompts_chunks_and_steps(device, options, padded, capacity, pieces):
    cache = check_calls(device, options, pieces, WINDOW, capacity, padded)
    assert cache._layers[0].keys.size(1) == min(RING, capacity or RING)


@pytest.mark.parametrize(("window", "size"), [(1, 128), (32, 40), (33, 256)])
def test_other_windows_and_head_sizes(device, window, size):
    check_calls(device, {}, [100, 1, 64, 2], window, size=size)


@pytest.mark.parametrize("window", [None, WINDOW])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("features", ["softcap", "sinks", "bias", "softcap sinks bias"])
@each_format
def test_caps_sinks_and_biases(device, options, window, padded, features):
    every = {"softcap": 1.5, "sinks": torch.randn(6).to(device) + 2, "bias": True}
    scoring = {name: every[name] for name in features.split()}
    check_calls(device, options, [40, 1, 90, 4], window, padded=padded, **scoring)


@pytest.mark.gpu
@each_format
def test_a_long_chunk_past_the_window_runs_on_tiles(options, monkeypatch):
    monkeypatch.setattr("tileformer._C.attend_cache", lambda *_: pytest.fail("not on tiles"))
    scoring = {"softcap": 3.0, "sinks": torch.randn(6, device="cuda")}
    check_calls("cuda", options, [500, 2100], 300, **scoring)


@each_format
@pytest.mark.parametrize("history", ["even", "padded", "truncated", "loaded", "selected"])
def test_long_chunks_gather_their_rows_unless_the_lengths_are_equal(
    device, options, history, monkeypatch
):
    cache = KVCache(1, 3, 200, 2, 64, device=device, **options)
    padding = (torch.arange(40) < torch.tensor([[0], [3], [9]])).to(device)
    is_padded = history not in ("even", "truncated")
    cache.append(
        *(x + 0.5 for x in draw_tokens(device, 40)[1:]), padding=padding if is_padded else None
    )
    cache.truncate([35, 20, 35] if history == "truncated" else 35)
    if history == "loaded":
        state, cache = cache.state_dict(), KVCache(1, 3, 200, 2, 64, device=device, **options)
        cache.load_state_dict(state)
    if history == "selected":
        cache = cache._selected(torch.tensor([2, 1, 0]))
    chunk, layer = draw_tokens(device, 30), cache._layers[0]
    decoded = copy.deepcopy(cache).attend(*chunk, softcap=3.0)
    assert layer.is_even == (history == "even")
    if device == "cpu":
        monkeypatch.setattr(
            "tileformer._C.dequantize_kv", lambda x, *rest: dequantize(x, rest[-1]), raising=False
        )
    tiled = attend_to_rows(layer._append(*chunk, None), layer, Scoring(0.125, 3.0))
    torch.testing.assert_close(tiled.to(decoded.dtype), decoded, atol=0.03, rtol=0.02)


def test_a_capacity_limits_the_length_but_not_the_memory(device):
    huge = KVCache(2, 3, 2**40, 2, 64, window=[WINDOW, 100], device=device)
    assert [layer.keys.size(1) for layer in huge._layers] == [RING, 192]
    cache = KVCache(1, 3, 200, 2, 64, window=WINDOW, device=device)
    cache.append(*draw_tokens(device, 199)[1:])
    before = cache.state_dict()
    with pytest.raises(RuntimeError, match="capacity of 200 tokens"):
        cache.attend(*draw_tokens(device, 2))
    assert_same_state(cache.state_dict(), before)


@each_format
def test_a_cache_grows_without_wasting_much(device, options):
    cache = KVCache(1, 3, None, 2, 64, device=device, **options)
    fixed = KVCache(1, 3, 3000, 2, 64, device=device, **options)
    sizes = set()
    with torch.inference_mode():
        for _ in range(30):
            _, k, v = draw_tokens(device, 99)
            cache.append(k, v)
            fixed.append(k, v)
            rows, length = cache._layers[0].keys.size(1), int(cache.lengths[0])
            assert rows < max(length * 1.125, length + 128) + 32
            sizes.add(rows)
    assert cache.capacity is None and len(sizes) < 16
    tokens = draw_tokens(device, 2)
    torch.testing.assert_close(cache.attend(*tokens), fixed.attend(*tokens), atol=2e-3, rtol=0.02)
    assert_same_state(cache.state_dict(), fixed.state_dict())


def wrapped(device, capacity=None, tokens=200, **options):
    """Its sequences have 200, 150 and 10 tokens."""
    cache = KVCache(2, 3, capacity, 2, 64, window=[None, WINDOW], device=device, **options)
    padding = torch.arange(tokens, device=device) < int32([0, 50, tokens - 10], device)[:, None]
    for layer in cache:
        layer.append(*draw_tokens(device, tokens)[1:], padding=padding)
    return cache


@each_format
def test_drafts_are_cropped_as_if_they_never_came(device, options):
    cache, tokens = wrapped(device, **options), draw_tokens(device, 2)
    twin = copy.deepcopy(cache)
    for layer in cache:
        layer.append(*(torch.nan * x for x in draw_tokens(device, 64)[1:]))
    cache.truncate(twin.lengths)
    assert torch.equal(cache.attend(*tokens, layer=1), twin.attend(*tokens, layer=1))


@pytest.mark.parametrize("copied", [lambda c: c, lambda c: pickle.loads(pickle.dumps(c))])
def test_truncating_past_the_ring_raises_and_changes_nothing(device, copied):
    cache, least = wrapped(device), 200 - RING + WINDOW
    cache.truncate(160)
    cache.truncate([least, 150, 3])
    cache.reorder([1, 0, 2])
    cache = copied(cache)._selected(torch.tensor([0, 1, 2]))
    before = cache.state_dict()
    for lengths in (least - 1, [150, 5, 3]):
        with pytest.raises(RuntimeError, match=r"sequence 1 .* dropped its first 104"):
            cache.truncate(lengths)
        assert_same_state(cache.state_dict(), before)
    cache.truncate([150, 0, 1])
    for layer in cache:
        layer.append(*draw_tokens(device, 9)[1:])
    cache.truncate([150, 2, 1])
    assert cache[1].lengths.tolist() == [150, 2, 1]
    cache.reset()
    assert_same_state(
        cache.state_dict(),
        KVCache(2, 3, 9, 2, 64, window=[None, WINDOW], device=device).state_dict(),
    )


@each_format
def test_reordering_and_selecting_a_ring(device, options):
    cache, tokens, sources = wrapped(device, **options), draw_tokens(device, 1), [2, 0, 0]
    others = cache._selected(torch.tensor(sources)), copy.deepcopy(cache)
    others[1].reorder(sources)
    output = cache.attend(*tokens, layer=1)[sources]
    for other in others:
        assert torch.equal(other.attend(*(t[sources] for t in tokens), layer=1), output)


@each_format
@pytest.mark.parametrize(("kept", "capacity"), [(200, None), (200, 202), (50, 60), (50, None)])
def test_a_saved_ring_goes_on_where_it_was(device, options, kept, capacity):
    cache, file = wrapped(device, tokens=max(kept, 110), **options), io.BytesIO()
    cache.truncate(kept)
    state = cache.state_dict()
    assert state["version"] == 2 and state["keys"][1].size(1) <= RING
    torch.save(state, file)
    restored = KVCache(2, 3, capacity, 2, 64, window=[None, WINDOW], device=device, **options)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    assert_same_state(restored.state_dict(), state)
    with pytest.raises(RuntimeError, match="dropped its first"):
        restored.truncate(30)
    tokens = draw_tokens(device, 2)
    for ours, theirs in zip(restored, cache, strict=True):
        torch.testing.assert_close(
            ours.attend(*tokens), theirs.attend(*tokens), atol=0.01, rtol=0.02
        )


def test_a_ring_takes_a_state_of_version_1(device):
    plain, direct, loaded = (
        KVCache(1, 3, None, 2, 64, window=w, device=device) for w in (None, WINDOW, WINDOW)
    )
    _, k, v = draw_tokens(device, 150)
    plain.append(k, v)
    direct.append(k, v)
    assert plain.state_dict()["version"] == 1
    loaded.load_state_dict(plain.state_dict())
    assert_same_state(loaded.state_dict(), direct.state_dict())
    with pytest.raises(ValueError, match="version is 2"):
        plain.load_state_dict(direct.state_dict())


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("windows", lambda _: [None, WINDOW + 1], "windows is"),
        ("keys", lambda keys: keys[:1], "lists of 2"),
        ("starts", lambda starts: starts - 1, "lengths must be"),
        ("starts", lambda starts: starts + 1, "leave each sequence its window"),
        ("starts", lambda _: None, "starts is None"),
    ],
)
def test_a_rings_state_that_does_not_fit_is_refused(name, change, cause):
    cache, state = wrapped("cpu"), wrapped("cpu").state_dict()
    before = cache.state_dict()
    with pytest.raises(ValueError, match=cause):
        cache.load_state_dict({**state, name: change(state[name])})
    assert_same_state(cache.state_dict(), before)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda *_: KVCache(1, 1, 9, 1, 64, window=0), ValueError, "window is 0"),
        (lambda *_: KVCache(2, 1, 9, 1, 64, window=[4]), ValueError, "each of the 2 layers"),
        (lambda c, x: c.attend(*x, softcap=-1.0), ValueError, "softcap is -1"),
        (lambda c, x: c.attend(*x, sinks=torch.zeros(2)), ValueError, "each of the 6 heads"),
        (lambda c, x: c.attend(*x, sinks=[0.0] * 6), TypeError, "sinks is a list"),
        (
            lambda c, x: c._attend(*x, 0, None, None, False, bias=torch.zeros(1, 1, 2, 201)),
            ValueError,
            "must have 202",
        ),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, error, cause):
    cache = wrapped("cpu")
    before = cache.state_dict()
    with pytest.raises(error, match=cause):
        call(cache, draw_tokens("cpu", 2))
    assert_same_state(cache.state_dict(), before)


def test_a_graph_cannot_capture_a_cache_that_may_grow(monkeypatch):
    cache = wrapped("cpu")
    monkeypatch.setattr("tileformer._decoding.layer_store.is_capturing", lambda _: True)
    with pytest.raises(RuntimeError, match="give it a capacity"):
        cache.attend(*draw_tokens("cpu", 1))
    with pytest.raises(RuntimeError, match="cannot truncate"):
        cache[1].truncate(199)
    assert cache.lengths.tolist() == cache[1].lengths.tolist() == [200, 150, 10]


@pytest.mark.gpu
@each_format
def test_a_graph_goes_round_a_ring(options):
    cache, tokens = wrapped("cuda", **options)[1], draw_tokens("cuda", 1)
    twin, warm = copy.deepcopy(cache), copy.deepcopy(cache)
    with no_host_sync():
        warm.attend(*tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = cache.attend(*tokens)
    for _ in range(RING):
        for tensor in tokens:
            tensor.normal_()
        graph.replay()
        assert torch.equal(output, twin.attend(*tokens))
    with pytest.raises(RuntimeError, match="dropped its first"):
        cache.truncate(200)
    assert_same_state(cache.state_dict(), twin.state_dict())
