"""The norms, softmax, and bias with activation and dropout."""

import functools

import pytest
import torch
import torch.nn.functional as F

from support import replay
from support.accuracy import (
    DTYPES,
    assert_identical,
    awkward,
    check_function,
    run_function,
    short,
    unaligned,
)
from tileformer import _C, functional

# Around each change of team: a quad, a warp, whole warps, a row wider than a team.
SHAPES = [(3, 1), (37, 7), (70, 32), (33, 100), (129, 256), (65, 264), (1301, 768), (19, 1001)]
SHAPES += [(301, 4096), (9, 4104), (700, 12288), (1100, 4099), (3, 50001), (0, 64)]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=short)


def norm_of(library, shape):
    return lambda x, weight=None, bias=None: library.layer_norm(x, shape, weight, bias, 1e-5)


def check_norm(x, shape, **vectors):
    check_function(norm_of(functional, shape), norm_of(F, shape), x=x, **vectors)


@pytest.mark.gpu
@each_dtype
@each_shape
def test_layer_norm(shape, dtype):
    weight, bias = torch.randn(2, shape[1], device="cuda", dtype=dtype)
    check_norm(torch.randn(shape, device="cuda", dtype=dtype), shape[1:], weight=weight, bias=bias)


@pytest.mark.gpu
@each_dtype
@each_shape
def test_rms_norm(shape, dtype):
    def rms_norm_of(library):
        return lambda x, weight: library.rms_norm(x, shape[1:], weight, 0.1)

    x = torch.randn(shape, device="cuda", dtype=dtype) + 0.5  # a mean, which must stay
    weight = torch.randn(shape[1], device="cuda", dtype=dtype)
    check_function(rms_norm_of(functional), rms_norm_of(F), x=x, weight=weight)


def test_layer_norm_over_several_axes_and_without_parameters(device):
    x = torch.randn(5, 6, 7, 8, device=device)
    check_norm(x, (7, 8), weight=torch.randn(7, 8, device=device))
    check_norm(x, (8,))


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [1e2, 1e4, -1e6])
def test_layer_norm_far_from_zero(mean):
    x = torch.randn(64, 1000, device="cuda") + mean
    check_norm(x, (1000,), weight=torch.randn(1000, device="cuda"))
    exact = F.layer_norm(x.double(), (1000,))
    assert (functional.layer_norm(x, (1000,)) - exact).abs().max() < 1e-5


@pytest.mark.gpu
def test_layer_norm_takes_float32_parameters_beside_a_16_bit_input():
    def stock(x, weight, bias):
        return F.layer_norm(x.to(weight.dtype), (96,), weight, bias).to(x.dtype)

    weight, bias = torch.randn(2, 96, device="cuda")
    x = torch.randn(50, 96, device="cuda", dtype=torch.bfloat16)
    check_function(norm_of(functional, (96,)), stock, x=x, weight=weight, bias=bias)


@pytest.mark.gpu
@each_dtype
@each_shape
def test_softmax(shape, dtype):
    x = 3 * torch.randn(shape, device="cuda", dtype=dtype)
    check_function(lambda x: functional.softmax(x, -1), lambda x: F.softmax(x, -1), x=x)


@pytest.mark.parametrize("dim", [0, 1, -2, 2])
def test_softmax_along_any_axis(device, dim):
    x = torch.randn(5, 9, 13, device=device)
    check_function(lambda x: functional.softmax(x, dim), lambda x: F.softmax(x, dim), x=x)
    assert functional.softmax(x, dim).is_contiguous()


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (1001, 2, 1),
        (77, 13, 1),
        (9, 3, 1),
        (33, 877, 1),
        (33, 301, 1),
        (33, 1027, 1),
        (47, 5599, 2),
        (3, 151_937, 1),
        (300, 5001, 1),
        (5, 21, 1000),
        (3, 700, 45),
        (1, 40_000, 3),
        (2, 3, 2),
    ],
    ids=short,
)
def test_softmax_of_narrow_wide_and_strided_lines(shape, dtype):
    x = 3 * torch.randn(shape, device="cuda", dtype=dtype)
    x[0, : shape[1] // 2] = -torch.inf
    check_function(lambda x: functional.softmax(x, 1), lambda x: F.softmax(x, 1), x=x)


def test_softmax_of_special_values_is_stocks(device):
    inf, nan = torch.inf, torch.nan
    x = torch.tensor([[-inf, 0, 1], [-inf] * 3, [inf, 0, 1], [nan, 0, 1], [3e38, -3e38, 0]])
    x = x.to(device)
    torch.testing.assert_close(functional.softmax(x, -1), F.softmax(x, -1), equal_nan=True)
    assert functional.softmax(x[0, 1], 0) == 1
    assert functional.softmax(x.half(), 1, dtype=torch.float32).dtype is torch.float32


def test_autocast_gives_stocks_dtypes(device):
    x = torch.randn(4, 16, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert functional.softmax(x, -1).dtype is F.softmax(x, -1).dtype
        assert functional.layer_norm(x, (16,)).dtype is F.layer_norm(x, (16,)).dtype


ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    ("shape", "rate"), [((77, 264), 0.0), ((5000, 520), 0.1), ((35, 101), 0.3)]
)
def test_bias_activation_dropout(shape, rate, name, dtype):
    seed = replay.next_seed()
    factors = replay.dropout_factors("activation", rate, seed, shape)
    options = name, replay.SITES.index("activation"), rate, seed

    class Kernels(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            ctx.save_for_backward(x, bias)
            return _C.activation_forward(x, bias, *options)

        @staticmethod
        def backward(ctx, grad):
            return _C.activation_backward(grad, *ctx.saved_tensors, *options)

    check_function(
        lambda x, bias: Kernels.apply(x, bias),
        lambda x, bias: (ACTIVATIONS[name](x + bias) * factors).to(x.dtype),
        x=3 * torch.randn(shape, device="cuda", dtype=dtype),
        bias=torch.randn(shape[1], device="cuda", dtype=dtype),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("disguise", [awkward, unaligned])
def test_strides_change_nothing(disguise):
    shapes = {"x": (6, 50, 72), "weight": (72,), "bias": (72,)}
    clean = {k: torch.randn(s, device="cuda", dtype=torch.bfloat16) for k, s in shapes.items()}
    disguised = {name: disguise(tensor) for name, tensor in clean.items()}
    for function in (norm_of(functional, (72,)), lambda x, w, b: functional.softmax(x * w + b, -1)):
        assert_identical(run_function(function, clean), run_function(function, disguised))
