"""A `torch.nn` decoder layer's description is that layer: in float64, with no GPU."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn

from support.accuracy import differentiate, stock_training_path
from support.layers import causal_mask, stock_decoder_layer
from tileformer._blocks.reference import Reference
from tileformer._dispatch.reading import read
from tileformer._modules.reader import describe
from tileformer._ops.masks import Masks, Memory

SITES = [
    *(("self_attn", "dropout"), ("dropout1", "p")),
    *(("multihead_attn", "dropout"), ("dropout2", "p")),
    *(("dropout", "p"), ("dropout3", "p")),
]


def small_layer(**options):
    layer = stock_decoder_layer("cpu", torch.float64, 8, 2, 12, **options)
    layer.norm2.eps, layer.norm3.eps = 0.01, 0.1
    return layer


def assert_described(layer, causal=False):
    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    first = layer.self_attn.batch_first
    x, memory = (leaf(3, length, 8) if first else leaf(length, 3, 8) for length in (4, 6))
    leaves = {"tgt": x, "memory": memory, **dict(layer.named_parameters())}
    if causal:
        given = causal_mask(4, 4, "cpu"), causal_mask(4, 6, "cpu")
        own = other = Masks(causal=True)
    else:
        given = leaf(4, 4), leaf(4, 6), leaf(3, 4), leaf(3, 6)
        own, other = (Masks(given[2 + i][:, None, None], given[i][None, None]) for i in range(2))
        leaves |= {f"mask {i}": mask for i, mask in enumerate(given)}
    description = read(layer, describe)[0].description
    described = Reference(description, leaves, own, memory=Memory(memory, other))(x)
    with stock_training_path():
        expected = differentiate(layer(x, memory, *given), leaves)
    torch.testing.assert_close(differentiate(described, leaves), expected, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize("activation", ["relu", "gelu", nn.GELU("tanh"), nn.SiLU()], ids=str)
def test_every_kind_of_layer(activation):
    for flags in itertools.product((False, True), repeat=3):
        options = dict(zip(("norm_first", "batch_first", "bias"), flags, strict=True))
        layer = small_layer(activation=activation, **options)
        assert_described(layer)
        assert_described(layer, causal=True)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("name", "rate"), SITES)
def test_each_dropout_has_its_own_rate_and_mode(name, rate, norm_first):
    """A rate of 1 shows where it acts."""
    layer = small_layer(norm_first=norm_first)
    child = getattr(layer, name)
    with mock.patch.object(child, rate, 1.0):
        for training in (True, False):
            layer.train(not training), child.train(training)
            assert read(layer, describe)[0].drops == training
            assert_described(layer)


def test_one_attention_may_lack_its_biases():
    layer = small_layer()
    layer.multihead_attn = nn.MultiheadAttention(8, 2, bias=False, batch_first=True).double()
    assert_described(layer)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kdim": 4, "vdim": 4}, "multihead_attn has kdim"),
        ({"add_zero_attn": True}, "multihead_attn has kdim"),
        ({"batch_first": False}, "multihead_attn has another width or layout"),
        ({"num_heads": 4}, "its two attentions have different numbers of heads"),
    ],
)
def test_cross_attention_that_a_description_cannot_hold(options, reason):
    layer = small_layer()
    options = {"num_heads": 2, "batch_first": True, **options}
    layer.multihead_attn = nn.MultiheadAttention(8, **options)
    assert read(layer, describe)[0].startswith(reason)


def test_a_hook_on_any_child_that_is_called_is_a_reason():
    layer = small_layer(activation=nn.GELU())
    for name, child in layer.named_children():
        with child.register_forward_hook(lambda *_: None):
            assert name in read(layer, describe)[0]
    assert_described(layer)
