"""The decoder's classes as modules: construction, state, hooks, patches and bad input."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from torch import nn

import tileformer
from support.layers import (
    causal_mask,
    converted,
    padding_mask,
    randomised,
    run_module,
    stock_decoder_layer,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
BUILDERS = {
    "TransformerDecoderLayer": lambda home, **own: home.TransformerDecoderLayer(16, 2, 24, **own),
    "TransformerDecoder": lambda home, **own: home.TransformerDecoder(
        home.TransformerDecoderLayer(16, 2, 24, bias=False), 2, home.LayerNorm(16), **own
    ),
    "Transformer": lambda home, **own: home.Transformer(16, 2, 1, 2, 24, **own),
}
each_class = pytest.mark.parametrize("name", BUILDERS)


def inputs_of(device, width=64):
    return torch.randn(3, 5, width, device=device), torch.randn(3, 7, width, device=device)


def options_of(model):
    layers = (m for m in model.modules() if hasattr(m, "linear1"))
    return {(layer.skip_padding, layer.save_memory) for layer in layers}


def classes_of(model):
    return [type(module) for module in model.modules()]


@each_class
def test_the_arguments_are_stocks(name):
    def parameters(home, method):
        found = inspect.signature(getattr(getattr(home, name), method)).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is not p.KEYWORD_ONLY]

    assert issubclass(getattr(tileformer, name), getattr(nn, name))
    for method in ("__init__", "forward"):
        assert parameters(tileformer, method) == parameters(nn, method)


@each_class
def test_a_seed_gives_stocks_weights_and_convert_gives_the_same_classes(name):
    models, states = [], []
    for home in (nn, tileformer):
        torch.manual_seed(3)
        models.append(BUILDERS[name](home))
        states.append(torch.get_rng_state())
    stock, ours = models
    assert torch.equal(*states) and [*ours.state_dict()] == [*stock.state_dict()]
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert classes_of(converted(stock)) == classes_of(ours)
    assert options_of(ours) == {(False, False)}


@each_class
def test_copies_keep_the_options_and_revert_leaves_no_trace(name):
    ours = BUILDERS[name](tileformer, skip_padding=True, save_memory=True).eval()
    x = torch.randn(5, 3, 16)
    expected = ours(x, x)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert options_of(twin) == {(True, True)} and torch.equal(twin(x, x), expected)
    assert type(ours).__module__ == "tileformer"
    assert copy.deepcopy(ours).to("meta")(x.to("meta"), x.to("meta")).shape == x.shape
    assert b"tileformer" not in pickle.dumps(tileformer.revert(ours))
    assert [vars(m).keys() for m in ours.modules()] == [
        vars(m).keys() for m in BUILDERS[name](nn).modules()
    ]


def test_a_copy_has_the_activation_that_stocks_copy_has(device):
    """Stock's `__setstate__` puts ReLU in front of an activation that is a module."""
    stock = nn.TransformerDecoder(stock_decoder_layer(device, activation=nn.SiLU()), 1)
    inputs = inputs_of(device)
    torch.testing.assert_close(converted(stock)(*inputs), stock(*inputs), **CLOSE)


class Doubling(nn.Module):
    def forward(self, x, *others, **masks):
        return 2 * x


def test_custom_stacks_are_left_alone_unless_an_option_is_asked_for():
    decoder, (x, _) = nn.TransformerDecoder(stock_decoder_layer("cpu"), 1), inputs_of("cpu")
    parts = {"custom_encoder": Doubling(), "custom_decoder": decoder, "batch_first": True}
    model = tileformer.Transformer(64, 4, **parts)
    assert model.decoder is decoder and type(decoder) is nn.TransformerDecoder
    expected = decoder(x, 2 * x)
    assert torch.equal(model(x, x), expected)
    with pytest.warns(UserWarning, match=r"cannot honour save_memory in Doubling \(1\)") as caught:
        model = tileformer.Transformer(64, 4, **parts, save_memory=True)
    assert [warning.filename for warning in caught] == [__file__]
    assert type(decoder) is tileformer.TransformerDecoder and options_of(model) == {(False, True)}
    function = tileformer.Transformer(64, 4, 1, 1, 8, custom_decoder=lambda tgt, *_, **__: tgt)
    assert function(x, x) is x


def test_a_transformer_that_skips_padding_asks_for_the_memorys_mask():
    model, x = BUILDERS["Transformer"](tileformer, skip_padding=True), torch.randn(5, 3, 16)
    padding = padding_mask([5, 2, 3], 5, "cpu")
    with pytest.warns(UserWarning, match="memory_key_padding_mask"):
        model(x, x, src_key_padding_mask=padding)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(x, x, src_key_padding_mask=padding, memory_key_padding_mask=padding)


def summary(value):
    if isinstance(value, tuple | dict):
        return [summary(item) for item in (value.items() if isinstance(value, dict) else value)]
    return (value.shape, value.dtype) if torch.is_tensor(value) else value


@pytest.mark.parametrize("training", [False, True])
def test_hooks_fire_in_stocks_order_with_stocks_arguments(device, training):
    stock = randomised(nn.TransformerDecoder(stock_decoder_layer(device), 2)).train(training)
    inputs, logs, outputs = inputs_of(device), [], []
    masks = {
        "tgt_mask": causal_mask(5, 5, device),
        "memory_key_padding_mask": padding_mask([7, 2, 4], 7, device),
    }
    for model in (converted(stock), stock):
        logs.append([])
        for name, module in model.layers[1].named_modules():
            module.register_forward_pre_hook(
                lambda _, *given, name=name: logs[-1].append((name, summary(given))),
                with_kwargs=True,
            )
        model.layers[1].dropout2.register_forward_hook(lambda _, __, output: 2 * output)
        outputs.append(model(*inputs, **masks))
    assert logs[0] == logs[1] and ["tgt_is_causal", True] in logs[0][0][1][1]
    torch.testing.assert_close(*outputs, **CLOSE)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(("TransformerDecoderLayer", m) for m in ("_sa_block", "_mha_block", "_ff_block")),
        *((name, "forward") for name in BUILDERS),
    ],
)
def test_a_later_patch_of_stocks_class_is_called(device, lenient, monkeypatch, name, method):
    stock = randomised(nn.Transformer(64, 4, 1, 1, 32, 0.0, batch_first=True, device=device))
    ours, inputs, cls = converted(stock), inputs_of(device), getattr(nn, name)
    before, original = ours(*inputs), getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda *args, **kwargs: original(*args, **kwargs).flip(-1))
    after = ours(*inputs)
    assert not torch.allclose(after, before, atol=0.01)
    torch.testing.assert_close(after, stock(*inputs), **CLOSE)


def test_a_block_of_ones_own_may_take_no_memory(device):
    class WithoutMemory(tileformer.TransformerDecoderLayer):
        def _mha_block(self, x, *unused):
            return torch.zeros_like(x)

    layer = WithoutMemory(64, 4, 32, 0.0, batch_first=True, device=device, skip_padding=True)
    del layer.multihead_attn
    stack, (x, _) = tileformer.TransformerDecoder(layer, 1), inputs_of(device)
    padding = padding_mask([5, 2, 3], 5, device)
    expected = nn.TransformerDecoderLayer.forward(layer, x, None, tgt_key_padding_mask=padding)
    output = stack(x, None, tgt_key_padding_mask=padding)
    torch.testing.assert_close(output, expected.masked_fill(padding[..., None], 0.0), **CLOSE)


def test_a_narrower_memory_goes_to_the_children(device):
    stock, (x, memory) = stock_decoder_layer(device), inputs_of(device)
    options = {"kdim": 8, "vdim": 8, "batch_first": True, "device": device}
    stock.multihead_attn = nn.MultiheadAttention(64, 4, **options)
    ours, memory = converted(stock), memory[..., :8]
    results = (run_module(layer, x, memory) for layer in (ours, stock))
    torch.testing.assert_close(*results, **CLOSE)
    rows = {row.name: row for row in tileformer.explain(ours, x, memory)}
    if device == "cuda":
        assert (rows[""].path, rows["multihead_attn"].path) == ("composed", "kernels")
        assert rows[""].reason.startswith("multihead_attn has kdim")


def test_the_hints_alone_reach_foreign_attention(device):
    layer, inputs = converted(stock_decoder_layer(device)), inputs_of(device)
    arguments = {
        "tgt_is_causal": True,
        "memory_is_causal": True,
        "memory_key_padding_mask": padding_mask([7, 2, 4], 7, device),
    }
    expected = layer(*inputs, **arguments)
    for attention in (layer.self_attn, layer.multihead_attn):
        tileformer.revert(attention).register_forward_hook(lambda *_: None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*mismatched")
        torch.testing.assert_close(layer(*inputs, **arguments), expected, **CLOSE)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error"),
    [
        ("tgt", (3, 5, 32), torch.float32, AssertionError),
        ("memory", (3, 7, 32), torch.float32, RuntimeError),
        ("memory", (1, 7, 64), torch.float32, RuntimeError),
        ("memory", (7, 64), torch.float32, AssertionError),
        ("tgt_mask", (5, 7), torch.bool, RuntimeError),
        ("memory_mask", (7, 5), torch.bool, RuntimeError),
        ("memory_mask", (5, 7), torch.int64, AssertionError),
        ("tgt_key_padding_mask", (3, 7), torch.bool, AssertionError),
        ("tgt_key_padding_mask", (3, 5), torch.uint8, AssertionError),
        ("memory_key_padding_mask", (1, 7), torch.bool, AssertionError),
        ("memory_key_padding_mask", (3, 7), torch.int64, AssertionError),
    ],
)
def test_bad_input_raises_as_in_stock(device, name, shape, dtype, error, skip_padding):
    stock = stock_decoder_layer(device)
    arguments = dict(zip(("tgt", "memory"), inputs_of(device), strict=True))
    arguments[name] = torch.zeros(shape, dtype=dtype, device=device)
    with pytest.raises(error):
        stock(**arguments)
    with pytest.raises(error, match=name if dtype in (torch.bool, torch.float32) else "_mask"):
        tileformer.convert(stock, skip_padding=skip_padding)(**arguments)


def test_bool_with_float_has_stocks_warning(device):
    stack = tileformer.TransformerDecoder(converted(stock_decoder_layer(device)), 1)
    mask, padding = torch.zeros(5, 5, device=device), padding_mask([5, 2, 3], 5, device)
    with pytest.warns(UserWarning, match="mismatched key_padding_mask and attn_mask") as caught:
        stack(*inputs_of(device), mask, tgt_key_padding_mask=padding)
    assert len(caught) == 1


def test_strict_explain_and_compare():
    model = BUILDERS["Transformer"](tileformer, skip_padding=True)
    source, target = torch.randn(7, 3, 16), torch.randn(5, 3, 16)
    with tileformer.strict(), pytest.raises(RuntimeError, match="on cpu"):
        model.decoder(target, source)
    model.forward = model.forward  # as a wrapper on the instance leaves it
    rows = {row.name: row.module for row in tileformer.explain(model, source, target)}
    assert rows["decoder.layers.1"] == "TransformerDecoderLayer"
    assert not {"", "decoder"} & rows.keys()
    padding = padding_mask([5, 2, 3], 5, "cpu")
    result = tileformer.compare(model.decoder, target, source, tgt_key_padding_mask=padding)
    assert result.output_difference < 1e-5 and result.gradient_difference < 1e-4
    assert "padded positions were left out" in str(result)
