"""`functional.attention`: windows, caps, sinks and packed sequences, against their definitions."""

import functools
import itertools
import math

import pytest
import torch

import tileformer
from support import replay
from support.accuracy import (
    assert_accurate_over_draws,
    assert_identical,
    awkward,
    run_function,
    short,
    stock_training_path,
)
from support.kinds import each_kind, each_tiled_kind
from tileformer import functional


def defined(
    q, k, v, sinks=None, factors=None, *, causal=False, window=(-1, -1), softcap=None, scale=None
):
    """On [B, S, H, D], in float32 or wider, as stock's math attention is."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(wide).repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.to(wide), k) * (scale or q.size(3) ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = (torch.arange(x.size(1), device=q.device) - x.size(1) for x in (q, k))
    left, right = (math.inf if side == -1 else side for side in window)
    ahead = keys - queries[:, None]
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    sink = scores.new_full((1,), -math.inf) if sinks is None else sinks.to(wide)
    logits = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], 3)
    probs = torch.ops.aten._safe_softmax(logits, 3)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", probs * (1 if factors is None else factors), v).to(dtype)


def one_by_one(lengths, q, k, v, sinks=None, factors=None, **options):
    parts = zip(q.split(lengths[0]), k.split(lengths[1]), v.split(lengths[1]), strict=True)
    outputs = []
    for b, (q, k, v) in enumerate(parts):
        own = None if factors is None else factors[b, :, : len(q), : len(k)]
        outputs.append(defined(q[None], k[None], v[None], sinks, own, **options)[0])
    return torch.cat(outputs)


def offsets(lengths, device="cuda"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def draw(dtype, queries, keys, size, sinks=False, device="cuda"):
    """Lists of lengths are packed."""
    leading = [(sum(n),) if isinstance(n, list) else (2, n) for n in (queries, keys, keys)]
    tensors = {
        name: torch.randn(*own, heads, size, device=device).to(dtype)
        for name, own, heads in zip("qkv", leading, (4, 2, 2), strict=True)
    }
    return tensors | ({"sinks": 3 * torch.randn(4, device=device).to(dtype)} if sinks else {})


def check(dtype, queries, keys, size, sinks=False, dropout=0.0, device="cuda", **options):
    packed = isinstance(queries, list)
    stock = functools.partial(one_by_one, (queries, keys)) if packed else defined
    packing = (
        {"cu_seqlens_q": offsets(queries, device), "cu_seqlens_k": offsets(keys, device)}
        if packed
        else {}
    )
    scores = (len(queries), 4, max(queries), max(keys)) if packed else (2, 4, queries, keys)

    def ours(q, k, v, sinks=None):
        return functional.attention(q, k, v, sinks=sinks, dropout_p=dropout, **packing, **options)

    def results():
        tensors, factors = draw(dtype, queries, keys, size, sinks, device), None
        if dropout:
            factors = replay.dropout_factors("attention", dropout, replay.next_seed(), scores)
        peer = functools.partial(stock, factors=factors, **options)
        exact = run_function(peer, tensors, torch.float64)
        return run_function(ours, tensors), run_function(peer, tensors), exact, exact

    assert_accurate_over_draws(results(), results, dtype)


OPTIONS = {
    "causal": {"causal": True},
    "causal window": {"causal": True, "window": (70, -1)},
    "both sides": {"window": (33, 150)},
    "left only": {"window": (200, -1)},
    "own key": {"window": (0, 0)},
    "cap": {"softcap": 1.5},
    "loose cap": {"softcap": 50.0, "causal": True},
    "sinks": {"sinks": True},
    "everything": {"causal": True, "window": (140, 0), "softcap": 3.0, "sinks": True, "scale": 0.2},
}
RAGGED = [1, 300, 0, 64, 129, 7]
OTHER_RAGGED = [40, 170, 9, 0, 400, 7]
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


@each_option
@pytest.mark.parametrize("lengths", [(90, 250), (250, 90), (RAGGED, OTHER_RAGGED)], ids=short)
def test_on_the_cpu(options, lengths):
    with stock_training_path():
        check(torch.float32, *lengths, 8, device="cpu", **options)


@pytest.mark.gpu
@each_tiled_kind
@each_option
@pytest.mark.parametrize("size", [24, 64, 128, 192, 256])
def test_options(pinned, options, size):
    pinned.require_head_size(size)
    check(pinned.dtype, 530, 530, size, **options)
    check(pinned.dtype, 70, 333, size, dropout=0.2, **options)
    check(pinned.dtype, 333, 70, size, **options)


@pytest.mark.gpu
@each_tiled_kind
@each_option
@pytest.mark.parametrize("size", [20, 80, 256])
def test_packed(pinned, options, size, either_order):
    pinned.require_head_size(size)
    check(pinned.dtype, RAGGED, RAGGED, size, **options)
    check(pinned.dtype, RAGGED, OTHER_RAGGED, size, dropout=0.2, **options)


@pytest.mark.gpu
@each_tiled_kind
@pytest.mark.parametrize("size", [64, 128])
def test_long_sequences(pinned, size, either_order):
    check(pinned.dtype, 3000, 3000, size, window=(2300, 300), sinks=True)
    check(pinned.dtype, 2600, 2600, size, softcap=4.0)
    check(pinned.dtype, 1, 7000, size, causal=True)
    check(pinned.dtype, 2, 7000, size, causal=True, window=(5000, 0), sinks=True, dropout=0.2)
    check(pinned.dtype, [3, 1], [9000, 30], size, causal=True)
    check(pinned.dtype, [32] * 40 + [2500], [32] * 40 + [2500], size, causal=True)


@pytest.mark.gpu
@each_kind
def test_windows_on_any_kind(pinned):
    check(pinned.dtype, 100, 130, 16, window=(20, 5))


@pytest.mark.gpu
@each_tiled_kind
@pytest.mark.parametrize("lengths", [(5, 0), (0, 5), ([0, 0], [3, 1]), ([3, 1], [0, 0])], ids=short)
def test_nothing_to_see_gives_zeros(pinned, lengths):
    packed = isinstance(lengths[0], list)
    packing = {f"cu_seqlens_{a}": offsets(n) for a, n in zip("qk", lengths, strict=True) if packed}
    results = run_function(
        lambda q, k, v, sinks: functional.attention(q, k, v, sinks=sinks, **packing),
        draw(pinned.dtype, *lengths, 16, sinks=True),
    )
    assert not any(tensor.any() for tensor in results.values())


def everything(q, k, v, sinks, starts, **others):
    options = {"causal": True, "window": [40, 0], "softcap": 3.0, "sinks": sinks}
    return functional.attention(
        q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, **options, **others
    )


def test_any_form_of_the_arguments_gives_the_same_bits(device, deterministic):
    tensors, starts = draw(torch.float32, RAGGED, RAGGED, 16, True, device), offsets(RAGGED, device)
    expected = run_function(functools.partial(everything, starts=starts), tensors)
    if device == "cuda":
        tensors = {name: awkward(tensor) for name, tensor in tensors.items()}
    for form in (starts.long(), starts.cpu(), awkward(starts)):
        attend = functools.partial(everything, starts=form, max_seqlen_q=300, max_seqlen_k=300)
        assert_identical(run_function(attend, tensors), expected)
    loose = functools.partial(
        everything, starts=starts, max_seqlen_q=torch.tensor(10**6), max_seqlen_k=400
    )
    torch.testing.assert_close(run_function(loose, tensors), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("longest", [None, 300])
def test_it_compiles(device, longest):
    tensors, starts = draw(torch.float32, RAGGED, RAGGED, 16, True, device), offsets(RAGGED, device)
    attend = functools.partial(
        everything, starts=starts, max_seqlen_q=longest, max_seqlen_k=longest
    )
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    results = run_function(compiled, tensors), run_function(attend, tensors)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_a_graph_follows_new_offsets():
    tensors, starts = draw(torch.bfloat16, RAGGED, RAGGED, 64, True), offsets(RAGGED)
    attend = functools.partial(
        everything, *tensors.values(), starts, max_seqlen_q=300, max_seqlen_k=300
    )
    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = attend()
    starts.copy_(offsets(RAGGED[::-1]))
    graph.replay()
    assert torch.equal(output, attend())


@pytest.mark.gpu
def test_a_backward_that_is_differentiated_drops_the_same_scores():
    leaves = [x.requires_grad_() for x in draw(torch.float32, RAGGED, RAGGED, 16, True).values()]
    loss = everything(*leaves, offsets(RAGGED), dropout_p=0.3).square().sum()
    plain = torch.autograd.grad(loss, leaves, retain_graph=True)
    recorded = torch.autograd.grad(loss, leaves, create_graph=True)
    torch.testing.assert_close(recorded, plain, atol=1e-3, rtol=1e-3)
    assert all(gradient.requires_grad for gradient in recorded)


@pytest.mark.gpu
@each_tiled_kind
def test_memory_follows_the_tokens(pinned, one_thread):
    def peak(lengths):
        tensors, starts = draw(pinned.dtype, lengths, lengths, 64, True), offsets(lengths)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run_function(functools.partial(everything, starts=starts), tensors)
        return (torch.cuda.max_memory_allocated() - before) / sum(lengths)

    assert peak([32] * 64 + [8192]) < 1.25 * peak([8192])


@pytest.mark.gpu
def test_what_only_tiles_have_goes_to_stock_beyond_their_sizes(lenient):
    with pytest.warns(UserWarning, match="only tiled attention has soft-capped scores"):
        check(torch.float32, 20, 20, 256, softcap=2.0)
    with tileformer.strict(), pytest.raises(RuntimeError, match="only tiled attention has sinks"):
        check(torch.bfloat16, 20, 20, 320, sinks=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": 5}, "window is 5"),
        ({"window": (-2, 0)}, "window is"),
        ({"window": (1.5, 0)}, "window is"),
        ({"softcap": -1.0}, "softcap is -1"),
        ({"softcap": math.nan}, "softcap is nan"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5"),
        ({"sinks": torch.zeros(2)}, "each of the 4 heads"),
        ({"k": torch.zeros(9, 3, 8)}, "H that divides"),
        ({"v": torch.zeros(8, 2, 8)}, "shapes"),
        ({"q": torch.zeros(1, 9, 4, 8)}, r"must be \[tokens, H, D\]"),
        ({"cu_seqlens_k": None}, "cu_seqlens_k is None"),
        ({"cu_seqlens_q": torch.tensor([0.0, 4, 9])}, "torch.float32"),
        ({"cu_seqlens_q": torch.tensor([0, 4, 10])}, "number of tokens, 9"),
        ({"cu_seqlens_q": torch.tensor([1, 4, 9])}, "from 0"),
        ({"cu_seqlens_k": torch.tensor([0, 12, 9])}, "without falling"),
        ({"cu_seqlens_k": torch.tensor([0, 9])}, "as many"),
        ({"max_seqlen_q": 4}, "a sequence has 5 tokens"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    starts = offsets([4, 5], device)
    good = draw(torch.float32, [4, 5], [4, 5], 8, device=device)
    good |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    change = {name: x.to(device) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        functional.attention(**good | change)
    assert functional.attention(**good).isfinite().all()


def test_offsets_are_checked_again_after_an_edit(device):
    tensors, starts = draw(torch.float32, [4, 5], [4, 5], 8, True, device), offsets([4, 5], device)
    everything(*tensors.values(), starts, max_seqlen_q=5, max_seqlen_k=5)
    starts[1] = 1
    with pytest.raises(ValueError, match="a sequence has 8 tokens"):
        everything(*tensors.values(), starts, max_seqlen_q=5, max_seqlen_k=5)
