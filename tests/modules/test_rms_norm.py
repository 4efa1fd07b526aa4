"""`RMSNorm` beside stock's. tests/kernels/test_row_kernels.py has the kernels' shapes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from support.accuracy import DTYPES, assert_identical, short
from support.layers import PRECISIONS, check_module, converted, randomised, run_module
from tileformer._ops.reference.kernels import rms_norm_backward

pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype")


def stock_norm(device, shape=24, **options):
    return randomised(nn.RMSNorm(shape, device=device, **options))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "options", [{}, {"shape": (5, 24)}, {"elementwise_affine": False}], ids=str
)
def test_it_is_accurate(device, precision, options):
    dtype, autocast = PRECISIONS[precision]
    stock = stock_norm(device, eps=0.1, **options).to(dtype)
    x = torch.randn(3, 5, 24, device=device, dtype=dtype) + 1
    check_module(stock, x, autocast=autocast)
    (row,) = tileformer.explain(converted(stock), x)
    assert row.path == ("kernels" if device == "cuda" else "stock")


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_the_default_eps_is_stocks(device, dtype):
    stock = stock_norm(device, dtype=dtype)
    x = (3e-4 * torch.randn(7, 24, device=device)).to(dtype)  # whose squares are about eps
    torch.testing.assert_close(converted(stock)(x), stock(x), atol=1e-2, rtol=2e-2)


@pytest.mark.parametrize("autocast", [False, True])
def test_any_two_dtypes_give_stocks(device, autocast):
    for input_dtype in DTYPES:
        for weight_dtype in (*DTYPES, torch.float64):
            stock = stock_norm(device, dtype=weight_dtype)
            x = torch.randn(7, 24, device=device, dtype=input_dtype)
            sides = converted(stock), stock
            results = [
                run_module(m, x, autocast=torch.bfloat16 if autocast else None) for m in sides
            ]
            torch.testing.assert_close(*results, atol=0.1, rtol=0.05)


def test_bad_shapes_raise(device):
    x = torch.randn(7, 24, device=device)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        tileformer.RMSNorm(23, device=device)(x)
    with pytest.raises(RuntimeError, match="weight"):
        tileformer.functional.rms_norm(x, (24,), x[0, :23])


def penalty_gradients(norm, x):
    x = x.detach().requires_grad_()
    first = torch.autograd.grad(norm(x).sin().sum(), (x, norm.weight), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), (x, norm.weight))


def test_second_derivatives(device):
    stock, x = stock_norm(device, eps=0.3), torch.randn(3, 5, 24, device=device)
    expected = penalty_gradients(copy.deepcopy(stock).double(), x.double())
    found = penalty_gradients(converted(stock), x)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, check_dtype=False)


def test_the_reference_backward_has_the_right_derivative():
    """It is what a GPU runs under `create_graph=True`, from the statistics that were saved."""
    x, grad = (torch.randn(3, 5, 24, requires_grad=True) for _ in range(2))
    weight = torch.randn(24, requires_grad=True)
    statistics = F.pad((x.square().mean(-1) + 0.3).rsqrt().reshape(-1, 1), (2, 1))
    ours = rms_norm_backward(grad, x, statistics, weight, True, torch.float32, None)[:2]
    stock = torch.autograd.grad(F.rms_norm(x, (24,), weight, 0.3), (x, weight), grad, True, True)
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    penalties = (sum(g.square().sum() for g in side) for side in (ours, stock))
    second = [torch.autograd.grad(penalty, (x, weight, grad)) for penalty in penalties]
    torch.testing.assert_close(*second, atol=1e-3, rtol=1e-3)


def test_a_jagged_tensor(device):
    stock, rows = stock_norm(device), torch.randn(9, 24, device=device)
    nested = torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 9], device=device))
    torch.testing.assert_close(converted(stock)(nested).values(), stock(rows))


def test_graphs(device):
    ours = converted(nn.Sequential(stock_norm(device)))
    x = torch.randn(3, 5, 24, device=device)
    expected = ours(x)
    traced, program = torch.fx.symbolic_trace(ours), torch.export.export(ours, (x,))
    assert [node.op for node in traced.graph.nodes][1:-1] == ["call_module"]
    assert ("tileformer.rms_norm_forward" in str(program.graph)) == (device == "cuda")
    for graph in (traced, program.module(), torch.jit.script(ours)):
        torch.testing.assert_close(graph(x), expected)
    torch.compiler.reset()
    eager = run_module(ours, x)
    ours.compile(backend="aot_eager" if device == "cuda" else "eager", fullgraph=True, dynamic=True)
    assert_identical(run_module(ours, x), eager)


def test_convert_and_revert():
    model = nn.Sequential(nn.RMSNorm(8))
    assert tileformer.explain(model, torch.randn(8))[0].path == "stock"
    assert type(tileformer.convert(model)[0]) is tileformer.RMSNorm
    assert type(tileformer.revert(model)[0]) is nn.RMSNorm
