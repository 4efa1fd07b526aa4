"""A bias in the keys costs an INT4 cache nothing, however a sequence begins."""

import copy
import pickle

import pytest
import torch

from support.decoding import int32, no_host_sync, plain_attention
from support.profiling import kernels_of
from tileformer import KVCache
from tileformer._decoding import layer_cache

BIASED_CHANNELS = [3, 20, 21, 23]
TOKENS = 48


def draw(device, bias=0.0, channels=BIASED_CHANNELS, batch=3, tokens=TOKENS, size=64):
    """`q, k, v` in float32, which holds a biased key to the same precision as a plain one."""
    generator = torch.Generator().manual_seed(1)
    q, k, v = (torch.randn(batch, tokens, h, size, generator=generator) for h in (6, 2, 2))
    k[..., channels] += bias
    return [t.to(device) for t in (q, k, v)]


def empty(device, batch=3, size=64, **options):
    return KVCache(1, batch, 99, 2, size, device=device, **options)


def errors(cache, q, k, v, start):
    """Each sequence's, over the tokens from `start` on. The cache has those before."""
    exact = plain_attention(q[:, start:], k, v, int32([k.size(1)] * len(k), k.device), torch.double)
    ours = cache.attend(q[:, start:], k[:, start:], v[:, start:])
    return (ours - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)


def errors_after(prompt, q, k, v, **options):
    cache = empty(q.device, len(q), q.size(3), **options)
    cache.attend(q[:, :prompt], k[:, :prompt], v[:, :prompt])
    return errors(cache, q, k, v, prompt)


def centres(cache):
    return cache.state_dict()["centres"][0]


@pytest.mark.parametrize("prompt", range(1, 18))
@pytest.mark.parametrize("size", [24, 64])
def test_a_prompt_of_any_length_is_centred(device, prompt, size):
    plain = errors_after(prompt, *draw(device, size=size), centre=False)
    biased = draw(device, 100.0, size=size)
    assert (errors_after(prompt, *biased) < 1.3 * plain).all()
    assert (errors_after(prompt, *biased, centre=False) > 3 * plain).all()


@pytest.mark.parametrize("prompt", [1, 2, 8])
def test_a_bias_in_every_channel(device, prompt):
    plain = errors_after(prompt, *draw(device), centre=False)
    biased = draw(device, 30 * torch.randn(64), slice(None))
    assert (errors_after(prompt, *biased) < 1.5 * plain).all()


@pytest.mark.parametrize("prompt", [1, 2, 3, 8, 15])
def test_ordinary_keys_are_no_worse_for_a_short_prompt(device, prompt):
    tokens = draw(device, batch=16)
    uncentred = errors_after(prompt, *tokens, centre=False).mean()
    assert errors_after(prompt, *tokens).mean() < 1.03 * uncentred


@pytest.mark.parametrize("prompt", [16, 40])
def test_a_long_prompts_centre_is_its_mean(device, prompt):
    _, k, v = draw(device, 100.0, tokens=prompt)
    cache = empty(device)
    cache.append(k, v)
    torch.testing.assert_close(centres(cache), k.mean(1))


def test_each_sequence_of_a_padded_batch_is_centred_as_if_alone(device):
    _, k, v = draw(device, 100.0, batch=5)
    counts = int32([TOKENS, 16, 15, 2, 1], device)
    padding = torch.rand(5, TOKENS, device=device).argsort(1) >= counts[:, None]
    together = empty(device, 5)
    together.append(k.masked_fill(padding[..., None, None], torch.nan), v, padding=padding)
    for b, kept in enumerate(~padding):
        alone = empty(device, 1)
        alone.append(k[b, kept][None], v[b, kept][None])
        torch.testing.assert_close(centres(together)[b], centres(alone)[0], atol=1e-3, rtol=0)
    assert (centres(together)[..., BIASED_CHANNELS] > 95).all()


@pytest.mark.parametrize("prompt", [512, 1000, 4096])
def test_no_rotary_frequency_looks_like_a_bias_in_a_long_prompts_sample(device, prompt):
    """Each channel turns at a rate of its own: a whole number of turns in the prompt."""
    turns = torch.arange(1, 257, device=device) * max(prompt // 512, 1)
    angles = torch.arange(prompt, device=device)[:, None] * turns * (2 * torch.pi / prompt)
    k = 5 + torch.stack([angles.cos(), angles.sin()], 1)[None]
    cache = KVCache(1, 1, prompt, 2, 256, device=device)
    cache.append(k, k)
    assert (centres(cache)[0] - 5).norm(dim=0).max() < 0.3


def test_a_long_padded_prompt_is_sampled_as_if_each_were_alone(device):
    _, k, v = draw(device, 100.0, batch=4, tokens=600)
    padding = torch.rand(4, 600).to(device).argsort(1) >= int32([600, 300, 128, 3], device)[:, None]
    together = KVCache(1, 4, None, 2, 64, device=device)
    together.append(k.masked_fill(padding[..., None, None], torch.nan), v, padding=padding)
    for b, kept in enumerate(~padding):
        alone = KVCache(1, 1, None, 2, 64, device=device)
        alone.append(k[b, kept][None], v[b, kept][None])
        torch.testing.assert_close(centres(together)[b], centres(alone)[0], atol=1e-3, rtol=0)


def all_padding(cache, k, v):
    padding = torch.tensor([[False], [True], [False]], device=k.device)
    for _ in range(3):
        cache.append(k, v, padding=padding.expand(-1, k.size(1)))
    return cache


def truncated(cache, k, v):
    cache.append(k, v)
    cache.truncate(int32([20, 0, 5], k.device))
    return cache


def reordered(cache, k, v):
    cache.append(k, v, padding=(int32([0, 0, 1], k.device) == 1)[:, None].expand(-1, k.size(1)))
    cache.reorder([0, 2, 1])
    return cache


def loaded(cache, k, v):
    cache.append(k, v)
    cache.load_state_dict(truncated(empty(k.device), k, v).state_dict())
    return cache


def pickled(cache, k, v):
    return pickle.loads(pickle.dumps(truncated(cache, k, v)))


def pickled_by_the_first_release(cache, k, v):
    del truncated(cache, k, v)._layers[0].emptiness
    return pickle.loads(pickle.dumps(cache))


@pytest.mark.parametrize(
    "leave_second_empty",
    [all_padding, truncated, reordered, loaded, pickled, pickled_by_the_first_release],
)
@pytest.mark.parametrize("prompt", [1, 20])
def test_a_sequence_that_begins_after_the_others(device, leave_second_empty, prompt):
    cache = leave_second_empty(empty(device), *draw(device, -50.0, tokens=10)[1:])
    before, fresh = centres(cache), empty(device)
    _, k, v = draw(device, 100.0, tokens=prompt)
    for each in (cache, fresh):
        each.append(k, v)
    assert torch.equal(centres(cache)[1], centres(fresh)[1])
    assert torch.equal(centres(cache)[::2], before[::2])


def test_no_tokens_are_no_prompt(device):
    cache, (q, k, v) = empty(device), draw(device, 100.0)
    cache.append(k[:, :0], v[:, :0])
    cache.append(k[:, :4], v[:, :4])
    assert torch.equal(errors(cache, q, k, v, 4), errors_after(4, q, k, v))


def test_rows_that_were_stored_uncentred_stay_so(device):
    """The first release saved centres of zero after a short prompt."""
    q, k, v = draw(device, 3.0)
    uncentred, cache = empty(device, centre=False), empty(device)
    uncentred.append(k[:, :8], v[:, :8])
    zeros = torch.zeros(1, 3, 2, 64)
    cache.load_state_dict({**uncentred.state_dict(), "centre": True, "centres": zeros})
    assert torch.equal(errors(cache, q, k, v, 8), errors(uncentred, q, k, v, 8))


def test_a_nan_that_is_truncated_away_leaves_no_trace(device):
    q, k, v = draw(device)
    cache, spoilt = empty(device), k[:, :5].clone()
    spoilt[:, 4] = torch.nan
    cache.append(spoilt, v[:, :5])
    cache.truncate(4)
    assert (errors(cache, q, k, v, 4) < 0.15).all()


def test_steps_do_not_look_for_centres(device, monkeypatch):
    cache, step = empty(device), draw(device, tokens=1)
    padding = torch.arange(TOKENS, device=device) < int32([0, 5, 47], device)[:, None]
    cache.attend(*draw(device), padding=padding)
    monkeypatch.delattr(layer_cache, "centre_of")
    for _ in range(2):
        lengths = cache.lengths.tolist()  # lets the GPU catch up
        cache.attend(*step, padding=padding[:, :1])
        cache.attend(*step)
        cache.truncate(int32(lengths, device))
    assert cache.lengths.tolist() == [48, 43, 1]


@pytest.mark.gpu
def test_centring_does_not_wait_for_the_gpu():
    cache, tokens, counts = empty("cuda"), draw("cuda", 100.0, tokens=4), int32([4, 0, 2], "cuda")
    padding = torch.arange(4, device="cuda") >= counts[:, None]
    with no_host_sync():
        cache.append(*tokens[1:], padding=padding)
        cache.attend(*tokens)
        cache.truncate(counts)
        cache.attend(*tokens)
    assert (centres(cache)[..., BIASED_CHANNELS] > 95).all()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 20])
def test_a_graph_centres_what_it_appends_first(tokens):
    cache, twin, (_, k, v) = empty("cuda"), empty("cuda"), draw("cuda", 100.0, tokens=tokens)
    empty("cuda").append(k, v)  # loads the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.append(k, v)
    for _ in range(2):
        for _ in range(2):
            k += torch.randn_like(k)
            graph.replay()
            twin.append(k, v)
        assert (centres(cache)[..., BIASED_CHANNELS] > 90).all()
        assert torch.equal(cache.state_dict()["keys"], twin.state_dict()["keys"])
        cache.reset()
        twin.reset()


@pytest.mark.gpu
def test_a_step_that_is_captured_after_a_padded_prompt_has_no_more_kernels():
    def kernels(**options):
        cache, step = empty("cuda", **options), draw("cuda", tokens=1)
        padding = torch.arange(TOKENS, device="cuda") < int32([0, 5, 47], "cuda")[:, None]
        cache.append(*draw("cuda")[1:], padding=padding)
        copy.deepcopy(cache).attend(*step)  # loads the kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            cache.attend(*step)
        with kernels_of() as names:
            graph.replay()
        return names

    assert 0 < len(kernels()) == len(kernels(centre=False))
