"""Construction, state, and convert."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import assert_identical
from support.layers import check_module, converted, our_layer, run_module, stock_layer

CONSTRUCTIONS = {
    "TransformerEncoderLayer": lambda lib: lib.TransformerEncoderLayer(16, 2, 24),
    "bias-free": lambda lib: lib.TransformerEncoderLayer(16, 2, bias=False, dtype=torch.float64),
    "MultiheadAttention": lambda lib: lib.MultiheadAttention(16, 2, kdim=8, add_bias_kv=True),
    "LayerNorm": lambda lib: lib.LayerNorm((3, 4)),
    "RMSNorm": lambda lib: lib.RMSNorm((3, 4)),
    "TransformerEncoder": lambda lib: lib.TransformerEncoder(
        lib.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2, lib.LayerNorm(16)
    ),
}


@pytest.mark.parametrize("build", CONSTRUCTIONS.values(), ids=CONSTRUCTIONS)
def test_same_weights_generator_and_keys(build):
    stock, stock_generator = build(nn), torch.get_rng_state()
    torch.manual_seed(0)
    ours = build(tileformer)
    assert isinstance(ours, type(stock))
    assert torch.equal(torch.get_rng_state(), stock_generator)
    assert list(ours.state_dict()) == list(stock.state_dict())
    assert_identical(ours.state_dict(), stock.state_dict())
    ours.load_state_dict(stock.state_dict(), assign=True)
    stock.load_state_dict(ours.state_dict())


@pytest.mark.parametrize("name", [name for name in CONSTRUCTIONS if hasattr(nn, name)])
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_same_arguments_and_defaults(name, method):
    def arguments(library):
        parameters = inspect.signature(getattr(getattr(library, name), method)).parameters
        return [(p.name, p.default) for p in parameters.values() if p.kind != p.KEYWORD_ONLY]

    assert arguments(tileformer) == arguments(nn)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"nhead": 3}, AssertionError),
        ({"activation": "swish"}, RuntimeError),
        ({"dropout": 2}, ValueError),
    ],
)
def test_bad_arguments_raise_as_stock(options, error):
    with pytest.raises(error):
        tileformer.TransformerEncoderLayer(**{"d_model": 16, "nhead": 2, **options})


def test_copies_work_after_a_forward(device):
    layer, x = our_layer(device), torch.randn(2, 9, 64, device=device)
    expected = layer(x)
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(file, weights_only=False)):
        assert type(twin.norm1) is tileformer.LayerNorm
        assert torch.equal(twin(x), expected)


def test_pickles_name_only_public_classes():
    assert b"tileformer._" not in pickle.dumps(CONSTRUCTIONS["TransformerEncoder"](tileformer))


def test_meta_and_skip_init():
    layer = tileformer.TransformerEncoderLayer(16, 2, device="meta")
    padding = torch.zeros(3, 5, dtype=torch.bool, device="meta")
    assert layer(torch.empty(5, 3, 16, device="meta"), None, padding).shape == (5, 3, 16)
    assert layer.to_empty(device="cpu").linear1.weight.is_cpu
    assert nn.utils.skip_init(tileformer.TransformerEncoderLayer, 16, 2).linear1.weight.is_cpu


def test_current_weights_and_options_are_used(device):
    stock = stock_layer(device)
    ours, x = converted(stock), torch.randn(9, 9, 64, device=device)
    ours(x)
    narrower = nn.Linear(64, 24, bias=False, device=device), nn.Linear(24, 64, device=device)
    for layer in (stock, ours):
        layer.self_attn.in_proj_weight.data.mul_(0.5)
        layer.norm1.bias = nn.Parameter(torch.ones(64, device=device))
        layer.linear1, layer.linear2 = copy.deepcopy(narrower)
        layer.norm_first, layer.self_attn.batch_first = True, False
        layer.activation, layer.norm1.eps = nn.GELU("tanh"), 0.3
    check_module(stock, x, ours=ours)


def test_functional_call(device):
    layer, other = our_layer(device), our_layer(device)
    x = torch.randn(2, 9, 64, device=device)
    assert torch.equal(torch.func.functional_call(layer, other.state_dict(), x), other(x))


def test_tied_parameters_and_repeated_calls_add_up(device):
    layer = stock_layer(device)
    layer.norm2.weight = layer.norm1.weight
    check_module(nn.Sequential(layer, layer), torch.randn(2, 9, 64, device=device))


def test_a_frozen_layer_saves_nothing(device):
    layer, saved = our_layer(device).requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert not layer(torch.randn(2, 9, 64, device=device)).requires_grad
    assert not saved


def test_convert_keeps_parameters_hooks_and_subclasses():
    class Custom(nn.TransformerEncoderLayer):
        pass

    model = nn.Sequential(stock_layer("cpu"), Custom(64, 2, dropout=0.0), nn.LayerNorm(64))
    parameters, calls = list(model.parameters()), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(2, 9, 64)
    expected = run_module(model, x)
    assert tileformer.convert(tileformer.convert(model)) is model
    assert type(model[0]) is tileformer.TransformerEncoderLayer
    assert type(model[1]) is Custom
    assert type(model[1].self_attn) is tileformer.MultiheadAttention
    assert type(model[2]) is tileformer.LayerNorm
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(run_module(model, x), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2
