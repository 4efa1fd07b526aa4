"""Feeding a decoder and its cache piece by piece, beside its stock twin."""

import collections
import contextlib
import copy
from unittest import mock

import torch

from tileformer._blocks import cached

from .accuracy import assert_accurate_over_draws, stock_training_path
from .generation import CACHE
from .huggingface import LLAMAS, SEQ2SEQ, VOCABULARY, fused_layers, inputs_for
from .whole_models import cache_of, held, redrawn, widely

WITH_ENCODER = [*SEQ2SEQ, "T5"]
DECODERS = [*LLAMAS, "GPT2", *WITH_ENCODER]
# Each call's mask, a sequence a word: a prompt, two tokens, a draft, a turn, and a token.
PLAIN = ["11111 11111 11111", "1 1 1", "1 1 1", "111 111 111", "1111 1111 1111", "1 1 1"]
LEFT = ["11111 00111 00001", *PLAIN[1:]]
GAPS = [*LEFT[:4], "0011 1111 0111", "1 1 1"]


def draw_calls(family, device, script):
    """Each call's arguments, and which of its tokens are real."""
    source = {n: x for n, x in inputs_for(family, device).items() if "decoder" not in n}
    prefix, source = ("decoder_", source) if family in WITH_ENCODER else ("", {})
    calls, masks = [], []
    for line in script:
        masks.append(torch.tensor([[*map(int, word)] for word in line.split()], device=device))
        tokens = torch.randint(2, VOCABULARY, masks[-1].shape, device=device)
        own = {f"{prefix}input_ids": tokens, f"{prefix}attention_mask": torch.cat(masks, 1)}
        calls.append((source | own, masks[-1].bool()))
    return calls


@torch.no_grad()
def feed(model, calls, cache=None, *, with_cache=False, autocast=None):
    """The real tokens' results; and `with_cache`, the keys and values."""
    results = []
    for arguments, real in calls:
        given = {n: x.to(model.dtype) if x.is_floating_point() else x for n, x in arguments.items()}
        with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
            output = model(**given, use_cache=True, **{CACHE: cache})
        cache = cache_of(output)
        results.append(output[0][real])
    found = {"results": torch.cat(results)}
    parts, shown = held(cache) if with_cache else [], torch.cat([real for _, real in calls], 1)
    for own in parts[:1]:  # beside a cap, a fused prompt gives some padding keys of zero
        own[::2] = [keys * shown[:, -keys.size(1) :, None, None] for keys in own[::2]]
    for index, part in enumerate(parts):
        found |= {f"cache {index}, tensor {i}": x for i, x in enumerate(part)}
    return found


@contextlib.contextmanager
def counted_calls():
    """Of `cached`'s functions. Unlike an observer, it lets the layers share their checks."""
    counts = collections.Counter()

    def counting(name, function):
        return lambda *arguments: counts.update([name]) or function(*arguments)

    functions = {name: counting(name, getattr(cached, name)) for name in ("finish", "step")}
    with mock.patch.multiple(cached, **functions):
        yield counts


def decoder_count(model):
    return sum(layer.family.is_decoder for layer in fused_layers(model))


def check_turns(stock, ours, family, script, make_cache=None, dtype=torch.bfloat16, autocast=None):
    """In float64 off the GPU, and in `dtype` on it. Returns the counts for each decoder layer.

    Without `make_cache`, the caches are compared too.
    """
    device, with_cache = ours.device.type, make_cache is None
    ours.load_state_dict(redrawn(stock).state_dict())
    dtype = dtype if device == "cuda" else torch.float64
    stock, ours, counts = copy.deepcopy(stock).to(dtype).eval(), ours.to(dtype).eval(), {}

    def draw():
        calls, cache = draw_calls(family, device, script), make_cache and make_cache(ours)
        with counted_calls() as own:
            results = feed(ours, calls, cache, with_cache=with_cache, autocast=autocast)
        counts.update({name: count / decoder_count(ours) for name, count in own.items()})
        with stock_training_path():
            exact = widely(stock, lambda wide: feed(wide, calls, with_cache=with_cache))
            if device != "cuda":
                return results, exact
            return (
                results,
                feed(stock, calls, with_cache=with_cache, autocast=autocast),
                exact,
                exact,
            )

    if device == "cuda":
        assert_accurate_over_draws(draw(), draw, autocast or dtype)
    else:  # tables and the last norm go by way of float32, and packed rows are float16
        torch.testing.assert_close(*draw(), atol=2e-5 if with_cache else 1e-2, rtol=0)
    return counts
