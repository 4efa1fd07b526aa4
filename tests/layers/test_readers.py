"""Each family's description is its stock layer: in float64, gradients included, with no GPU."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import differentiate, stock_training_path
from support.huggingface import build, transformers
from support.layers import our_layer, stock_layer
from tileformer._blocks.reference import Reference
from tileformer._dispatch.reading import read
from tileformer._modules.reader import describe
from tileformer._ops.masks import Masks

FAMILIES = ["Bert", "Roberta", "DistilBert", "ViT"]


def assert_described(layer, reader, call, masks):
    x = torch.randn(5, 5, 64, dtype=torch.float64, requires_grad=True)
    leaves = {"input": x, **dict(layer.named_parameters())}
    reference = Reference(read(layer, reader)[0].description, leaves, masks)
    with stock_training_path():
        expected = differentiate(call(x), leaves)
    torch.testing.assert_close(
        differentiate(reference(x), leaves), expected, atol=1e-11, rtol=1e-11
    )


def each_dropout_in_turn(layer):
    """A rate of 1 shows where it acts."""
    rates = {nn.Dropout: "p", nn.MultiheadAttention: "dropout"}
    yield
    for module in layer.modules():
        name = (
            "attention_dropout" if hasattr(module, "attention_dropout") else rates.get(type(module))
        )
        if name:
            with mock.patch.object(module, name, 1.0):
                yield


@pytest.mark.parametrize("activation", ["relu", "gelu", nn.GELU("tanh"), nn.SiLU()], ids=str)
def test_torch_nn(activation):
    bias = torch.randn(1, 1, 5, 5, dtype=torch.float64)
    for flags in itertools.product((False, True), repeat=3):
        options = dict(zip(("norm_first", "batch_first", "bias"), flags, strict=True))
        layer = stock_layer("cpu", torch.float64, activation=activation, **options)
        layer.norm2.eps = 0.01
        for _ in each_dropout_in_turn(layer):
            assert_described(
                layer, describe, lambda x, f=layer: f(x, bias[0, 0]), Masks(None, bias)
            )


def first_layer(family, **options):
    model = tileformer.convert(build(family, "cpu", **options).double())
    return next(module for module in model.modules() if hasattr(module, "family"))


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers(family):
    ours, keeps = first_layer(family), torch.rand(5, 1, 5, 5) < 0.8
    stock = tileformer.revert(copy.deepcopy(ours))
    for _ in each_dropout_in_turn(stock):
        masks = Masks(None, keeps, true_keeps=True)
        assert_described(stock, ours.family.describe, lambda x: stock(x, keeps), masks)


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_feed_forward_block_by_itself(family):
    ours = first_layer(family)
    stock = tileformer.revert(copy.deepcopy(ours))
    stock.attention = nn.Identity()
    for _ in each_dropout_in_turn(stock):
        assert_described(
            stock, ours.family.describe_feed_forward, stock.feed_forward_chunk, Masks()
        )


def test_a_models_layers_share_one_reading():
    first, second = tileformer.convert(build("Bert", "cpu")).encoder.layer
    assert read(first, first.family.describe)[0] is read(second, first.family.describe)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_probe_agrees_and_draws_nothing(family):
    from tileformer._conversion.huggingface.probe import disagreement

    layer, state = first_layer(family), torch.get_rng_state()
    disagreement.cache_clear()
    with torch.autocast("cpu"), torch.inference_mode(), tileformer.strict():
        assert layer._why_called({}) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("change", ["no residual", "no dropout", "an error"])
def test_the_probe_notices_a_release_that_computes_otherwise(change, request):
    from tileformer._conversion.huggingface.probe import disagreement

    def forward(self, hidden_states, input_tensor):
        if change == "an error":
            raise KeyError(change)
        y = self.dense(hidden_states)
        return self.LayerNorm(y + input_tensor if change == "no dropout" else self.dropout(y))

    layer, output = first_layer("Bert"), transformers.models.bert.modeling_bert.BertOutput
    disagreement.cache_clear()
    request.addfinalizer(disagreement.cache_clear)
    with (
        mock.patch.object(output, "forward", forward),
        mock.patch.dict(layer.family._children["output"], {output: forward}),
    ):
        assert "probe" in layer._why_called({})


CHANGES = {
    "a rate": lambda layer: setattr(layer.dropout, "p", 0.5),
    "a child's mode": lambda layer: layer.dropout1.eval(),
    "eps": lambda layer: setattr(layer.norm1, "eps", 0.5),
    "a flag": lambda layer: setattr(layer, "norm_first", True),
    "heads": lambda layer: setattr(layer.self_attn, "num_heads", 2),
    "the activation": lambda layer: setattr(layer, "activation", torch.relu),
    "no bias": lambda layer: setattr(layer.linear1, "bias", None),
    "a hook": lambda layer: layer.norm2.register_forward_hook(lambda *_: None),
    "a backward hook": lambda layer: layer.linear1.register_full_backward_hook(lambda *_: None),
    "a child": lambda layer: setattr(layer, "norm1", nn.Identity()),
    "a forward": lambda layer: setattr(layer.linear2, "forward", lambda x: x),
    "a subclass of Tensor": lambda layer: setattr(layer.norm1, "bias", nn.UninitializedParameter()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_read_on_the_next_call(change):
    layer = our_layer("cpu", dropout=0.25)
    before = [read(layer, describe)[0] for _ in range(2)]
    assert before[0] is before[1]
    change(layer)
    assert read(layer, describe)[0] != before[0]


def test_so_is_a_patched_class_and_its_end():
    layer = our_layer("cpu")
    before = read(layer, describe)[0]
    with mock.patch.object(nn.Linear, "forward", lambda self, x: x):
        assert read(layer, describe)[0] == "linear1 has a patched forward"
    assert read(layer, describe)[0] == before


@pytest.mark.parametrize("held_as", ["parameter", "buffer", "attribute"])
def test_the_tensors_are_always_the_present_ones(held_as):
    layer = our_layer("cpu")
    for _ in range(3):
        del layer.linear2.weight
        weight = torch.randn(64, 104)
        if held_as == "buffer":
            layer.linear2.register_buffer("weight", weight)
        else:
            layer.linear2.weight = nn.Parameter(weight) if held_as == "parameter" else weight
        assert any(tensor is layer.linear2.weight for tensor in read(layer, describe)[1])


@pytest.mark.parametrize("family", ["torch", "Bert"])
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_graph_reads_a_changed_rate(family, dynamic):
    layer = (
        our_layer("cpu", dropout=0.25) if family == "torch" else first_layer(family, dropout=0.25)
    )
    reader = describe if family == "torch" else layer.family.describe
    torch.compiler.reset()

    @torch.compile(backend="eager", fullgraph=True, dynamic=dynamic)
    def text(layer, x):
        return x + 1, read(layer, reader)[0].text

    for rate in (0.25, 0.5, 0.125):
        next(m for m in layer.modules() if isinstance(m, nn.Dropout)).p = rate
        assert text(layer, torch.ones(3))[1] == read(layer, reader)[0].text
