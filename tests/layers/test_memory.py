"""What is held for the backward, with and without `save_memory`."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tileformer
from support.accuracy import assert_identical, output_gradient, short
from support.kinds import each_kind
from support.layers import PRECISIONS, converted, padding_mask, run_module, stock_layer

pytestmark = pytest.mark.gpu
each_order = pytest.mark.parametrize("norm_first", [False, True], ids=["post", "pre"])


def saving(module, **options):
    return tileformer.convert(copy.deepcopy(module), save_memory=True, **options)


def seeded(module, x, **arguments):
    torch.manual_seed(7)
    return run_module(module, x, **arguments)


def held_bytes(module, x, autocast=None):
    """Between the forward and the backward, besides the output."""
    x = x.detach().requires_grad_()
    gc.collect()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        output = module(x.clone())
    return torch.cuda.memory_stats()["requested_bytes.all.current"] - before - output.nbytes


@each_order
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("activation", "dropout", "sizes"),  # batch, length, width, heads, hidden
    [
        ("gelu", 0.1, (40, 203, 264, 3, 776)),
        ("gelu", 0.0, (40, 203, 264, 3, 776)),
        (F.silu, 0.2, (40, 203, 264, 3, 776)),
        (nn.GELU("tanh"), 0.1, (3, 50, 135, 5, 301)),
        ("relu", 0.1, (40, 203, 256, 4, 1024)),
        ("relu", 0.1, (9, 203, 136, 1, 4096)),
        ("gelu", 0.1, (2, 9, 4104, 19, 72)),
    ],
    ids=["gelu", "no dropout", "silu", "few tokens", "relu", "relu, mostly hidden", "wide rows"],
)
def test_the_same_results_from_a_tenth_less(
    activation, dropout, sizes, precision, norm_first, one_thread, deterministic
):
    dtype, autocast = PRECISIONS[precision]
    options = {"activation": activation, "dropout": dropout, "norm_first": norm_first}
    stock = stock_layer("cuda", dtype, *sizes[2:], **options)
    x = torch.randn(sizes[:3], device="cuda").to(dtype)
    plain, lean = converted(stock), saving(stock)
    assert_identical(seeded(plain, x, autocast=autocast), seeded(lean, x, autocast=autocast))
    assert held_bytes(lean, x, autocast) <= 0.9 * held_bytes(plain, x, autocast)


@pytest.mark.parametrize(("build", "expected"), [(converted, 27_776), (saving, 20_096)])
def test_the_manuals_bytes_a_token(build, expected, one_thread):
    layer = build(stock_layer("cuda", torch.float32, 768, 12, 3072, dropout=0.1))
    small, large = (
        held_bytes(layer, torch.randn(batch, 512, 768, device="cuda"), torch.bfloat16)
        for batch in (4, 5)
    )
    assert large - small == 512 * expected


@each_order
@each_kind
@pytest.mark.parametrize("width", [64, 192])
def test_with_skip_padding_and_each_kind_of_attention(pinned, width, norm_first, deterministic):
    options = {"dropout": 0.1, "activation": "relu", "norm_first": norm_first}
    stock = stock_layer("cuda", pinned.dtype, width, 4, 4 * width, **options)
    x = torch.randn(30, 300, width, device="cuda").to(pinned.dtype)
    padding = padding_mask(range(0, 300, 10), 300, "cuda")
    models = (
        tileformer.convert(copy.deepcopy(stock), skip_padding=True),
        saving(stock, skip_padding=True),
    )
    assert_identical(*(seeded(model, x, src_key_padding_mask=padding) for model in models))


@each_order
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_any_one_tensor_alone_gets_its_gradient(activation, norm_first, deterministic):
    stock = stock_layer(
        "cuda", torch.float32, 192, 4, 4096, activation=activation, norm_first=norm_first
    )
    x, layer = torch.randn(8, 150, 192, device="cuda"), saving(stock)
    expected = run_module(converted(stock), x, autocast=torch.bfloat16)
    for name, leaf in [("input 0", x), *layer.named_parameters()]:
        layer.requires_grad_(False)
        x.requires_grad_(False)
        leaf.requires_grad_()
        with torch.autocast("cuda", torch.bfloat16):
            output = layer(x)
        (gradient,) = torch.autograd.grad(output, leaf, output_gradient(output))
        assert torch.equal(gradient, expected[name]), name


@pytest.fixture(params=[converted, saving], ids=["plain", "save_memory"])
def layer(request):
    return request.param(stock_layer("cuda", torch.bfloat16, 256, 4, 1024, dropout=0.1))


@pytest.fixture
def x():
    return torch.randn(16, 256, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def gradients(layer, x, call, **arguments):
    torch.manual_seed(7)
    layer.zero_grad()
    x.grad = None
    output = call(x)
    output.backward(output_gradient(output), **arguments)
    return output, {name: leaf.grad for name, leaf in [("x", x), *layer.named_parameters()]}


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(layer, x, reentrant):
    _, expected = gradients(layer, x, layer)
    _, results = gradients(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    assert_identical(results, expected)


def test_a_retained_graph_is_left_whole(layer, x):
    output, expected = gradients(layer, x, layer, retain_graph=True)
    assert_identical(gradients(layer, x, lambda _: output)[1], expected)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(layer, x, lambda _: output)


def test_offloading_hooks_see_everything(layer, x, one_thread):
    _, expected = gradients(layer, x, layer)
    with torch.autograd.graph.save_on_cpu():
        assert held_bytes(layer, x) == 0
        assert_identical(gradients(layer, x, layer)[1], expected)


def test_what_a_hook_keeps_is_not_overwritten(layer, x):
    kept = []

    def keep(tensor):
        kept.append((tensor, tensor.clone()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        gradients(layer, x, layer)
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in kept)


def peak_bytes(module, batch, length):
    x = torch.randn(batch, length, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    leaves = [x, *module.parameters()]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.autograd.grad(module(x), leaves, x.detach())
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.parametrize("sizes", [(40, 500), (4, 5000)], ids=short)
def test_ten_times_the_tokens_take_at_most_eleven_times_the_memory(layer, sizes, one_thread):
    peak_bytes(layer, 1, 8)  # cuBLAS's workspace stays allocated
    assert peak_bytes(layer, *sizes) <= 11 * peak_bytes(layer, 4, 500)


@each_order
def test_the_peak_against_eager(norm_first, lenient, one_thread):
    stock = stock_layer("cuda", torch.bfloat16, 256, 4, 1024, dropout=0.1, norm_first=norm_first)
    stock = nn.TransformerEncoder(stock, 4, enable_nested_tensor=False)
    peak_bytes(stock, 1, 8)  # cuBLAS's workspace stays allocated
    eager, plain, lean = (peak_bytes(m, 128, 256) for m in (stock, converted(stock), saving(stock)))
    assert plain <= 0.9 * eager
    assert lean <= 0.65 * eager
