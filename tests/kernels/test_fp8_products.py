"""The FP8 kernels, element by element, against a reference that quantises in the same way."""

from unittest import mock

import pytest
import torch

from support import replay
from support.accuracy import assert_identical
from support.fp8_blocks import GROUP, Case, description_of, draw_values, in_fp8, powers, run_block
from support.fp8_foresight import Foresight, assert_foreseen
from support.layers import PRECISIONS
from support.plans import needs_fp8, saved_buffers, with_fp8
from tileformer import _C
from tileformer._blocks.call import Layers
from tileformer._blocks.description import Norm, tensor_names, to_text
from tileformer._ops.masks import Masks

pytestmark = [pytest.mark.gpu, needs_fp8]

each_precision = pytest.mark.parametrize("precision", ["bf16", "fp16", "amp-bf16", "amp-fp16"])
each_branch = pytest.mark.parametrize(
    "case",
    [
        Case(700, 272, 656, "identity"),
        Case(700, 272, 656, "relu"),
        Case(700, 272, 640, "relu", gated=True),
        Case(700, 272, 208, "attention"),
    ],
    ids=str,
)


def check(case, values=None, retain_graph=False):
    values, seed = values or draw_values(case), replay.next_seed()
    results = run_block(case, values, retain_graph)
    assert_foreseen(results, Foresight(case, values, seed).results())


@each_branch
@each_precision
@pytest.mark.parametrize("transposed", [False, True])
def test_the_three_products(case, precision, transposed):
    check(case._replace(precision=precision, transposed=transposed))


@each_branch
@pytest.mark.parametrize("tokens", [0, 1, 15, 17, 129, 257, 2177, 9001])
def test_remainders_of_tokens(case, tokens):
    """The last shares each tile of a weight gradient among clusters."""
    check(case._replace(tokens=tokens, biased=not case.gated))


@pytest.mark.parametrize(
    "case",
    [
        Case(150, 16, 16),
        Case(150, 16, 128, gated=True),
        Case(150, 48, 16, "attention"),
        Case(150, 400, 144),
        Case(150, 1040, 384, gated=True),
        Case(150, 2064, 48, precision="fp16"),
        Case(150, 4112, 48, precision="amp-bf16"),
        Case(150, 8208, 48, "attention"),
        Case(70, 16400, 48),  # longer rows than the quantiser holds
        Case(70, 32784, 16, precision="amp-fp16"),
        Case(70, 48, 4112),
        Case(70, 48, 16400),
        Case(70, 48, 4224, gated=True),
        Case(40001, 48, 384, gated=True),  # a block takes many tiles, each of one stage
        Case(4100, 1552, 1296),  # whole tiles of weight gradients, and then shared ones
        Case(4100, 1552, 1296, precision="amp-bf16", transposed=True),
        Case(2500, 2816, 1536, precision="fp16"),  # two whole ones for each of 66 clusters
    ],
    ids=str,
)
def test_widths(case):
    check(case)


@pytest.mark.parametrize("precision", ["bf16", "amp-fp16"])
@pytest.mark.parametrize(
    "case",
    [
        Case(300, 272, 400, "relu", biased=True, dropout=0.5),
        Case(300, 272, 400, "identity", biased=True, dropout=0.5),
        Case(300, 272, 400, "gelu", biased=True, dropout=0.5),
        Case(300, 272, 400, "relu", save_memory=True),
        Case(300, 272, 400, "identity", dropout=0.5, save_memory=True),
        Case(300, 272, 384, "silu", gated=True),
        Case(300, 272, 384, gated=True, separate=True),
        Case(300, 272, 384, gated=True, save_memory=True),
        Case(300, 272, 400, gated=True),  # these three keep their product in 16 bits
        Case(300, 272, 384, gated=True, separate=True, biased=True),
        Case(300, 272, 384, gated=True, dropout=0.5),
        Case(300, 272, 400, gated=True, separate=True, rank=8),  # the adapters ride
        Case(300, 144, 384, gated=True, separate=True, rank=40),
        Case(300, 272, 144, "attention", separate=True, biased=True),
        Case(300, 272, 144, "attention", save_memory=True),
    ],
    ids=str,
)
def test_options(case, precision):
    check(case._replace(precision=precision))


@each_branch
def test_a_backward_that_keeps_its_graph(case):
    check(case, retain_graph=True)


def scale_tokens(values, of_input, of_gradient):
    values["input"] *= of_input[:, None]
    for name in ("output gradient", "keys' gradient"):
        values[name] *= of_gradient[:, None]


@each_branch
@pytest.mark.parametrize("run", [1, 50, 300])
def test_tokens_of_very_different_sizes(case, run):
    case = case._replace(tokens=2500)
    values = draw_values(case)
    scale_tokens(values, powers(case.tokens, -6, 6, run), powers(case.tokens, -6, 6, run))
    check(case, values)


@pytest.mark.parametrize("stages_in_a_run", [1, 11])
def test_a_run_of_small_tokens_keeps_its_precision(stages_in_a_run):
    """Each run has outputs of its own, so that no larger one hides it in the last weight."""
    case = Case(5 * stages_in_a_run * GROUP, 80, 272)
    runs = torch.arange(case.tokens, device="cuda") // (stages_in_a_run * GROUP)
    sizes, values = 2.0 ** torch.tensor([-12, 0, -24, -6, -18], device="cuda"), draw_values(case)
    scale_tokens(values, torch.ones_like(runs), sizes[runs])
    values["output gradient"] *= runs[:, None] == torch.arange(case.width, device="cuda") % 5
    check(case, values)


@each_branch
@pytest.mark.parametrize("tiny", ["input", "gradient"])
def test_values_of_1e_minus_30(case, tiny):
    values, ones = draw_values(case), torch.ones(case.tokens, device="cuda")
    if tiny == "gradient":
        scale_tokens(values, ones, ones * 2.0**-94)
    else:  # a gate squares them
        scale_tokens(values, ones * 2.0 ** (-50 if case.gated else -100), ones)
    check(case, values)


@each_branch
@pytest.mark.parametrize("start", [0, 256, 512])
def test_zero_rows_and_groups(case, start):
    values, zeros = draw_values(case), slice(start, start + 256)
    kept = (torch.rand(2, case.tokens, device="cuda") < 0.8).float()
    kept[0, zeros] = 0
    scale_tokens(values, *kept)
    values["first 0"][zeros], values["last"][:, zeros], values["last"][5] = 0, 0, 0
    check(case, values)


@each_branch
def test_outlier_channels(case):
    """They are 2^9 of the rest, and their weights as much smaller, so that the rest still count."""
    values = draw_values(case)
    values["input"][:, 3::100] *= 512
    values["first 0"][:, 3::100] /= 512
    check(case, values)


@pytest.mark.parametrize("tokens", [65536, 140_001])
@pytest.mark.parametrize(("bits", "tolerance"), [(1, 1e-5), (4, 0.06)])
def test_a_long_sum_of_positive_terms(tokens, bits, tolerance):
    """Terms of one bit are never cut, unless a sum runs on for far more than 1024 tokens.

    Longer ones each lose up to 2^-13 of a sum of 512 terms on average, all in one direction.
    """
    case = Case(tokens, 32, 32, "identity", "amp-bf16")
    steps = torch.randint(0, 2 if bits == 1 else 8, (2, tokens, 32), device="cuda")
    x, g = 1 + steps / 2 ** (bits - 1)
    eye, exact = torch.eye(32, device="cuda"), g.double().T @ x.double()
    results = run_block(case, {"input": x, "output gradient": g, "first 0": eye, "last": eye})
    for name in ("first 0", "last"):
        least, most = (results[name] / exact - 1).aminmax()
        assert -tolerance < least <= most < 1e-5, (name, least.item(), most.item())


@each_branch
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["input", "output gradient", "first 0", "last"])
def test_nan_and_inf_get_through(case, value, where):
    values = draw_values(case)
    clean = run_block(case, values)
    values[where][-3, 5] = value
    results = run_block(case, values)
    if where in ("first 0", "last"):
        assert results["output"][:, -3].isnan().all()
        return
    name, others = "output" if where == "input" else "input", torch.arange(case.tokens) != 697
    assert results[name][-3].isnan().all()
    assert torch.equal(results[name][others], clean[name][others])
    assert results["first 0"].isnan().any() and results["last"].isnan().any()


@each_branch
def test_the_same_bits_twice(case):
    case = case._replace(tokens=9001, precision="amp-bf16", biased=not case.gated)
    values = {name: torch.randn_like(value) / 8 for name, value in draw_values(case).items()}
    assert_identical(run_block(case, values), run_block(case, values))


def saved_branch_input(description, tensors, x, autocast):
    saved, own = [], [tensors[name] for name in tensor_names(description)]
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        mock.patch.object(_C, "run_layers", wraps=_C.run_layers) as run_layers,
        torch.autocast("cuda", autocast, enabled=autocast is not None),
    ):
        Layers([to_text(description)], [own], True, Masks(), "portable").run(x)
    (of_bytes,) = (tensor for tensor in saved if tensor.dtype is torch.uint8)
    return saved_buffers(of_bytes, *run_layers.call_args.args)["branch input"]


@each_precision
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("width", [16, 48, 272, 1040, 4096, 8208])
def test_a_norm_writes_its_16_bits_quantised(width, kind, precision):
    tokens, (dtype, autocast) = 131, PRECISIONS[precision]
    description = description_of(Case(tokens, width, 1024, "gelu"))
    block = description.blocks[0]._replace(norm=Norm("weight", "bias", 1e-5, kind))
    description = description._replace(blocks=(block,))
    shapes = {"first 0": (1024, width), "last": (width, 1024), "weight": width, "bias": width}
    tensors = {name: torch.randn(shape, device="cuda").to(dtype) for name, shape in shapes.items()}
    # Rows under the norm's epsilon come out smaller, and so have other scales.
    x = torch.randn(1, tokens, width, device="cuda") * powers(tokens, -14, 0)[:, None]
    x, tensors["bias"] = x.to(dtype).requires_grad_(), tensors["bias"] / 256

    plain = saved_branch_input(with_fp8(description, lambda: False), tensors, x, autocast)
    expected = in_fp8(plain.view(autocast or dtype).view(tokens, width).double())
    saved = saved_branch_input(description, tensors, x, autocast)
    values = saved[: tokens * width].view(torch.float8_e4m3fn).view(tokens, width).double()
    scales = (saved[tokens * width :][:tokens, None].int() << 23).view(torch.float32)
    largest = values.abs().amax(1)
    assert ((largest >= 128) & (largest <= 256)).all(), largest
    # The two kernels may differ in float32's last bit, which flips a rounding now and then.
    wrong = (values * scales != expected).nonzero()
    assert len(wrong) <= 1 + tokens * width // 10_000, (len(wrong), wrong[:20].tolist())
