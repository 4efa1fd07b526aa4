"""Layers inside stock's stack, and tileformer's own stack."""

import copy

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import stock_training_path
from support.layers import check_module, converted, padding_mask, randomised, stock_layer

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture
def stock(device):
    norm = nn.LayerNorm(64, device=device)
    return randomised(nn.TransformerEncoder(stock_layer(device), 2, norm))


@pytest.fixture(params=["stock's stack", "our stack"])
def ours(request, stock):
    if request.param == "our stack":
        return converted(stock)
    stack = copy.deepcopy(stock)
    tileformer.convert(stack.layers)
    return stack


@pytest.fixture
def x(device):
    return torch.randn(3, 20, 64, device=device)


def computed_everywhere(stock, x, padding, **arguments):
    with stock_training_path():
        return stock(x, src_key_padding_mask=padding, **arguments)


def test_training(stock, ours, x):
    mask = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(1)
    padding = padding_mask([20, 7, 1], 20, x.device)
    check_module(stock, x, ours=ours, mask=mask)
    check_module(stock, x, ours=ours, mask=mask, src_key_padding_mask=padding)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("is_causal", [None, True])
@torch.no_grad()
def test_inference_gives_zeros_at_right_padding(stock, ours, x, is_causal, hooked):
    if hooked:
        ours.layers[0].linear1.register_forward_hook(lambda *_: None)
    padding = padding_mask([17, 7, 1], 20, x.device)
    mask = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(1) if is_causal else None
    expected = computed_everywhere(stock.eval(), x, padding, mask=mask)
    expected[padding] = stock.norm.bias
    output = ours.eval()(x, src_key_padding_mask=padding, is_causal=is_causal)
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("case", ["left padding", "finite", "gradients", "disabled"])
def test_otherwise_padded_positions_are_computed(stock, x, case):
    ours, padding = converted(stock).eval(), padding_mask([17, 7, 1], 20, x.device)
    if case == "left padding":
        padding = padding.flip(1)
    if case == "finite":
        padding = -2.0 * padding
    ours.use_nested_tensor = case != "disabled"
    with torch.set_grad_enabled(case == "gradients"):
        output = ours(x, src_key_padding_mask=padding)
    torch.testing.assert_close(output, computed_everywhere(stock, x, padding), atol=2e-5, rtol=0)


@torch.no_grad()
def test_a_batch_of_nothing_but_padding(stock, x):
    output = converted(stock).eval()(x, src_key_padding_mask=padding_mask([0] * 3, 20, x.device))
    assert torch.equal(output, stock.norm.bias.expand_as(x))
