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
from support import replay
from support.accuracy import (
    assert_accurate_over_draws,
    awkward,
    same_operators_off_the_gpu,
    stock_training_path,
    unaligned,
)
from support.layers import (
    PRECISIONS,
    converted,
    replayed_sides,
    run_module,
    run_reading_gate,
    stock_layer,
)

SHARES = 5  # of the cases, each a test that can run beside the others
LAYOUTS = {
    "dense": lambda tensor: tensor,
    "unaligned": unaligned,
    "awkward": awkward,
    "sliced": lambda tensor: torch.cat([tensor, tensor], -1)[..., : tensor.size(-1)],
}
ACTIVATIONS = {
    "gelu": "gelu",
    "relu": "relu",
    "tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "unknown": torch.sin,
}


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
    activation = pick(*ACTIVATIONS)
    # Only a fused layer's masks can be replayed.
    rates = [0.0, 0.1, 0.5] if on_gpu and activation != "unknown" else [0.0]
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
        "activation": activation,
        "dropout": [pick(*rates) for _ in range(4)] if draw(st.booleans()) else [0.0] * 4,
        **{name: draw(st.booleans()) for name in ("save_memory", "skip_padding", "deterministic")},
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
    """On fresh random values: our results, stock's, and the reference for each in float64."""
    (dtype, autocast), (batches, length) = PRECISIONS[case["precision"]], case["sizes"]
    stock = stock_layer(device, dtype, activation=ACTIVATIONS[case["activation"]], **case["layer"])
    stock.self_attn.dropout, stock.dropout1.p, stock.dropout.p, stock.dropout2.p = case["dropout"]
    options = {name: case[name] for name in ("save_memory", "skip_padding")}
    ours = tileformer.convert(converted(stock), **options)
    # Around an unknown activation both sides call nn.Linear, whose kernel goes by these strides.
    called = (stock.linear1, stock.linear2) if case["activation"] == "unknown" else ()
    for parameter in (p for module in (ours, *called) for p in module.parameters()):
        parameter.data = LAYOUTS[case["layouts"][0]](parameter.data)
    leading = (*batches, length) if stock.self_attn.batch_first else (length, *batches)
    x = torch.randn(*leading, case["layer"]["width"], device=device, dtype=dtype)
    x, kind = LAYOUTS[case["layouts"][1]](x), case["mask_kind"]
    names = ("src_key_padding_mask", "src_mask")
    arguments = {name: make_mask(x, kind, **case[name]) for name in names if case[name]}
    is_causal = case["is_causal"] and not case["src_mask"]
    skipped = arguments.get("src_key_padding_mask") if case["skip_padding"] else None
    ours_arguments = {"autocast": autocast, "is_causal": is_causal, **arguments}
    replays = device == "cuda" and case["activation"] != "unknown"
    with tileformer.use_attention(case["attention"]), same_operators_off_the_gpu(device):
        if replays:
            with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
                gate = run_reading_gate(
                    stock, x, skip_padding=skipped is not None, **ours_arguments
                )
            dropout_seed = replay.next_seed()
        results = run_module(ours, x, **ours_arguments)
    if is_causal:
        future = torch.full((length, length), -math.inf, device=device, dtype=dtype).triu(1)
        arguments["src_mask"] = future.isinf() if kind == "bool" else future
    if skipped is not None:
        read_real_tokens_only(stock, skipped)
    if replays:
        sides = replayed_sides(stock, x, dropout_seed, gate[1], autocast, skipped, **arguments)
        return results, *sides
    with stock_training_path():
        peer = run_module(stock, x, autocast=autocast, **arguments)
        exact = run_module(copy.deepcopy(stock).double(), x, cast=torch.float64, **arguments)
    return results, peer, exact, exact


def read_real_tokens_only(layer, padding):
    hidden = padding if padding.dtype is torch.bool else padding.isneginf()
    hidden = hidden if layer.self_attn.batch_first else hidden.t()
    layer.register_forward_hook(lambda _, __, output: output.masked_fill(hidden[..., None], 0.0))


def check_case(case, device):
    dtype, autocast = PRECISIONS[case["precision"]]
    torch.manual_seed(case["seed"])
    torch.use_deterministic_algorithms(case["deterministic"], warn_only=True)
    assert_accurate_over_draws(run(case, device), lambda: run(case, device), autocast or dtype)


@pytest.mark.filterwarnings("ignore:.*deterministic", "ignore:.*cannot honour")
@pytest.mark.parametrize("share", range(SHARES))
def test_against_stock(device, share):
    count = int(os.environ.get("TILEFORMER_TEST_CASES", 2000 if device == "cuda" else 100))

    @seed(int(os.environ.get("TILEFORMER_TEST_SEED", 0)) * SHARES + share)
    @settings(
        max_examples=-(-count // SHARES),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases(device))
    def check(case):
        check_case(case, device)

    check()
