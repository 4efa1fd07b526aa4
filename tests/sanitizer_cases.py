"""Small cases that reach every kernel, with remainders. test_sanitizer.py runs this file."""

import itertools
import random
import sys

import torch

import tileformer
from sanitizer_decode_cases import decode_cases
from support.fp8_blocks import Case, draw_values, run_block
from support.plans import random_description
from tileformer import functional
from tileformer._blocks.call import Layers
from tileformer._blocks.description import attentions, to_text
from tileformer._ops.masks import Masks, Memory, Rotation


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype).cuda().requires_grad_()


def differentiate(output):
    # Progress stays off stdout, where any line that names our namespace counts as a finding.
    print(output.grad_fn.name(), tuple(output.shape), file=sys.stderr)
    output.backward(output.detach())
    torch.cuda.synchronize()


def attention_cases(kind, sizes, dtype=torch.bfloat16, lengths=(70, 135, 135)):
    mask = (torch.rand(lengths[:2]) < 0.8).cuda()
    with tileformer.use_attention(kind):
        for size in sizes:
            heads = [draw(1, 1, length, size, dtype=dtype) for length in lengths]
            differentiate(functional.scaled_dot_product_attention(*heads, mask, 0.1))
            differentiate(functional.scaled_dot_product_attention(*heads, is_causal=True))


def variant_cases(kind, size, dtype=torch.bfloat16):
    """Windows, caps, sinks, packed tokens, split keys, shared keys, biases and weights."""
    starts = torch.tensor([0, 3, 3, 200]).cuda()
    options = {"window": (70, 5), "softcap": 2.0, "sinks": draw(2, dtype=dtype), "dropout_p": 0.1}
    with tileformer.use_attention(kind):
        packed = [draw(200, heads, size, dtype=dtype) for heads in (2, 1, 1)]
        differentiate(
            functional.attention(*packed, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)
        )
        for queries, keys in ((1, 2100), (520, 70)):
            shapes = (queries, 2), (keys, 1), (keys, 1)
            differentiate(functional.attention(*(draw(1, *s, size, dtype=dtype) for s in shapes)))
        heads = [draw(3, 2, length, size, dtype=dtype) for length in (70, 67, 67)]
        differentiate(functional.scaled_dot_product_attention(*heads, draw(70, 67, dtype=dtype)))
        module = tileformer.MultiheadAttention(2 * size, 2, device="cuda", dtype=dtype)
        with torch.no_grad():
            module(*[draw(67, 2 * size, dtype=dtype)] * 3)


def hopper_schedule_cases():
    """Blocks that take several heads, each of several tiles of keys."""
    heads = [
        draw(torch.cuda.get_device_properties().multi_processor_count * 2, 1, n, 16)
        for n in (9, 300, 300)
    ]
    differentiate(functional.scaled_dot_product_attention(*heads, dropout_p=0.1))
    long = [draw(1, 1, length, 128) for length in (520, 2100, 2100)]
    differentiate(functional.scaled_dot_product_attention(*long))


def row_cases():
    for shape in ((9, 3, 1), (2, 9, 35), (1, 5000, 3), (1, 70_001, 1)):
        differentiate(functional.softmax(draw(*shape), 1))
    for width in (5, 264, 4099):
        differentiate(functional.layer_norm(draw(7, width), (width,), draw(width), draw(width)))
        differentiate(functional.softmax(draw(7, width), -1))
    for size in (3, 8):
        by_head = functional.transform_0213(draw(2, 5, 6 * size), 2, 3, draw(6 * size))
        differentiate(functional.transform4d_0213(by_head))


def layer_case(tokens, width, hidden, *, autocast=True, padding=None, **options):
    options = {"activation": "gelu", **options}
    layer = tileformer.TransformerEncoderLayer(width, 3, hidden, **options).cuda()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        differentiate(layer(draw(tokens, 2, width, dtype=torch.float32), None, padding))


def layer_cases():
    layer_case(19, 21, 37)
    for save_memory in (False, True):
        layer_case(550, 144, 2056, norm_first=True, save_memory=save_memory)
    layer_case(550, 384, 516, autocast=False)
    padding = (torch.rand(2, 150) < torch.tensor([[0.1], [0.8]])).cuda()
    for activation, autocast in itertools.product(("relu", "gelu"), (False, True)):
        options = {"activation": activation, "skip_padding": True}
        layer_case(150, 24, 200, autocast=autocast, padding=padding, **options)
    with tileformer.use_attention("materialised"):
        layer_case(150, 21, 37, padding=padding, skip_padding=True)


def described_cases():
    """Among them are scales, adapters, transposed weights, gates, rotations and cross-attention."""
    for seed in range(24):
        width = (21, 72, 96)[seed % 3]
        description, shapes = random_description(random.Random(seed), width, 3, 37)
        tensors, memory = [draw(*shape) for shape in shapes.values()], Memory(draw(5, 5, width))
        if not any(attention.cross for attention in attentions(description)):
            memory = None
        texts, batch_first = [to_text(description)], description.batch_first
        rotation = Rotation(*draw(2, 1, 5, 16 if width > 21 else 6).detach())
        layers = Layers(texts, [tensors], batch_first, Masks(), "portable", memory, rotation)
        differentiate(layers.run(draw(5, 5, width)))
    differentiate(tileformer.TransformerBlock(72, 3, 1800).cuda().bfloat16()(draw(2, 550, 72)))


def fp8_cases():
    """The gate has enough tokens that its weights' gradients are shared among clusters."""
    for case in (
        Case(2100, 48, 128, "silu", gated=True),
        Case(37, 16, 272, precision="amp-fp16", biased=True),
        Case(37, 48, 48, "attention", biased=True),
    ):
        print(case, file=sys.stderr)
        run_block(case, draw_values(case))
        torch.cuda.synchronize()


if __name__ == "__main__":
    with tileformer.strict():
        attention_cases("portable", (8, 24, 64, 72, 128, 200))
        if torch.cuda.get_device_capability() == (9, 0):
            attention_cases("hopper", (8, 24, 64, 72, 96, 128, 136, 256))
            variant_cases("hopper", 64)
            hopper_schedule_cases()
            fp8_cases()
        attention_cases("portable", (7, 16, 24, 64, 100), torch.float32)
        attention_cases("portable", (8, 12, 32, 50), torch.float32, (35, 50, 50))
        variant_cases("portable", 24)
        variant_cases("portable", 20, torch.float32)
        attention_cases("materialised", (24,))
        row_cases()
        layer_cases()
        described_cases()
        decode_cases()
    print("all cases ran")
