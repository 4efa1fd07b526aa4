"""Checking a converted model of transformers against its stock twin, with every layer fused."""

import contextlib
import copy
import functools

import torch
from torch import nn

from tileformer._conversion.probe import StaysFloat64
from tileformer._diagnostics.explain import recorded_choices

from .accuracy import assert_accurate_over_draws, differentiate, stock_training_path
from .huggingface import fused_layers, transformers, with_key_biases_joined
from .layers import with_unlike_tokens


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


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
    return "relative_attention_bias" in name or name == "norm.weight"


def _layers(model):
    names = ("layer", "layers", "h")
    return [m for name, m in model.named_modules() if f"..{name}".split(".")[-2] in names]


def check(stock, ours, inputs):
    if ours.device.type != "cuda":
        assert_close(fused(ours, lambda: run(ours, inputs)), run(stock, inputs))
        return

    def draw(autocast):
        ours.load_state_dict(with_unlike_tokens(stock).state_dict())
        results = fused(ours, lambda: run(ours, inputs, autocast))
        with stock_training_path():
            peer, wide = run(stock, inputs, autocast), copy.deepcopy(stock).double()
            with StaysFloat64() if hasattr(stock, "rotary_emb") else contextlib.nullcontext():
                exact = run(wide, inputs)
        return results, peer, exact, exact

    for autocast in (None, torch.bfloat16):
        again = functools.partial(draw, autocast)
        assert_accurate_over_draws(again(), again, autocast or torch.float32)
