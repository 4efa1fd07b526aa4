"""`quantize_kv` and `dequantize_kv`: the documented bytes, the same on every device."""

import math
import struct

import pytest
import torch

from support.accuracy import DTYPES, awkward, short
from support.decoding import elements
from tileformer._decoding import kv_format
from tileformer.functional import dequantize_kv, quantize_kv

each_format = pytest.mark.parametrize(("size", "groups"), kv_format.FORMATS.values())


def varied_rows(size, dtype=torch.float32):
    """From float16's subnormals to near its top, some far from zero."""
    x = torch.randn(3, 41, 2, size) + torch.randn(3, 41, 2, 1) ** 3
    return (x * torch.logspace(-9, 2.5, 41)[:, None, None]).to(dtype)


def test_the_bytes_are_as_documented(device):
    codes = torch.arange(32) % 16
    x = torch.cat([codes * 0.5 - 3, (15 - codes) * 2.0 + 1]).view(1, 1, 1, 64)
    rising = bytes([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE])
    expected = struct.pack("<4e", 0.5, -3, 2, 1) + 2 * rising + 2 * bytes(255 - b for b in rising)
    rows = quantize_kv(x.to(device), groups=2)
    assert bytes(rows.flatten().tolist()) == expected
    assert torch.equal(dequantize_kv(rows).cpu(), x)


@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_the_error_is_at_most_half_a_step(device, size, groups, dtype):
    x = varied_rows(size, dtype).to(device)
    rows = quantize_kv(x, groups)
    assert rows.shape == (3, 41, 2, size // 2 + 4 * groups) and rows.dtype is torch.uint8
    grouped = x.double().unflatten(-1, (groups, -1))
    spread = grouped.amax(-1) - grouped.amin(-1) + grouped.amin(-1).abs() * 2**-10
    error = (elements(rows) - x).unflatten(-1, (groups, -1)).abs().amax(-1)
    assert (error <= spread / 30 * 1.002 + 2**-24).all()
    assert torch.equal(dequantize_kv(rows, groups, dtype=dtype), elements(rows).float().to(dtype))


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_the_kernel_writes_the_same_bytes_as_the_cpu(size, groups, dtype):
    x = varied_rows(size, dtype)
    x[0, :6, 0, 3] = torch.tensor([math.nan, math.inf, -math.inf, 7e4, -7e4, 65504])
    x[1, :4, 0] = torch.tensor([0.0, -0.0, 0.1, -5.0])[:, None]
    expected = kv_format.quantize(x, groups)
    assert torch.equal(quantize_kv(x.cuda(), groups).cpu(), expected)
    assert torch.equal(kv_format.quantize(x.cuda(), groups).cpu(), expected)


@pytest.mark.parametrize("value", [0.0, 1.0, -0.1, 65504.0, -65504.0, 6e-8])
def test_constant_rows_are_exact(device, value):
    x = torch.full((1, 2, 1, 64), value, dtype=torch.float16, device=device)
    assert torch.equal(dequantize_kv(quantize_kv(x), dtype=torch.float16), x)


def test_the_whole_range_of_float16_stays_finite(device):
    x = torch.tensor([-65504.0, 65504.0], device=device).half().repeat(32).view(1, 1, 1, 64)
    assert torch.equal(dequantize_kv(quantize_kv(x), dtype=torch.float16), x)


@pytest.mark.parametrize("value", [65505.0, -1e5, 1e38, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_a_value_beyond_float16_makes_its_group_nan(device, value, dtype):
    x = torch.randn(1, 2, 1, 64, device=device)
    x[0, 1, 0, 37] = value
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[0, 1, 0, 32:48] = True
    assert torch.equal(dequantize_kv(quantize_kv(x, 4), dtype=dtype).isnan(), expected)


def test_any_layout(device):
    x = varied_rows(64, torch.bfloat16).to(device)
    rows = quantize_kv(x)
    for same in (awkward(x), x.transpose(1, 2).contiguous().transpose(1, 2), x.float()):
        assert torch.equal(quantize_kv(same), rows) and quantize_kv(same).is_contiguous()
    assert torch.equal(dequantize_kv(awkward(rows)), dequantize_kv(rows))
    assert torch.equal(dequantize_kv(rows[1, 2, 1]), dequantize_kv(rows)[1, 2, 1])
    assert dequantize_kv(quantize_kv(x[:, :0])).shape == (3, 0, 2, 64)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: quantize_kv(x, 3), ValueError, "groups is 3"),
        (lambda x: quantize_kv(x[..., :48]), ValueError, "D in"),
        (lambda x: quantize_kv(x[0]), ValueError, "x has shape"),
        (lambda x: quantize_kv(x.int()), TypeError, "floating point"),
        (lambda x: dequantize_kv(x), TypeError, "torch.uint8"),
        (lambda x: dequantize_kv(x.byte()), ValueError, "a row's length"),
        (lambda x: dequantize_kv(quantize_kv(x), 2), ValueError, "groups=2"),
    ],
)
def test_bad_arguments_are_named(device, call, error, cause):
    with pytest.raises(error, match=cause):
        call(torch.randn(1, 2, 1, 64, device=device))
