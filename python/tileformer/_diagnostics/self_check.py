"""A layer's output and gradients, judged by the accuracy rule against stock's in float64."""

import contextlib
import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._conversion.convert import convert
from .._dispatch.controls import strict
from .._runtime.tensors import KERNEL_DTYPES
from .explain import explain

_WIDTH, _HEADS, _LENGTH = 256, 4, 200


class Outcome(NamedTuple):
    case: str
    passed: bool
    detail: str


def self_check() -> Iterator[Outcome]:
    """On the current GPU in each of the kernels' dtypes, or else on the CPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in KERNEL_DTYPES if device == "cuda" else (torch.float32,):
        case = f"{str(dtype).removeprefix('torch.')} on {device}"
        try:
            yield Outcome(case, *_check(device, dtype))
        except RuntimeError as error:
            yield Outcome(case, False, str(error))


def _check(device: str, dtype: torch.dtype) -> tuple[bool, str]:
    torch.manual_seed(0)
    batch = 64 if device == "cuda" else 2  # enough tokens for the fused GEMMs
    stock = nn.TransformerEncoderLayer(
        _WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True, device=device, dtype=dtype
    )
    x, grad = torch.randn(2, batch, _LENGTH, _WIDTH, device=device, dtype=dtype)
    padding = (torch.arange(_LENGTH) >= torch.randint(1, _LENGTH, (batch, 1))).to(device)

    def results(layer: nn.Module, dtype: torch.dtype) -> list[Tensor]:
        leaf = x.to(dtype, copy=True).requires_grad_()
        output = layer(leaf, src_key_padding_mask=padding)
        return [output, *torch.autograd.grad(output, [leaf, *layer.parameters()], grad.to(dtype))]

    with sdpa_kernel(SDPBackend.MATH):
        exact = results(copy.deepcopy(stock).double(), torch.float64)
        stocks = results(stock, dtype)
    with strict() if device == "cuda" else contextlib.nullcontext():
        ours = results(convert(stock), dtype)
        choice = explain(stock, x)[0]

    our_errors, stock_errors = (
        torch.stack([(a - b).norm() / b.norm() for a, b in zip(side, exact, strict=True)])
        for side in (ours, stocks)
    )
    passed = bool((our_errors <= 2 * stock_errors + 2 * torch.finfo(dtype).eps).all())
    route = f"{choice.path} path" + (choice.attention and f", {choice.attention} attention")
    return passed, f"{route}; error {our_errors.max():.1e}, stock's {stock_errors.max():.1e}"
