"""The head transforms, the attention GEMMs and the weight GEMMs."""

import pytest
import torch
import torch.nn.functional as F

from support.accuracy import DTYPES, awkward, check_function, short
from tileformer import functional

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
# batch, length, count, heads, size
HEAD_SHAPES = [(2, 128, 3, 12, 64), (3, 37, 3, 5, 7), (1, 1, 1, 1, 1), (2, 19, 2, 3, 20)]
HEAD_SHAPES += [(70000, 1, 1, 2, 8), (0, 5, 3, 2, 8)]


@each_dtype
@pytest.mark.parametrize("shape", HEAD_SHAPES, ids=short)
def test_transforms(device, shape, dtype):
    batch, length, count, heads, _ = shape
    x = torch.randn(shape, device=device).to(dtype).flatten(2)
    bias = torch.randn(x.size(2), device=device).to(dtype)

    def stock(x, bias):
        return (x + bias).view(shape).permute(2, 0, 3, 1, 4)

    by_head = functional.transform_0213(x, heads, count, bias)
    assert by_head.is_contiguous()
    assert torch.equal(by_head, stock(x, bias))
    assert torch.equal(functional.transform4d_0213(by_head), x + bias)
    assert torch.equal(functional.transform4d_0213(awkward(by_head)), x + bias)
    check_function(lambda x, b: functional.transform_0213(x, heads, count, b), stock, x=x, b=bias)
    check_function(
        functional.transform4d_0213,
        lambda y: y.permute(1, 3, 0, 2, 4).reshape(batch, length, x.size(2)),
        y=by_head,
    )


def test_inverse_transform_takes_one_part_without_its_axis(device):
    x = torch.randn(2, 3, 5, 8, device=device)
    assert torch.equal(functional.transform4d_0213(x), x.transpose(1, 2).flatten(2))


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(2, 4, 128, 96, 64), (3, 5, 37, 11, 7), (1, 1, 1, 1, 1), (35000, 2, 2, 3, 4), (2, 2, 3, 0, 8)],
    ids=short,
)
def test_attention_gemms(device, shape, dtype):
    batch, heads, queries, keys, size = shape
    q, k, probs = (
        torch.randn(batch, heads, *matrix, device=device).to(dtype)
        for matrix in ((queries, size), (keys, size), (queries, keys))
    )
    check_function(
        lambda q, k: functional.attention_scores(q, k, 0.3),
        lambda q, k: 0.3 * q @ k.mT,
        q=q,
        k=awkward(k),
    )
    check_function(functional.attention_context, torch.matmul, probs=probs, v=k)


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs"),
    [
        ((4, 128), 256, 512),
        ((37,), 13, 7),
        ((), 8, 1),
        ((0, 3), 8, 16),
        ((3,), 0, 5),
        ((9000,), 64, 24),
    ],
)
def test_linear(device, tokens, inputs, outputs, dtype):
    x = torch.randn(*tokens, inputs, device=device).to(dtype)
    weight = torch.randn(outputs, inputs, device=device).to(dtype)
    bias = torch.randn(outputs, device=device).to(dtype)
    check_function(functional.linear, F.linear, x=x, weight=weight, bias=bias)
    check_function(functional.linear, F.linear, x=awkward(x), weight=awkward(weight))


@pytest.mark.gpu
@each_dtype
def test_linear_takes_a_bias_from_a_flat_buffer(dtype):
    """Such a bias may be aligned to 16 bytes and no more. Small integers keep the sums exact."""
    x, weight = torch.randint(-1, 2, (2, 512, 128), device="cuda").to(dtype)
    buffer = torch.randint(-8, 9, (1024,), device="cuda").to(dtype)
    for offset in (0, 16, 32, 128):
        bias = buffer[offset // dtype.itemsize :][:512]
        exact = F.linear(x.double(), weight.double(), bias.double())
        assert torch.equal(functional.linear(x, weight, bias).double(), exact)


def test_linear_takes_a_vector_weight_and_a_broadcast_bias(device):
    x, weight = torch.randn(2, 5, 8, device=device)
    check_function(functional.linear, F.linear, x=x, weight=weight[0])
    check_function(functional.linear, F.linear, x=x, weight=weight, bias=x[0, :1])


def test_linear_under_autocast(device):
    def under_autocast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    x, weight = torch.randn(2, 72, 40, device=device)
    check_function(
        under_autocast(functional.linear),
        under_autocast(F.linear),
        torch.bfloat16,
        x=x,
        weight=weight,
        bias=x[:, 0],
    )


@pytest.mark.gpu
def test_tf32_only_when_allowed():
    x, weight = torch.randn(2, 512, 512, device="cuda")
    exact = F.linear(x.double(), weight.double())
    assert (functional.linear(x, weight) - exact).abs().max() < 1e-3
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-3 < (functional.linear(x, weight) - exact).abs().max() < 0.2
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: functional.transform_0213(x, 5), "heads=5"),
        (lambda x: functional.transform_0213(x, 2, bias=x[0, 0, :3]), "bias"),
        (lambda x: functional.transform4d_0213(x), r"\(2, 3, 8\)"),
        (lambda x: functional.attention_scores(x[None], x[None, :1], 1.0), "q has shape"),
        (lambda x: functional.attention_context(x[None], x[None]), "probs has shape"),
    ],
)
def test_bad_shapes_are_named(device, call, named):
    with pytest.raises(ValueError, match=named):
        call(torch.randn(2, 3, 8, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
@pytest.mark.parametrize("shape", [(1024, 8), (8, 256), (16, 2048), (768, 768), (3072, 768)])
def test_a_weights_gradient_counts_the_last_tokens(shape, dtype):
    """cuBLAS, left to itself, loses the last few terms of some long sums that it splits."""
    counts = [64 * tiles + extra for tiles in range(16, 400) for extra in (1, 3, 11)]
    weight = torch.zeros(shape, device="cuda", dtype=dtype, requires_grad=True)
    x, grad = (torch.ones(max(counts), n, device="cuda", dtype=torch.bfloat16) for n in shape[::-1])
    grad[:-1] = 0
    found = []
    for count in counts:
        with torch.autocast("cuda", torch.bfloat16):
            output = functional.linear(x[-count:], weight)
        found.append((torch.autograd.grad(output, weight, grad[-count:])[0] == 1).all())
    assert [n for n, ok in zip(counts, torch.stack(found).tolist(), strict=True) if not ok] == []
