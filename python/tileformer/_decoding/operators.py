"""The key-value cache's operators, with the names and arguments that they have in `_C`."""

import torch
from torch import Tensor, dtype

from .. import _C
from .._ops.operators.library import define
from .kv_format import RowFormat


def _fake_quantize(x: Tensor, groups: int) -> Tensor:
    return x.new_empty(*x.shape[:3], RowFormat(x.size(3), groups).bytes, dtype=torch.uint8)


def _fake_dequantize(rows: Tensor, head_size: int, groups: int, to: dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], head_size), dtype=to)


quantize_kv = define(
    "quantize_kv", "(Tensor x, int groups) -> Tensor", _C.quantize_kv, _fake_quantize
)
dequantize_kv = define(
    "dequantize_kv",
    "(Tensor rows, int head_size, int groups, ScalarType to) -> Tensor",
    _C.dequantize_kv,
    _fake_dequantize,
)
decode_attention = define(
    "decode_attention",
    "(Tensor q, Tensor keys, Tensor values, Tensor lengths, int groups, float scale) -> Tensor",
    _C.decode_attention,
    lambda q, *_: q.new_empty(q.shape),
)
