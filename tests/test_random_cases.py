"""Layers, inputs and masks drawn by Hypothesis, against stock.

TILEFORMER_TEST_CASES sets how many are drawn, and TILEFORMER_TEST_SEED which.
"""

import copy
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import tileformer
from support.accuracy import (
    assert_accurate,
    awkward,
    same_operators_off_the_gpu,
    stock_training_path,
    unaligned,
)
from support.layers import PRECISIONS, converted, run_module, stock_layer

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


def masks(*shapes):
    forms = {
        "shape": st.sampled_from(shapes),
        "share_hidden": st.sampled_from([0.3, 0.0, 0.9]),
        "hidden_last": st.booleans(),
        "layout": st.sampled_from([*LAYOUTS]),
    }
    return st.none() | st.fixed_dictionaries(forms)


@st.composite
def cases(draw, device):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    on_gpu, heads, batches = device == "cuda", draw(st.integers(1, 5)), pick((2,), (), (1,), (7,))
    length = draw(sizes(300 if on_gpu else 40, 2, 16, 64, 128, 256))
    precision = pick(*PRECISIONS) if on_gpu else "fp32"
    mask_kind = pick("bool", "infinite", "finite", "learned")
    can_be_pinned = on_gpu and precision != "fp32" and mask_kind != "learned"
    return {
        "seed": draw(st.integers(0, 1 << 20)),
        "precision": precision,
        "attention": pick("auto", "portable", "materialised") if can_be_pinned else "auto",
        "layer": {
            # A norm of very few elements is ill-conditioned.
            "width": heads * max(draw(sizes(140, 8, 16, 32, 64, 128)), -(-16 // heads)),
            "heads": heads,
            "hidden": draw(sizes(600, 64, 128, 512)),
            "layer_norm_eps": pick(1e-5, 1e-12, 0.1),
            **{name: draw(st.booleans()) for name in ("batch_first", "norm_first", "bias")},
        },
        "activation": pick(*ACTIVATIONS),
        "save_memory": draw(st.booleans()),
        "sizes": (batches, length),
        "layouts": (pick(*LAYOUTS), pick(*LAYOUTS)),  # of the parameters, and of the input
        "mask_kind": mask_kind,
        "src_key_padding_mask": draw(masks((*batches, length))),
        "src_mask": draw(masks((length, length), (math.prod(batches) * heads, length, length))),
        "is_causal": draw(st.booleans()),
    }


def make_mask(x, kind, shape, share_hidden, hidden_last, layout):
    mask = torch.rand(shape, device=x.device) < share_hidden
    if hidden_last:
        mask = mask.byte().sort().values.bool()
    if kind != "bool":
        values = torch.randn(shape, device=x.device, dtype=x.dtype) * (kind != "infinite")
        mask = values.masked_fill(mask, -math.inf)
    return LAYOUTS[layout](mask).requires_grad_(kind == "learned")


def run(case, device):
    """On fresh random values: our results, stock's, and stock's in float64."""
    (dtype, autocast), (batches, length) = PRECISIONS[case["precision"]], case["sizes"]
    stock = stock_layer(device, dtype, activation=ACTIVATIONS[case["activation"]], **case["layer"])
    ours = tileformer.convert(converted(stock), save_memory=case["save_memory"])
    for parameter in ours.parameters():
        parameter.data = LAYOUTS[case["layouts"][0]](parameter.data)
    leading = (*batches, length) if stock.self_attn.batch_first else (length, *batches)
    x = torch.randn(*leading, case["layer"]["width"], device=device, dtype=dtype)
    x, kind = LAYOUTS[case["layouts"][1]](x), case["mask_kind"]
    names = ("src_key_padding_mask", "src_mask")
    arguments = {name: make_mask(x, kind, **case[name]) for name in names if case[name]}
    is_causal = case["is_causal"] and not case["src_mask"]
    with tileformer.use_attention(case["attention"]), same_operators_off_the_gpu(device):
        results = run_module(ours, x, autocast=autocast, is_causal=is_causal, **arguments)
    if is_causal:
        future = torch.full((length, length), -math.inf, device=device, dtype=dtype).triu(1)
        arguments["src_mask"] = future.isinf() if kind == "bool" else future
    with stock_training_path():
        peer = run_module(stock, x, autocast=autocast, **arguments)
        exact = run_module(copy.deepcopy(stock).double(), x, cast=torch.float64, **arguments)
    return results, peer, exact


def check_case(case, device):
    """By the accuracy rule.

    For a tensor of a few elements, the ratio of two rounding errors is luck. So results that break
    the rule are judged again, together with those from other values in the same shapes.
    """
    dtype, autocast = PRECISIONS[case["precision"]]
    torch.manual_seed(case["seed"])
    first = run(case, device)
    try:
        assert_accurate(*first, autocast or dtype)
    except AssertionError:
        sides = zip(first, *(run(case, device) for _ in range(15)), strict=True)
        pooled = (
            {name: torch.stack([r[name] for r in side]) for name in side[0]} for side in sides
        )
        assert_accurate(*pooled, autocast or dtype)


@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_against_stock(device):
    @seed(int(os.environ.get("TILEFORMER_TEST_SEED", 0)))
    @settings(
        max_examples=int(
            os.environ.get("TILEFORMER_TEST_CASES", 2000 if device == "cuda" else 100)
        ),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(device))
    def check(case):
        check_case(case, device)

    check()
