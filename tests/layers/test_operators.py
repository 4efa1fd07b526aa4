"""`torch.ops.tileformer`: schemas, fake kernels and gradients agree with the real ones."""

import itertools
import random

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.accuracy import assert_identical, differentiate
from support.layers import PRECISIONS, each_route, our_layer, run_module
from support.plans import attention_kinds, random_description
from tileformer import use_attention
from tileformer._blocks.call import Layers
from tileformer._blocks.description import attentions, from_text, to_text
from tileformer._blocks.operators import Settings
from tileformer._dispatch.reading import read
from tileformer._modules.reader import describe
from tileformer._ops.masks import Masks, Memory, Rotation

pytestmark = pytest.mark.gpu
ops = torch.ops.tileformer


def leaf(*sizes, dtype=torch.bfloat16):
    return torch.randn(sizes, device="cuda", dtype=dtype, requires_grad=True)


def heads(length):
    return leaf(2, length, 3, 16).detach().transpose(1, 2).requires_grad_()


def attention(kind, dropout, mask):
    seed = torch.tensor([5], device="cuda")
    return heads(9), heads(11), heads(11), None, mask, seed, kind, None, dropout, False, False


def variant():
    starts = torch.tensor([0, 4, 9], dtype=torch.int32, device="cuda")
    packed = (leaf(1, 9, 3, 16).detach().transpose(1, 2).requires_grad_() for _ in range(3))
    inputs = *packed, None, None, leaf(3, dtype=torch.float32), starts, starts, None
    return *inputs, "portable", None, 0.0, False, 2, 0, True, 3.0, 5, 5


def arguments_of(layer, kind, mask=None):
    reading, tensors = read(layer, describe)
    return [*tensors], None, mask, *[None] * 5, reading.text, kind, *[False] * 3, None, False


def whole_layer():
    arguments = arguments_of(our_layer("cuda", bias=False), "portable")
    return leaf(2, 9, 64, dtype=torch.float32), *arguments, 0


def masked_layer(kind):
    layer = our_layer("cuda", torch.bfloat16, 160)
    return leaf(2, 9, 160), *arguments_of(layer, kind, leaf(1, 1, 9, 9)), 0


def layer_forward():
    x, seed = leaf(2, 9, 160).detach(), torch.tensor([5], device="cuda")
    layer = our_layer("cuda", x.dtype, 160, dropout=0.25).requires_grad_(False)
    arguments = arguments_of(layer, "materialised", leaf(1, 1, 9, 9).detach())
    return x, *arguments[:8], seed, *arguments[8:]


def layer_backward():
    x, *arguments = layer_forward()
    output, saved = ops.layer_forward(x, *arguments)
    wanted = [*[True] * 13, False, True, *[False] * 5]
    return [torch.randn_like(output)], x, saved, *arguments, x.dtype, wanted


def described_layer(seed):
    """With a memory and a rotation where it takes them, and returning its keys."""
    draw = random.Random(seed)
    description, shapes = random_description(draw, 32, 2, 40)
    has_memory = any(attention.cross for attention in attentions(description))
    memory = leaf(*((3, 5) if description.batch_first else (5, 9)), 32) if has_memory else None
    tensors = [leaf(*shape) for shape in shapes.values()]
    kind = draw.choice(attention_kinds(description, False))
    rotates = any(attention.rotates for attention in attentions(description))
    tables = [leaf(1, 9, 8).detach() if rotates else None for _ in range(2)]
    settings = to_text(description), kind, True, False, False, None, True
    return leaf(3, 9, 32), tensors, *[None] * 4, *tables, memory, *settings


# The other backward operators are checked as part of their forwards' gradients.
CASES = {
    "layer": whole_layer,
    "layer-materialised": lambda: masked_layer("materialised"),
    "layer-tiled": lambda: masked_layer("portable"),
    "layer_inference": layer_forward,
    "layer_forward": layer_forward,
    "layer_backward": layer_backward,
    "attention": variant,
    "attention_forward-tiled": lambda: attention("portable", 0.25, leaf(1, 3, 9, 11)),
    "attention_forward-materialised": lambda: attention("materialised", 0.25, leaf(1, 3, 9, 11)),
    "layer_norm_forward": lambda: (leaf(3, 5, 24), leaf(24), None, 1e-5),
    "rms_norm_forward": lambda: (leaf(3, 5, 24), leaf(24), None, 1e-5),
    "linear_forward": lambda: (leaf(3, 5, 24), leaf(7, 24), leaf(7)),
    "batched_product": lambda: (leaf(2, 3, 8, 5), True, leaf(2, 3, 7, 8), True, 0.5),
    "softmax": lambda: (leaf(3, 5, 24), 1),
    "softmax_forward": lambda: (leaf(3, 5, 24),),
    "to_heads": lambda: (leaf(3, 5, 24), 2, 3, leaf(24)),
    "to_tokens": lambda: (leaf(3, 2, 4, 5, 8),),
    "token_sums": lambda: (leaf(3, 5, 24).detach(),),
}


@pytest.mark.parametrize("case", CASES)
def test_opcheck(case):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if case != "layer_forward":  # the gaps among its saved bytes differ from run to run
        checks.append("test_aot_dispatch_dynamic")
    operator = getattr(ops, case.split("-")[0]).default
    outcomes = torch.library.opcheck(operator, CASES[case](), test_utils=checks)
    assert {*outcomes.values()} == {"SUCCESS"}


@pytest.mark.parametrize("seed", range(40))
def test_the_fake_kernels_fit_a_random_description(seed):
    def layouts():
        *results, saved = ops.layer_forward(x, *arguments)
        gradients = ops.layer_backward(results, x, saved, *arguments, x.dtype, wanted)
        return [(t.shape, t.dtype) for t in (*results, saved, *gradients)]

    x, tensors, *others = described_layer(seed)
    arguments = tensors, *others[:7], torch.arange(16, device="cuda"), *others[7:]
    later_parts = {
        p for places, _ in Settings(*others[7:]).parts(tensors) for p in [*filter(None, places)][1:]
    }
    wanted = [
        t is not None and t.requires_grad and p not in later_parts
        for p, t in enumerate((x, *tensors, *others[:7]))
    ]
    with torch.no_grad():
        real = layouts()
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert layouts() == real


@pytest.mark.parametrize("seed", range(16))
def test_the_operator_is_the_plain_call_of_a_random_description(seed, deterministic):
    x, tensors, *_, cos, sin, memory, text, kind, causal, _, _, _, returns_keys = arguments = (
        described_layer(seed)
    )
    leaves = {str(i): t for i, t in enumerate((x, *tensors, memory)) if t is not None}
    memory = None if memory is None else Memory(memory)
    layers = Layers(
        [text],
        [tensors],
        from_text(text).batch_first,
        Masks(causal=causal),
        kind,
        memory,
        Rotation(cos, sin),
    )
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        expected = differentiate((*layers.results(x, None, returns_keys),), leaves)
    assert_identical(differentiate((*ops.layer(*arguments, 0),), leaves), expected)


def test_the_released_backward_still_gives_the_scores_gradient():
    arguments = attention("materialised", 0.25, leaf(2, 3, 9, 11))
    out, probs, dropped = ops.attention_forward(*arguments)
    grad = torch.randn_like(out)
    expected = torch.autograd.grad(out, (*arguments[:3], arguments[4]), grad)
    with torch.no_grad():
        results = None, probs, dropped
        found = ops.attention_backward(grad, None, *arguments[:6], *results, *arguments[6:], True)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@each_route
@pytest.mark.parametrize("kind", ["portable", "materialised"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_the_operator_is_the_plain_call_at_every_size(width, kind, precision, deterministic):
    dtype, autocast = PRECISIONS[precision]
    for norm_first, activation, lean, hidden in itertools.product(
        (False, True), ("relu", "gelu"), (False, True), (8, 1024)
    ):
        options = {"norm_first": norm_first, "activation": activation, "batch_first": norm_first}
        layer = our_layer("cuda", dtype, width, hidden=hidden, dropout=0.25, **options)
        layer.save_memory = lean
        arguments = arguments_of(layer, kind)
        tensors, settings = arguments[:8], (*arguments[8:-2], autocast, False)
        for sizes in ((0, 3), (1, 1), (5, 7), (3, 400)):
            x, seed = leaf(*sizes, width, dtype=dtype), torch.tensor([5], device="cuda")
            with use_attention(kind), torch.random.fork_rng(devices=[torch.cuda.current_device()]):
                expected = run_module(layer, x, autocast=autocast)
            (output,) = ops.layer(x, *tensors, *settings, 0)
            results = differentiate(output, {"input 0": x, **dict(layer.named_parameters())})
            assert_identical(results, expected)
            with torch.no_grad():
                real = ops.layer_forward(x, *tensors, seed, *settings)
                with FakeTensorMode(allow_non_fake_inputs=True):
                    fakes = ops.layer_forward(x, *tensors, seed, *settings)
            assert [(t.shape, t.dtype) for t in real] == [(t.shape, t.dtype) for t in fakes]
