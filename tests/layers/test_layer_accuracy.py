"""The fused layer against float64: the output and every gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from support.accuracy import assert_identical, output_gradient, short
from support.kinds import each_kind
from support.layers import (
    PRECISIONS,
    check_module,
    check_with_replay,
    converted,
    each_route,
    kernel_names,
    padding_mask,
    run_module,
    stock_layer,
)

pytestmark = pytest.mark.gpu
each_order = pytest.mark.parametrize("norm_first", [False, True], ids=["post", "pre"])
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def tokens(dtype, *shape):
    return torch.randn(shape, device="cuda").to(dtype)


@each_kind
@each_order
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(  # batch, length, width, heads, hidden
    "sizes",
    [(4, 128, 256, 4, 1024), (3, 197, 120, 3, 200), (5, 37, 35, 5, 51), (2, 1, 8, 1, 16)],
    ids=short,
)
def test_sizes(pinned, sizes, batch_first, norm_first):
    layer = stock_layer(
        "cuda", pinned.dtype, *sizes[2:], batch_first=batch_first, norm_first=norm_first
    )
    shape = sizes[:2] if batch_first else sizes[1::-1]
    check_module(layer, tokens(pinned.dtype, *shape, sizes[2]))


@each_precision
@each_order
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    "activation", ["relu", "gelu", nn.GELU("tanh"), F.silu], ids=["relu", "gelu", "tanh", "silu"]
)
def test_activations_and_dropout(activation, dropout, norm_first, precision):
    dtype, autocast = PRECISIONS[precision]
    layer = stock_layer(
        "cuda", dtype, 144, 2, 328, activation=activation, dropout=dropout, norm_first=norm_first
    )
    check_with_replay(layer, tokens(dtype, 3, 150, 144), autocast)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "amp-bf16"])
@each_order
@pytest.mark.parametrize(
    ("activation", "dropout", "width", "hidden"),
    [
        ("gelu", 0.0, 256, 1024),
        ("gelu", 0.1, 760, 3080),
        ("gelu", 0.1, 264, 776),
        ("relu", 0.1, 136, 520),
        (F.silu, 0.2, 520, 8),
    ],
    ids=["round", "deep enough to fuse the residual", "remainders", "gated", "shallow"],
)
def test_enough_tokens_for_the_fused_gemms(
    activation, dropout, width, hidden, norm_first, precision
):
    dtype, autocast = PRECISIONS[precision]
    layer = stock_layer(
        "cuda",
        dtype,
        width,
        width // 8,
        hidden,
        activation=activation,
        dropout=dropout,
        norm_first=norm_first,
    )
    x = tokens(dtype, 977, 17, width)
    check_with_replay(layer, x, autocast)
    ours = converted(layer).eval()
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        expected = ours(x)
        with torch.no_grad():
            assert torch.equal(ours(x), expected)


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
def test_each_site_has_its_own_rate_and_mode(pinned, batch_first):
    layer = stock_layer("cuda", pinned.dtype, batch_first=batch_first).eval()
    layer.self_attn.dropout, layer.dropout1.p, layer.dropout.p, layer.dropout2.p = (
        0.1,
        0.2,
        0.3,
        0.4,
    )
    layer.norm2.eps = 0.5
    x = tokens(pinned.dtype, 40, 40, 64)
    padding = padding_mask(range(1, 41), 40, "cuda")
    for child in (layer.dropout2, layer.self_attn, layer.dropout, layer.dropout1):
        child.train()
        check_with_replay(layer, x, src_key_padding_mask=padding)


@each_precision
@each_order
@each_route
def test_without_biases_or_norm_weights(precision, norm_first, width):
    dtype, autocast = PRECISIONS[precision]
    layer = stock_layer("cuda", dtype, width=width, bias=False, norm_first=norm_first)
    layer.norm2 = nn.LayerNorm(width, elementwise_affine=False)
    check_module(layer, tokens(dtype, 3, 50, width), autocast=autocast)


@each_order
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short)
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16], ids=short)
@each_route
def test_autocast_with_16_bit_inputs_or_weights(weights, dtype, norm_first, width):
    layer = stock_layer("cuda", weights, width=width, norm_first=norm_first)
    check_module(layer, tokens(dtype, 3, 50, width), autocast=torch.bfloat16)


@each_order
def test_float32_norms_in_a_16_bit_layer(norm_first):
    class WideNorm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.to(self.weight.dtype)).to(x.dtype)

    layer = stock_layer("cuda", torch.bfloat16, norm_first=norm_first)
    layer.norm1.float(), layer.norm2.float()
    ours = converted(layer)
    layer.norm1.__class__ = layer.norm2.__class__ = WideNorm
    check_module(layer, tokens(torch.bfloat16, 3, 50, 64), ours=ours)


@each_precision
@each_order
@each_route
def test_inference_equals_training(precision, norm_first, width):
    dtype, autocast = PRECISIONS[precision]
    layer = converted(
        stock_layer("cuda", dtype, width=width, dropout=0.5, norm_first=norm_first)
    ).eval()
    x = tokens(dtype, 3, 50, width)
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        expected = layer(x)
        with torch.inference_mode():
            assert torch.equal(layer(x), expected)


@each_order
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
@each_route
def test_any_one_tensor_alone_gets_its_gradient(precision, norm_first, width):
    dtype, autocast = PRECISIONS[precision]
    layer = converted(stock_layer("cuda", dtype, width=width, norm_first=norm_first))
    x = tokens(dtype, 3, 50, width)
    expected = run_module(layer, x, autocast=autocast)
    for name, leaf in [("input 0", x), *layer.named_parameters()]:
        layer.requires_grad_(False).zero_grad()
        x.requires_grad_(False)
        leaf.requires_grad_()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            output = layer(x)
        output.backward(output_gradient(output))
        assert torch.equal(leaf.grad, expected[name]), name
        assert all(p.grad is None for p in layer.parameters() if p is not leaf)


@each_kind
def test_runs_repeat_bit_for_bit(pinned, deterministic):
    layer = converted(stock_layer("cuda", pinned.dtype, 256, 4, 512, dropout=0.1))
    x = tokens(pinned.dtype, 16, 600, 256)
    results = []
    for _ in range(2):
        torch.manual_seed(5)
        results.append(run_module(layer, x))
    assert_identical(*results)


def test_more_than_two_to_the_31_elements():
    """Checked against the last sequences alone."""
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of GPU memory")
    layer = converted(stock_layer("cuda", torch.bfloat16, 256, 4, 768)).requires_grad_(False)
    x = torch.randn(22000, 128, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tail = x[-8:].detach().requires_grad_()
    assert x.numel() * 3 > 2**31
    output, expected = layer(x), layer(tail)
    output.backward(x.detach()), expected.backward(tail.detach())
    torch.testing.assert_close(output[-8:], expected, atol=0.07, rtol=0.02)
    torch.testing.assert_close(x.grad[-8:], tail.grad, atol=0.07, rtol=0.02)
    del x, output
    torch.cuda.empty_cache()


@each_order
def test_profile_has_only_our_softmax_norm_and_attention(norm_first):
    layer = converted(stock_layer("cuda", dropout=0.1, norm_first=norm_first))
    names = kernel_names(layer, tokens(torch.float32, 4, 64, 64), torch.bfloat16)
    words = ("softmax", "layer_norm", "layernorm", "attention", "flash", "fmha", "cudnn", "sdpa")
    matching = [name for name in names if any(word in name.lower() for word in words)]
    assert len(matching) >= 6
    assert all("tileformer" in name for name in matching), matching
    assert sum("cast_operands" in name for name in names) == 1


def test_profile_of_materialised_attention():
    layer = converted(stock_layer("cuda", torch.bfloat16))
    x = tokens(torch.bfloat16, 4, 64, 64)

    def gemms(names):
        return sum(any(w in name for w in ("gemm", "nvjet", "cutlass")) for name in names)

    with tileformer.use_attention("materialised"):
        names = kernel_names(layer, x, None)
    for kernel in ("transform_0213", "transform4d_0213", "softmax_forward", "layer_norm_forward"):
        assert any("tileformer" in name and kernel in name for name in names), kernel
    assert gemms(names) == gemms(kernel_names(layer, x, None)) + 6  # two forward, four backward
