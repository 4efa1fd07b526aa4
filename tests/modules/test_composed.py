"""Hooks, and replaced or patched children: the layer must call them as stock does."""

import functools
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.nn.utils import parametrizations, prune

import tileformer
from support.accuracy import stock_training_path
from support.layers import check_module, converted, padding_mask, run_module, stock_layer

CHILDREN = ["self_attn", "linear1", "dropout", "linear2", "norm1", "norm2", "dropout1", "dropout2"]


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    @property
    def weight(self):
        return self.base.weight

    def forward(self, x):
        return self.base(x) * 0.5


def halve(module, arguments, output):
    return (0.5 * output[0], output[1]) if isinstance(output, tuple) else 0.5 * output


class Halved(nn.Module):
    def forward(self, weight):
        return 0.5 * weight


def parametrize(module, name):
    nn.utils.parametrize.register_parametrization(module, name, Halved())


CHANGES = {
    **{
        f"hook on {name}": lambda layer, name=name: getattr(layer, name).register_forward_hook(
            halve
        )
        for name in CHILDREN
    },
    "pre-hook": lambda layer: layer.norm2.register_forward_pre_hook(lambda _, x: (x[0].sin(),)),
    "backward hook": lambda layer: layer.linear2.register_full_backward_hook(
        lambda _, grads, __: (2 * grads[0],)
    ),
    "adapter": lambda layer: setattr(layer, "linear1", Adapter(layer.linear1)),
    "another norm": lambda layer: setattr(layer, "norm1", nn.RMSNorm(64, 1e-5, False)),
    "patched forward": lambda layer: setattr(layer.dropout, "forward", torch.sin),
    "patched block": lambda layer: setattr(layer, "_ff_block", _own_block(layer)),
    "unknown activation": lambda layer: setattr(layer, "activation", torch.tanh),
    "parametrized linear": lambda layer: parametrize(layer.linear1, "weight"),
    "parametrized out_proj": lambda layer: parametrize(layer.self_attn.out_proj, "weight"),
    "zero attention": lambda layer: setattr(layer.self_attn, "add_zero_attn", True),
}


def _own_block(layer):
    def block(self, x):
        return self.linear2(self.linear1(x).cos())

    return block.__get__(layer)


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("training", [False, True])
def test_a_change_after_the_first_call_takes_effect(device, change, training):
    stock = stock_layer(device, norm_first=training).train(training)
    ours, x = converted(stock), torch.randn(2, 30, 64, device=device)
    ours(x)
    change(stock), change(ours)
    check_module(stock, x, ours=ours, src_key_padding_mask=padding_mask([30, 4], 30, device))
    assert tileformer.explain(ours, x)[0].path == ("composed" if device == "cuda" else "stock")


@pytest.mark.gpu
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_composed_under_autocast(dtype, norm_first):
    stock = stock_layer("cuda", norm_first=norm_first)
    stock.linear1.register_forward_hook(halve)
    check_module(stock, torch.randn(2, 90, 64, device="cuda").to(dtype), autocast=torch.bfloat16)


def test_global_hooks_see_stocks_calls(device):
    stock, x = stock_layer(device), torch.randn(2, 9, 64, device=device)
    padding = padding_mask([9, 4], 9, device)

    def calls_of(layer):
        calls, names = [], {child: name for name, child in layer.named_modules()}

        def record(module, arguments, keywords, _):
            described = {k: v.dtype if torch.is_tensor(v) else v for k, v in keywords.items()}
            calls.append((names[module], [a.shape for a in arguments], described))

        with module_globals.register_module_forward_hook(record, with_kwargs=True):
            layer(x, src_key_padding_mask=padding)
        module_globals._global_forward_hooks_with_kwargs.clear()
        return calls

    assert calls_of(converted(stock)) == calls_of(stock)


def test_out_proj_hooks_stay_silent(device):
    layer, x = converted(stock_layer(device)), torch.randn(2, 9, 64, device=device)
    expected = layer(x)
    layer.self_attn.out_proj.register_forward_hook(halve)
    assert torch.equal(layer(x), expected)


def test_subclass_blocks_and_class_patches_are_called(device, monkeypatch):
    class WithoutAttention(tileformer.TransformerEncoderLayer):
        def _sa_block(self, x, *masks, is_causal=False):
            return torch.zeros_like(x)

    layer = WithoutAttention(16, 2, dropout=0.0, norm_first=True, device=device)
    x = torch.randn(5, 2, 16, device=device)
    assert torch.equal(layer(x), x + layer._ff_block(layer.norm2(x)))
    plain = converted(stock_layer(device, width=16, norm_first=True))
    monkeypatch.setattr(nn.Dropout, "forward", lambda self, x: torch.zeros_like(x))
    assert torch.equal(plain(x), x)


def test_pruning_and_spectral_norm(device):
    stock, x = stock_layer(device), torch.randn(2, 9, 64, device=device)
    ours = converted(stock)
    for layer in (stock, ours):
        torch.manual_seed(1)
        prune.l1_unstructured(layer.linear1, "weight", 0.5)
        parametrizations.spectral_norm(layer.linear2)
    with stock_training_path():
        expected = run_module(stock, x)
    torch.testing.assert_close(run_module(ours, x), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_is_causal_reaches_a_foreign_attention_module(device):
    layer, x = converted(stock_layer(device)), torch.randn(2, 9, 64, device=device)
    expected = layer(x, is_causal=True)
    layer.self_attn.__class__ = type("Foreign", (nn.MultiheadAttention,), {})
    torch.testing.assert_close(layer(x, is_causal=True), expected)


@pytest.mark.parametrize("patched", ["TransformerEncoderLayer", "MultiheadAttention", "LayerNorm"])
def test_convert_keeps_a_patch_of_a_stock_class(monkeypatch, patched):
    cls = getattr(nn, patched)
    forward = cls.forward
    doubled = functools.wraps(forward)(lambda self, x, *a, **k: forward(self, 2 * x, *a, **k))
    monkeypatch.setattr(cls, "forward", doubled)
    stock, x = stock_layer("cpu"), torch.randn(2, 5, 64)
    torch.testing.assert_close(converted(stock)(x), stock(x))


def test_a_patch_from_before_the_import_stops_fusion():
    program = """if True:
        from torch import nn
        nn.Linear.forward = lambda self, x: x @ self.weight.T
        import tileformer
        print(tileformer._modules.reader.describe(tileformer.TransformerEncoderLayer(8, 2)))"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == "linear1 has a patched forward"
