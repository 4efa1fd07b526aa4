"""The cache's kernels as `torch.ops.tileformer`, for torch.compile and torch.export."""

import torch
from torch import Tensor

from . import _C
from ._kv_format import RowFormat


@torch.library.custom_op("tileformer::quantize_kv", mutates_args=(), device_types="cuda")
def quantize_kv(x: Tensor, groups: int) -> Tensor:
    return _C.quantize_kv(x, groups)


@quantize_kv.register_fake
def _(x: Tensor, groups: int) -> Tensor:
    return x.new_empty(*x.shape[:3], RowFormat(x.size(3), groups).bytes, dtype=torch.uint8)


@torch.library.custom_op("tileformer::dequantize_kv", mutates_args=(), device_types="cuda")
def dequantize_kv(rows: Tensor, head_size: int, groups: int, dtype: torch.dtype) -> Tensor:
    return _C.dequantize_kv(rows, head_size, groups, dtype)


@dequantize_kv.register_fake
def _(rows: Tensor, head_size: int, groups: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], head_size), dtype=dtype)


@torch.library.custom_op("tileformer::decode_attention", mutates_args=(), device_types="cuda")
def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, groups: int, scale: float
) -> Tensor:
    return _C.decode_attention(q, k_cache, v_cache, lengths, groups, scale)


@decode_attention.register_fake
def _(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, groups: int, scale: float
) -> Tensor:
    return q.new_empty(q.shape)
