"""Layers, inputs and masks drawn by Hypothesis, against stock.

TILEFORMER_TEST_CASES sets how many are drawn, and TILEFORMER_TEST_SEED which.
"""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import tileformer
from support.accuracy import awkward, same_operators_off_the_gpu, unaligned
from support.layers import PRECISIONS, check_module, converted, stock_layer

LAYOUTS = {
    "dense": lambda tensor: tensor,
    "unaligned": unaligned,
    "awkward": awkward,
    "sliced": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.size(-1)],
}
# ReLU's gate flips on rounding, so the tests of accuracy replay it; these activations are smooth.
ACTIVATIONS = {"gelu": "gelu", "tanh": nn.GELU("tanh"), "silu": nn.SiLU(), "unknown": torch.sin}


def sizes(most, *edges):
    """Any size, but often one that is next to a tile's edge."""
    near = [edge + step for edge in edges for step in (-1, 0, 1) if edge + step <= most]
    return st.integers(1, most) | st.sampled_from(near)


def pick(draw, name, *choices):
    return draw(st.sampled_from(choices), name)


def draw_mask(draw, name, shapes, kind, x):
    shape = pick(draw, name, None, *shapes)
    if shape is None:
        return None
    hidden = torch.rand(shape, device=x.device) < pick(draw, "share hidden", 0.3, 0.0, 0.9)
    if pick(draw, "hidden last", False, True):
        hidden = hidden.byte().sort().values.bool()
    if kind != "bool":
        values = torch.randn(shape, device=x.device, dtype=x.dtype) * (kind != "infinite")
        hidden = values.masked_fill(hidden, -math.inf)
    return LAYOUTS[pick(draw, "layout", *LAYOUTS)](hidden).requires_grad_(kind == "learned")


def check_case(draw, device):
    on_gpu = device == "cuda"
    torch.manual_seed(draw(st.integers(0, 1 << 20), "seed"))
    dtype, autocast = PRECISIONS[pick(draw, "precision", *(PRECISIONS if on_gpu else ["fp32"]))]
    heads = draw(st.integers(1, 5), "heads")
    # A norm of a few elements is so ill-conditioned that the ratio of two errors is mere luck.
    head_size = max(draw(sizes(140, 8, 16, 32, 64, 128), "head size"), -(-16 // heads))
    batch = pick(draw, "batch", 2, None, 1, 3, 7)
    length = draw(sizes(300 if on_gpu else 40, 2, 16, 64, 128, 256), "length")
    options = {
        name: draw(st.booleans(), name) for name in ("batch_first", "norm_first", "bias")
    } | {
        "hidden": draw(sizes(600, 64, 128, 512), "hidden"),
        "activation": ACTIVATIONS[pick(draw, "activation", *ACTIVATIONS)],
        "layer_norm_eps": pick(draw, "eps", 1e-5, 1e-12, 0.1),
    }
    stock = stock_layer(device, dtype, heads * head_size, heads, **options)
    ours = tileformer.convert(converted(stock), save_memory=draw(st.booleans(), "save_memory"))
    relaid = LAYOUTS[pick(draw, "parameters' layout", *LAYOUTS)]
    for parameter in ours.parameters():
        parameter.data = relaid(parameter.data)

    batches = () if batch is None else (batch,)
    leading = (*batches, length) if options["batch_first"] else (length, *batches)
    x = torch.randn(*leading, heads * head_size, device=device, dtype=dtype)
    x = LAYOUTS[pick(draw, "input's layout", *LAYOUTS)](x)
    kind = pick(draw, "masks' kind", "bool", "infinite", "finite", "learned")
    per_head = ((batch or 1) * heads, length, length)
    masks = {
        "src_key_padding_mask": draw_mask(draw, "padding", [(*batches, length)], kind, x),
        "src_mask": draw_mask(draw, "src_mask", [per_head[1:], per_head], kind, x),
    }
    stock_masks = dict(masks)
    if masks["src_mask"] is None and draw(st.booleans(), "is_causal"):
        future = torch.full((length, length), -math.inf, device=device, dtype=dtype).triu(1)
        masks["is_causal"], stock_masks["src_mask"] = (
            True,
            future.isinf() if kind == "bool" else future,
        )
    if on_gpu and (autocast or dtype) is not torch.float32 and kind != "learned":
        attention = pick(draw, "attention", "auto", "portable", "materialised")
    else:
        attention = "auto"
    with tileformer.use_attention(attention), same_operators_off_the_gpu(device):
        check_module(stock, x, autocast=autocast, ours=ours, stock_arguments=stock_masks, **masks)


@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_against_stock(device):
    cases = int(os.environ.get("TILEFORMER_TEST_CASES", 3000 if device == "cuda" else 100))

    @seed(int(os.environ.get("TILEFORMER_TEST_SEED", 0)))
    @settings(
        max_examples=cases,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        check_case(data.draw, device)

    check()
