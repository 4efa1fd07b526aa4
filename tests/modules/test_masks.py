"""The layer's masks, on the stock path and on the kernels."""

import warnings

import pytest
import torch

import tileformer
from support.accuracy import assert_identical
from support.layers import check_module, our_layer, padding_mask, run_module, stock_layer

BATCH, LENGTH = 3, 150


@pytest.fixture(
    params=[("materialised", torch.float32), ("auto", torch.float32), ("auto", torch.bfloat16)],
    ids=["materialised", "tiled-float32", "tiled-bfloat16"],
)
def dtype(request, device):
    kind, dtype = request.param
    if device == "cpu" and kind != "materialised":
        pytest.skip("the CPU has one form of attention")
    with tileformer.use_attention(kind):
        yield dtype


@pytest.fixture
def x(device, dtype):
    return torch.randn(BATCH, LENGTH, 64, device=device).to(dtype)


def random_mask(x, *shape):
    return torch.rand(shape, device=x.device) < 0.3


def causal(x):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)


@pytest.mark.parametrize("general", [None, (LENGTH, LENGTH), (BATCH * 4, LENGTH, LENGTH)])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("floating", [False, True])
def test_every_combination(x, general, padded, floating):
    def mask(*shape):
        hidden = random_mask(x, *shape)
        bias = torch.randn(shape, device=x.device).to(x.dtype)
        return bias.masked_fill(hidden, -torch.inf) if floating else hidden

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*mismatched.*|.*tileformer.*")
        check_module(
            stock_layer(x.device, x.dtype),
            x,
            src_mask=general and mask(*general),
            src_key_padding_mask=mask(BATCH, LENGTH) if padded else None,
        )


def test_sequence_first_and_unbatched(x):
    layer = stock_layer(x.device, x.dtype, batch_first=False)
    general, padding = random_mask(x, BATCH * 4, LENGTH, LENGTH), random_mask(x, BATCH, LENGTH)
    check_module(layer, x.transpose(0, 1), src_mask=general, src_key_padding_mask=padding)
    check_module(layer, x[0], src_mask=general[:4], src_key_padding_mask=padding[0])


def test_bool_with_float32_works_and_warns(x):
    general, padding = torch.randn(LENGTH, LENGTH, device=x.device), random_mask(x, BATCH, LENGTH)
    layer = our_layer(x.device, x.dtype)
    with pytest.warns(UserWarning, match="mismatched src_key_padding_mask and src_mask") as caught:
        output = layer(x, general, padding)
    assert len(caught) == 1
    assert torch.equal(output, layer(x, general, torch.where(padding, -torch.inf, 0.0)))


@pytest.mark.parametrize(
    ("name", "shape", "mask_dtype", "error"),
    [
        ("src_mask", (1, LENGTH), torch.bool, RuntimeError),
        ("src_mask", (BATCH, LENGTH, LENGTH), torch.bool, RuntimeError),
        ("src_mask", (BATCH, 4, LENGTH, LENGTH), torch.bool, AssertionError),
        ("src_mask", (LENGTH, LENGTH), torch.int64, AssertionError),
        ("src_mask", (LENGTH, LENGTH), torch.float64, RuntimeError),
        ("src_key_padding_mask", (LENGTH, BATCH), torch.bool, AssertionError),
        ("src_key_padding_mask", (1, LENGTH), torch.bool, AssertionError),
        ("src_key_padding_mask", (BATCH, LENGTH), torch.uint8, AssertionError),
    ],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_bad_masks_are_named(device, name, shape, mask_dtype, error, is_causal):
    x, mask = torch.randn(BATCH, LENGTH, 64), torch.zeros(shape, dtype=mask_dtype)
    with pytest.raises(error, match=name):
        our_layer(device)(x.to(device), is_causal=is_causal, **{name: mask.to(device)})


def test_real_tokens_ignore_what_padding_holds(x):
    layer, padding = our_layer(x.device, x.dtype), random_mask(x, BATCH, LENGTH)
    noisy = torch.where(padding[..., None], 100 * torch.randn_like(x), x)
    assert torch.equal(layer(x, None, padding)[~padding], layer(noisy, None, padding)[~padding])


@pytest.mark.parametrize("training", [False, True])
def test_a_row_emptied_by_two_masks_gets_no_attention(x, training):
    layer = stock_layer(x.device, x.dtype).train(training)
    padding = ~padding_mask([100, 0, LENGTH], LENGTH, x.device)  # on the left
    check_module(layer, x, src_mask=causal(x), src_key_padding_mask=padding)


def test_a_row_of_the_lowest_value_stays_finite(x):
    mask = torch.zeros(LENGTH, LENGTH, device=x.device)
    mask[3] = torch.finfo(torch.float32).min
    layer = our_layer(x.device)
    results = run_module(layer, x.float(), autocast=torch.bfloat16, src_mask=mask)
    assert all(tensor.isfinite().all() for tensor in results.values())
    torch.testing.assert_close(results["output 0"], layer(x.float(), mask), atol=0.05, rtol=0)


def test_masks_get_gradients(x):
    def learned(*shape):
        return torch.randn(shape, device=x.device).to(x.dtype).requires_grad_()

    check_module(
        stock_layer(x.device, x.dtype),
        x,
        src_mask=learned(LENGTH, LENGTH),
        src_key_padding_mask=learned(BATCH, LENGTH),
    )


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("with_mask", [False, True])
def test_is_causal(x, with_mask, padded):
    padding = padding_mask([LENGTH, 70, 5], LENGTH, x.device) if padded else None
    check_module(
        stock_layer(x.device, x.dtype),
        x,
        src_mask=causal(x) if with_mask else None,
        src_key_padding_mask=padding,
        is_causal=True,
        stock_arguments={"src_mask": causal(x), "src_key_padding_mask": padding},
    )


def test_a_bool_mask_may_be_overwritten_before_backward(x, deterministic):
    layer, x = our_layer(x.device, x.dtype), x.requires_grad_()
    general, padding = random_mask(x, LENGTH, LENGTH), random_mask(x, BATCH, LENGTH)
    (expected,) = torch.autograd.grad(layer(x, general, padding), x, x)
    output = layer(x, general, padding)
    general.zero_(), padding.zero_()
    assert torch.equal(torch.autograd.grad(output, x, x)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("kind", ["auto", "materialised"])
def test_lazily_negated_masks(kind, skip_padding):
    """The imaginary part of a conjugate is a view whose memory holds the opposite sign."""
    layer = tileformer.convert(our_layer("cuda"), skip_padding=skip_padding)
    x = torch.randn(3, 70, 64, device="cuda")
    hidden = padding_mask([70, 9, 33], 70, "cuda")
    masks = {
        "src_mask": torch.randn(70, 70, device="cuda"),
        "src_key_padding_mask": torch.randn(3, 70, device="cuda").masked_fill(hidden, -torch.inf),
    }
    lazy = {name: torch.complex(mask, -mask).conj().imag for name, mask in masks.items()}
    assert all(mask.is_neg() for mask in lazy.values())
    with tileformer.use_attention(kind):
        assert_identical(run_module(layer, x, **lazy), run_module(layer, x, **masks))
