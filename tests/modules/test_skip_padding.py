"""`skip_padding`: real tokens as without it, zeros at the padding, and no work spent on it."""

import contextlib
import copy
import gc
import math
import pickle

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import assert_identical
from support.kinds import each_kind
from support.layers import (
    PRECISIONS,
    check_module,
    converted,
    padding_mask,
    randomised,
    run_module,
    stock_layer,
)
from support.profiling import kernels_of, runtime_calls_of

LENGTHS = (150, 1, 300, 0, 64, 129, 17)


def pattern(name, device, lengths=LENGTHS):
    right = padding_mask(lengths, 300, device)
    return {
        "right": right,
        "left": right.flip(1),
        "holes": right[:, torch.randperm(300, device=device)],
        "short": padding_mask([length % 50 for length in lengths], 300, device),
        "none": torch.zeros_like(right),
        "all": torch.ones_like(right),
    }[name]


def skipping(module, **options):
    return tileformer.convert(copy.deepcopy(module), skip_padding=True, **options)


def stock_stack(*args, **options):
    layer = stock_layer(*args, **options)
    return randomised(nn.TransformerEncoder(layer, 3, enable_nested_tensor=False))


class RealTokens(nn.Module):
    """A module, with a loss that reads real tokens only: or as it is, if it should do so itself."""

    def __init__(self, module, zeroes):
        super().__init__()
        self.module, self.zeroes = module, zeroes

    def forward(self, x, padding, mask=None, is_causal=False):
        output = self.module(x, mask, padding, is_causal)
        if not self.zeroes:
            return output
        hidden = padding if padding.dtype is torch.bool else padding.isneginf()
        batch_first = x.shape[:-1] == hidden.shape
        return output.masked_fill((hidden if batch_first else hidden.T)[..., None], 0.0)


def check(stock, x, autocast=None, stock_arguments=None, ours=None, **arguments):
    ours = RealTokens(ours or skipping(stock), zeroes=False)
    stock = RealTokens(stock, zeroes=True)
    if x.is_cuda:
        check_module(
            stock, x, ours=ours, autocast=autocast, stock_arguments=stock_arguments, **arguments
        )
    else:  # both sides are PyTorch's operators, so only the maths can differ
        results = (
            run_module(copy.deepcopy(m).double(), x, cast=torch.float64, **arguments)
            for m in (ours, stock)
        )
        torch.testing.assert_close(*results, atol=1e-10, rtol=0)


def tokens(device, dtype=torch.float32, batch_first=True, width=64):
    shape = (len(LENGTHS), 300) if batch_first else (300, len(LENGTHS))
    return torch.randn(*shape, width, device=device).to(dtype)


each_pattern = pytest.mark.parametrize("name", ["right", "left", "holes", "short", "none", "all"])


@each_pattern
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("build", [stock_layer, stock_stack])
def test_patterns_and_layouts(device, build, batch_first, name):
    stock = build(device, batch_first=batch_first, norm_first=batch_first)
    check(stock, tokens(device, batch_first=batch_first), padding=pattern(name, device))


@pytest.mark.gpu
@each_kind
@each_pattern
@pytest.mark.parametrize("is_causal", [False, True])
def test_each_kind_of_attention(pinned, name, is_causal):
    padding = pattern(name, "cuda")
    causal = torch.ones(300, 300, dtype=torch.bool, device="cuda").triu(1) if is_causal else None
    check(
        stock_layer("cuda", pinned.dtype),
        tokens("cuda", pinned.dtype),
        stock_arguments={"padding": padding, "mask": causal},
        padding=padding,
        is_causal=is_causal,
    )


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("width", "heads"), [(35, 5), (160, 2), (256, 2), (64, 8)])
def test_head_sizes(pinned, width, heads):
    x = tokens("cuda", pinned.dtype, width=width)
    check(stock_layer("cuda", pinned.dtype, width, heads), x, padding=pattern("holes", "cuda"))


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize(("batch", "length"), [(700, 40), (90, 400)])
def test_more_heads_than_multiprocessors(pinned, batch, length, either_order):
    padding = padding_mask(torch.randint(length + 1, (batch,)).tolist(), length, "cuda")
    x = torch.randn(batch, length, 64, device="cuda").to(pinned.dtype)
    stock = stock_layer("cuda", pinned.dtype)
    check(stock, x, padding=padding)


@pytest.mark.gpu
@each_kind
@pytest.mark.parametrize("name", ["right", "holes", "all"])
@pytest.mark.parametrize("shape", [(300, 300), (len(LENGTHS) * 4, 300, 300)], ids=["one", "each"])
def test_masks_keep_their_positions(pinned, shape, name):
    hidden = pattern(name, "cuda")
    padding = torch.randn(hidden.shape, device="cuda").masked_fill(hidden, -math.inf)
    mask = torch.randn(shape, device="cuda")
    stock, x = stock_stack("cuda", pinned.dtype), tokens("cuda", pinned.dtype)
    check(stock, x, padding=padding.to(x.dtype), mask=mask.to(x.dtype))
    check(stock, x, padding=hidden, mask=mask > 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("norm_first", [False, True])
def test_precisions(precision, norm_first):
    dtype, autocast = PRECISIONS[precision]
    stock = stock_stack("cuda", dtype, norm_first=norm_first)
    check(stock, tokens("cuda", dtype), autocast, padding=pattern("left", "cuda"))


def test_a_finite_mask_is_a_bias_and_gets_its_gradient(device):
    padding = -5.0 * pattern("right", device)
    check(stock_layer(device), tokens(device), padding=padding)
    padding = padding.masked_fill(pattern("holes", device), -math.inf)
    check(stock_stack(device), tokens(device), padding=padding.requires_grad_())


def test_unbatched(device):
    check(stock_stack(device), tokens(device)[0], padding=pattern("holes", device)[0])


@pytest.mark.parametrize("hooked", ["layer", "child"])
def test_hooks_see_padded_tokens(device, hooked):
    stock, shapes = stock_stack(device), []
    ours = skipping(stock)
    module = ours.layers[1] if hooked == "layer" else ours.layers[1].linear2
    module.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    check(stock, tokens(device), ours=ours, padding=pattern("holes", device))
    assert shapes == [tokens(device).shape]


@pytest.mark.gpu
@each_kind
def test_nan_stays_in_its_own_sequence(pinned, deterministic):
    ours, padding = skipping(stock_layer("cuda", pinned.dtype)), pattern("right", "cuda")
    x = tokens("cuda", pinned.dtype)
    expected = run_module(ours, x, src_key_padding_mask=padding)
    x[padding], x[5] = math.nan, math.nan
    results = run_module(ours, x, src_key_padding_mask=padding)
    for name in ("output 0", "input 0"):
        assert results[name][5, 0].isnan().all()
        results[name][5] = expected[name][5]
        # A float32 GEMM recomputes the row beside a NaN too, and rounds it otherwise.
        tolerance = 1e-5 if pinned.dtype is torch.float32 else 0
        torch.testing.assert_close(results[name], expected[name], atol=tolerance, rtol=0)


@pytest.mark.gpu
@each_kind
def test_dropout_is_the_same_in_both_passes(pinned):
    """Without a norm on its way, the output is linear in the values' bias, whatever is dropped."""
    layer = skipping(stock_layer("cuda", pinned.dtype, dropout=0.3, norm_first=True))
    layer.linear2.weight.data.zero_()
    padding, x = pattern("holes", "cuda"), 0.01 * tokens("cuda", pinned.dtype)
    bias = layer.self_attn.in_proj_bias

    def run():
        torch.manual_seed(3)
        return layer(x, src_key_padding_mask=padding)

    before, step = run(), torch.randn_like(bias[128:])
    bias.data[128:] += step
    after = run()
    change = (after - before).detach()
    (gradient,) = torch.autograd.grad(after, bias, change)
    predicted = gradient[128:].float() @ step.float()
    assert predicted.item() == pytest.approx(change.float().square().sum().item(), rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_stack_packs_once_and_syncs_once(mode):
    ours, x = skipping(stock_stack("cuda")), tokens("cuda")
    with mode():
        padding, mask = pattern("holes", "cuda"), torch.rand(300, 300, device="cuda") < 0.1
        with runtime_calls_of() as calls:
            ours(x, mask, padding)
        with kernels_of() as names:
            ours(x, mask, padding)
    assert calls.count("cudaStreamSynchronize") == 1
    assert sum("move_tokens" in name for name in names) == 2


@pytest.mark.gpu
def test_the_layers_of_one_call_share_a_sync():
    stack, x, padding = stock_stack("cuda"), tokens("cuda"), pattern("left", "cuda")
    tileformer.convert(stack.layers, skip_padding=True)
    with runtime_calls_of() as calls:
        stack(x, src_key_padding_mask=padding).sum().backward()
    assert calls.count("cudaStreamSynchronize") == 1


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_edited_mask_is_seen(device, mode):
    layer, x = skipping(stock_layer(device)), tokens(device)
    with mode():
        padding, other = pattern("right", device), pattern("holes", device)
        expected = layer(x, src_key_padding_mask=other)
        layer(x, src_key_padding_mask=padding)
        padding[:, :] = other
        assert torch.equal(layer(x, src_key_padding_mask=padding), expected)


@pytest.mark.gpu
def test_a_mask_serves_inference_and_then_training():
    layer, x, padding = skipping(stock_layer("cuda")), tokens("cuda"), pattern("right", "cuda")
    with torch.inference_mode():
        expected = layer(x, src_key_padding_mask=padding)
    assert torch.equal(run_module(layer, x, src_key_padding_mask=padding)["output 0"], expected)


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_its_mask():
    ours, x, padding = skipping(stock_stack("cuda")), tokens("cuda"), pattern("right", "cuda")
    ours(x, src_key_padding_mask=padding)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ours(x, src_key_padding_mask=padding)
    padding.copy_(pattern("holes", "cuda"))
    graph.replay()
    torch.testing.assert_close(output, ours(x, src_key_padding_mask=padding), atol=2e-5, rtol=0)


@pytest.mark.gpu
def test_changing_token_counts_gain_no_memory(one_thread):
    ours, x = skipping(stock_stack("cuda", torch.bfloat16)), tokens("cuda", torch.bfloat16)
    held = []
    gc.collect()
    for _ in range(200):
        padding = padding_mask(torch.randint(301, (len(LENGTHS),)).tolist(), 300, "cuda")
        ours(x, src_key_padding_mask=padding).sum().backward()
        held.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
    assert max(held[5:]) == min(held[5:])


@pytest.mark.gpu
def test_without_padding_nothing_changes(deterministic):
    stock, x = stock_stack("cuda", torch.bfloat16), tokens("cuda", torch.bfloat16)
    padding = pattern("none", "cuda")
    plain, ours = (
        run_module(model, x, src_key_padding_mask=padding)
        for model in (converted(stock), skipping(stock))
    )
    assert_identical(plain, ours)


def test_a_wrong_mask_is_refused(device):
    ours, x = skipping(stock_stack(device)), tokens(device)
    with pytest.raises(AssertionError, match="src_key_padding_mask has shape"):
        ours(x, src_key_padding_mask=pattern("right", device)[:1])


def test_every_way_of_asking_survives_a_copy():
    options = {"skip_padding": True, "save_memory": True}
    layer = tileformer.TransformerEncoderLayer(64, 4, batch_first=True, **options)
    x, padding = tokens("cpu"), pattern("holes", "cpu")
    for model in (
        layer,
        nn.TransformerEncoder(layer, 1),
        tileformer.TransformerEncoder(stock_layer("cpu"), 1, **options),
        tileformer.convert(tileformer.convert(stock_layer("cpu"), **options)),
    ):
        copied = pickle.loads(pickle.dumps(copy.deepcopy(model)))
        assert not copied(x, src_key_padding_mask=padding)[padding].any()
        assert getattr(copied, "layers", [copied])[0].save_memory
    assert converted(stock_layer("cpu"))(x, src_key_padding_mask=padding)[padding].all()
