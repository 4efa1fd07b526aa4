"""Layers with `cache=` run fused. On the CPU, the reference stands in for the kernels."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn

import tileformer
from support.decoding import no_host_sync
from support.stand_in import assert_fused, reference_for_kernels, rows_of_layers
from tileformer import KVCache, TransformerBlock
from tileformer._blocks import cached

PIECES = [30, 1, 3, 1, 90, 1, 1]
BLOCKS = {
    "llama": {"kv_heads": 1},
    "window": {"window": 12, "qk_norm": True, "head_size": 40},
    "gpt": {"norm": "layer", "gated": False, "bias": True, "rope_theta": None},
    "odd heads": {"head_size": 20},
}


@pytest.fixture
def steps(device):
    """The number of tokens in each call of `cached.step`."""
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(reference_for_kernels())
        stack.enter_context(torch.no_grad())
        counts, step = [], cached.step

        def counted(layer, x, *others):
            counts.append(x.size(1))
            return step(layer, x, *others)

        stack.enter_context(mock.patch.object(cached, "step", counted))
        yield counts


def block(device, **options):
    return TransformerBlock(128, 2, 96, device=device, **options).eval()


def exact_cache(model, batch=3, capacity=None):
    return KVCache.for_model(model, batch, capacity, bits=16, dtype=torch.float16)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_continues_what_one_call_gives(device, steps, name):
    model, x = block(device, **BLOCKS[name]), torch.randn(3, sum(PIECES), 128, device=device)
    cache = exact_cache(model)
    assert_close(torch.cat([model(part, cache=cache) for part in x.split(PIECES, 1)], 1), model(x))
    assert steps == {"window": [1, 3, 1, 1, 1], "odd heads": []}.get(name, PIECES[1:])
    assert_fused(model, x[:, :1], cache=cache)


@pytest.mark.parametrize("layers", [0, 2])
@pytest.mark.parametrize("layout", ["batch first", "sequence first", "unbatched"])
def test_encoder_layers_in_any_layout(device, steps, layers, layout):
    first = layout == "batch first"
    model = tileformer.TransformerEncoderLayer(128, 2, 96, batch_first=first, norm_first=first)
    if layers:
        model = tileformer.TransformerEncoder(model, layers, nn.LayerNorm(128), False)
    model, length, axis = model.to(device).eval(), sum(PIECES), int(first)
    shape = {"batch first": (3, length), "sequence first": (length, 3), "unbatched": (length,)}
    x = torch.randn(*shape[layout], 128, device=device)
    cache = exact_cache(model, 1 if layout == "unbatched" else 3)
    parts = [model(part, is_causal=True, cache=cache) for part in x.split(PIECES, axis)]
    assert all(part.is_contiguous() for part in parts)
    whole = model(x[:, None] if layout == "unbatched" else x, is_causal=True)
    assert_close(torch.cat(parts, axis), whole.view_as(x))
    assert steps == [tokens for tokens in PIECES[1:] for _ in range(layers or 1)]
    assert_fused(model, x, is_causal=True, cache=cache)


@pytest.mark.parametrize("skip_padding", [False, True])
def test_steps_follow_a_padded_prompt_with_int4_rows(device, steps, skip_padding):
    model = block(device, window=12, skip_padding=skip_padding)
    x = torch.randn(3, 32, 128, device=device)
    padding = torch.arange(30, device=device) < torch.tensor([[0], [9], [29]], device=device)
    cache = KVCache.for_model(model, 3)
    model(x[:, :30], padding_mask=padding, cache=cache)
    assert cache.lengths.tolist() == [30, 21, 1]  # which lets the GPU catch up
    twin = copy.deepcopy(cache)
    fused = [model(x[:, i, None], cache=cache) for i in (30, 31)]
    model.mlp.register_forward_hook(lambda *_: None)
    composed = [model(x[:, i, None], cache=twin) for i in (30, 31)]
    torch.testing.assert_close(fused, composed, atol=0.05, rtol=0.02)  # a code may round otherwise
    assert steps == [1, 1]


def test_a_sequence_that_begins_late_is_centred(device, steps):
    model, x = block(device, bias=True), torch.randn(3, 20, 128, device=device)
    model.self_attn.k_proj.bias[31] = 100
    cache = KVCache.for_model(model, 3)
    model(x, cache=cache)
    cache.truncate([20, 0, 20])
    model(x[:, :1], cache=cache)
    assert (cache.state_dict()["centres"][0, :, 0, 31] > 90).all() and not steps


def test_a_step_past_the_capacity_raises(device, steps):
    model, x = block(device), torch.randn(3, 1, 128, device=device)
    cache = exact_cache(model, capacity=2)
    for _ in range(2):
        model(x, cache=cache)
    with pytest.raises(RuntimeError, match="capacity of 2"):
        model(x, cache=cache)
    with pytest.raises(ValueError, match=r"this cache takes \[3, tokens, 2, 64\]"):
        block(device, kv_heads=1)(x, cache=cache)
    assert cache.lengths.tolist() == [2] * 3 and steps == [1]


def test_a_gradient_or_dropout_calls_the_children(device, steps):
    model, x = block(device), torch.randn(3, 2, 128, device=device)
    cache = exact_cache(model)
    model(x, cache=cache)
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="no gradient"):
            model(x, cache=cache).sum().backward()
        assert not steps
        model.requires_grad_(False)(x, cache=cache)
    model.resid_mlp_dropout = nn.Dropout(1.0)
    (row,) = rows_of_layers(model, x, cache=cache)
    assert row.path == "composed" and "dropout" in row.reason and steps == [2]


@pytest.mark.parametrize(
    ("own", "window", "capacity", "serves"),
    [(8, 9, 8, True), (None, 8, 8, True), (8, None, None, False), (None, 8, 9, False)],
)
def test_the_windows_must_hide_the_same_keys(device, steps, own, window, capacity, serves):
    model, x = block(device, window=own), torch.randn(3, 8, 128, device=device)
    cache = KVCache(1, 3, capacity, 2, 64, window=window, device=device)
    with contextlib.nullcontext() if serves else pytest.raises(RuntimeError, match="its window"):
        model(x, cache=cache)
    assert cache.lengths.tolist() == [8 if serves else 0] * 3


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("window", [None, 12])
def test_a_blocks_step_waits_for_nothing_and_can_be_captured(window):
    model = block("cuda", window=window, dtype=torch.bfloat16)
    x = torch.randn(3, 110, 128, device="cuda", dtype=torch.bfloat16)
    cache = KVCache.for_model(model, 3, 110)
    model(x[:, :90], cache=cache)
    twin, warm, token = copy.deepcopy(cache), copy.deepcopy(cache), x[:, :1].clone()
    model(token, cache=warm)
    with no_host_sync():
        model(token, cache=warm)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(token, cache=cache)
    for position in range(90, 110):
        token.copy_(x[:, position, None])
        graph.replay()
        assert torch.equal(output, model(token, cache=twin))
