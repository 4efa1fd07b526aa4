"""Checking a converted model of transformers against its stock twin, with every layer fused."""

import contextlib
import copy
import functools
import pickle
import re
import warnings
from unittest import mock

import torch
from torch import nn

import tileformer
from tileformer._blocks.call import Layers
from tileformer._conversion.probe import StaysFloat64
from tileformer._diagnostics.explain import recorded_choices

from .accuracy import (
    assert_accurate_on_average,
    assert_accurate_over_draws,
    differentiate,
    stock_training_path,
)
from .huggingface import build, fused_layers, transformers, with_key_biases_joined
from .layers import with_unlike_tokens


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


def twins(family, device, task="Model", *, lean=False, **options):
    stock = build(family, device, task, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tileformer")
        return stock, tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)


@contextlib.contextmanager
def kernel_calls():
    """Each call's layers, tokens and sequences."""
    calls, results = [], Layers.results

    def record(layers, tokens, sequences, returns_keys):
        calls.append((layers, tokens, sequences))
        return results(layers, tokens, sequences, returns_keys)

    with mock.patch.object(Layers, "results", record):
        yield calls


def choices_of(model, call):
    """What `call` returns, and the layers' slowest choices."""
    with recorded_choices() as choices:
        result = call()
    return result, [choices[id(layer)] for layer in fused_layers(model)]


def fused(model, call):
    result, choices = choices_of(model, call)
    assert {choice.path for choice in choices} == {"fused"}, choices
    return result


def cache_of(output):
    return next((v for v in output.values() if isinstance(v, transformers.Cache)), None)


def held(cache):
    """The keys and values, as [batch, tokens, heads, size]: the target's, and then any memory's."""
    is_double = isinstance(cache, transformers.EncoderDecoderCache)
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if is_double else (cache,)
    return [
        [x.transpose(1, 2) for layer in part.layers for x in (layer.keys, layer.values)]
        for part in parts
    ]


def real(x, mask):
    if mask is None:
        return x
    return x * mask[:, :: mask.size(1) // x.size(1)].view(*x.shape[:2], *[1] * (x.dim() - 2))


def run(model, inputs, autocast=None):
    """The real tokens' states, keys and values, and the gradients that all those give."""
    dtype = next(model.parameters()).dtype
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = model(**inputs)
    source = inputs.get("attention_mask")
    masks = inputs.get("decoder_attention_mask", source), source
    outputs = [real(output.last_hidden_state, masks[0])]
    if (cache := cache_of(output)) is not None:
        for part, mask in zip(held(cache), masks, strict=False):  # a window keeps the last ones
            outputs += [real(x, mask if mask is None else mask[:, -x.size(1) :]) for x in part]
    layers = {f"layer {i}": layer for i, layer in enumerate(_layers(model))}
    leaves = dict(nn.ModuleDict(layers).named_parameters())
    leaves |= {n: p for n, p in model.named_parameters() if _is_also_ours(n)}
    return with_key_biases_joined(differentiate(tuple(outputs), leaves))


def _is_also_ours(name):
    return re.search(r"relative_attention_bias|^(final_|\w+\.final_layer_)?norm\.weight", name)


def _layers(model):
    names = ("layer", "layers", "h")
    return [m for name, m in model.named_modules() if f"..{name}".split(".")[-2] in names]


def widely(model, call):
    """`call` on a float64 copy, in which no norm or rotation goes by way of float32."""

    def stays_float64(function, *args):
        with StaysFloat64():
            return function(*args)

    wide = copy.deepcopy(model).double()
    if any(hasattr(module, "rotary_emb") for module in wide.modules()):
        return stays_float64(call, wide)
    for module in wide.modules():  # and no more of T5, since float32 decides its buckets
        if type(module).__name__ == "T5LayerNorm":
            module.forward = functools.partial(stays_float64, module.forward)
    return call(wide)


@torch.no_grad()
def redrawn(model):
    """T5's scores have no scale but its queries'."""
    for module in with_unlike_tokens(model).modules():
        if type(module).__name__ == "T5Attention":
            for parameter in module.q.parameters():
                parameter *= module.key_value_proj_dim**-0.5
    return model


def check(stock, ours, inputs, *, keeps_weights=False):
    """On a GPU each draw has new weights; or if it `keeps_weights`, new noise in the input."""
    if ours.device.type != "cuda":
        assert_close(fused(ours, lambda: run(ours, inputs)), run(stock, inputs))
        return

    def draw(autocast):
        given = {name: _noisy(x) for name, x in inputs.items()} if keeps_weights else inputs
        if not keeps_weights:
            ours.load_state_dict(redrawn(stock).state_dict())
        results = fused(ours, lambda: run(ours, given, autocast))
        with stock_training_path():
            peer, exact = run(stock, given, autocast), widely(stock, lambda m: run(m, given))
        return results, peer, exact, exact

    for autocast in (None, torch.bfloat16):
        again = functools.partial(draw, autocast)
        if keeps_weights:
            count = 16 if any(x.is_floating_point() for x in inputs.values()) else 1
            assert_accurate_on_average((again() for _ in range(count)), autocast or torch.float32)
        else:
            assert_accurate_over_draws(again(), again, autocast or torch.float32)


def _noisy(x):
    return x + 0.01 * torch.randn_like(x) if x.is_floating_point() else x


def check_saving(stock, ours, folder):
    """`ours` skips padding. It saves stock's files, pickles, and reverts to stock's modules."""
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(folder / name)
    for file in (folder / "stock").iterdir():
        assert (folder / "ours" / file.name).read_bytes() == file.read_bytes()
    twin = pickle.loads(pickle.dumps(ours))
    assert repr(twin) == repr(stock) and all(layer.skip_padding for layer in fused_layers(twin))
    for reverted, module in zip(tileformer.revert(twin).modules(), stock.modules(), strict=True):
        assert type(reverted) is type(module) and vars(reverted).keys() == vars(module).keys()
        if hasattr(module, "config"):
            assert reverted.config._attn_implementation == module.config._attn_implementation


def gradients_without_and_with_checkpointing(ours, inputs, reentrant):
    gradients = []
    for _ in range(2):
        torch.manual_seed(1)
        ours.zero_grad()
        fused(ours, lambda: ours(**inputs)[0].sin().sum().backward())
        gradients.append({name: parameter.grad for name, parameter in ours.named_parameters()})
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return gradients


def noting_backend(graphs):
    """For torch.compile. It adds each graph's text to `graphs`."""

    def backend(graph, example):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    return backend
