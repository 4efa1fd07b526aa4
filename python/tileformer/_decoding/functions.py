"""`quantize_kv`, `dequantize_kv` and `decode_attention`: their checks, and their choice of path."""

import math
from types import ModuleType

import torch
from torch import Tensor

from .. import _C
from .._dispatch.paths import choose
from .._runtime.tensors import needs_gradient
from .._runtime.tracing import through_operators
from . import kv_format
from . import operators as operators
from .kv_format import FORMATS, HALF_DTYPES, HEAD_SIZES, RowFormat, format_of
from .scoring import Scoring

_MOST_NEW_TOKENS = 8


def quantize_kv(x: Tensor, groups: int = 1) -> Tensor:
    """[B, T, Hkv, D] to `uint8` rows of `D/2 + 4*groups` bytes, each group with its own range.

    A group that holds NaN, or a value beyond float16's range, is stored as NaN.
    """
    kv_format.check_groups(groups)
    if not x.is_floating_point():
        raise TypeError(f"x is {x.dtype}, but must be floating point")
    if x.dim() != 4 or x.size(3) not in HEAD_SIZES:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be [B, T, Hkv, D] with D in {HEAD_SIZES}"
        )
    if choose(x).path == "stock":
        return kv_format.quantize(x.detach(), groups)
    return decoding_kernels().quantize_kv(x.detach(), groups)


def dequantize_kv(
    rows: Tensor, groups: int | None = None, *, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The inverse of `quantize_kv`. A row's length tells its groups; if given, they are checked."""
    if rows.dtype is not torch.uint8:
        raise TypeError(f"rows is {rows.dtype}, but must be torch.uint8")
    if not dtype.is_floating_point:
        raise TypeError(f"dtype is {dtype}, but must be floating point")
    format = format_of(rows.size(-1)) if rows.dim() > 0 else None
    if format is None or groups not in (None, format.groups):
        lengths = [length for length, known in FORMATS.items() if groups in (None, known.groups)]
        raise ValueError(
            f"rows has shape {tuple(rows.shape)}, but with groups={groups} a row's length must be "
            f"in {lengths}"
        )
    if choose(rows.new_empty(0, dtype=dtype), (rows,)).path == "stock":
        return kv_format.dequantize(rows, dtype)
    return decoding_kernels().dequantize_kv(rows, *format, dtype)


def decode_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, *, scale: float | None = None
) -> Tensor:
    """Attention of each sequence's newest tokens over its cache, which already holds them.

    `q` is [B, Tq, H, D], and so is the result. The caches are [B, T, Hkv, :], from `quantize_kv` or
    in `q`'s dtype. Query `i` sees the first `lengths[b] - (Tq - 1 - i)` rows, and gives zeros if
    there are none. `lengths` is int32, on the same device, and is clamped to the range 0 to T.
    """
    _check_queries(q)
    groups = _check_caches(q, k_cache, v_cache)
    if not isinstance(lengths, Tensor) or lengths.dtype is not torch.int32:
        found = lengths.dtype if isinstance(lengths, Tensor) else f"a {type(lengths).__name__}"
        raise TypeError(f"lengths is {found}, but must be a tensor of torch.int32")
    if lengths.shape != q.shape[:1]:
        raise ValueError(f"lengths has shape {tuple(lengths.shape)}, but must have ({q.size(0)},)")
    check_device(q.device, "q", k_cache=k_cache, v_cache=v_cache, lengths=lengths)
    if needs_gradient((q, k_cache, v_cache)):
        raise RuntimeError("decode_attention has no gradient; call it under torch.no_grad()")
    scale = softmax_scale(scale, q.size(3))
    if choose(q, (k_cache, v_cache, lengths)).path == "stock":
        return kv_format.attend(q, k_cache, v_cache, lengths, Scoring(scale))
    return decoding_kernels().decode_attention(q, k_cache, v_cache, lengths, groups, scale)


def decoding_kernels() -> ModuleType:
    return operators if through_operators() else _C


def softmax_scale(scale: float | None, head_size: int) -> float:
    return 1 / math.sqrt(head_size) if scale is None else float(scale)


def check_device(device: torch.device, owner: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise RuntimeError(f"{name} is on {tensor.device}, but {owner} is on {device}")


def _check_queries(q: Tensor) -> None:
    if q.dtype not in HALF_DTYPES:
        raise TypeError(f"q is {q.dtype}, but must be torch.bfloat16 or torch.float16")
    if q.dim() != 4 or not 1 <= q.size(1) <= _MOST_NEW_TOKENS or q.size(3) not in HEAD_SIZES:
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but must be [B, Tq, H, D] with Tq from 1 to "
            f"{_MOST_NEW_TOKENS} and D in {HEAD_SIZES}"
        )


def _check_caches(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> int:
    """Returns their groups, or 0 for 16-bit rows."""
    if k_cache.dtype != v_cache.dtype or k_cache.dtype not in (torch.uint8, q.dtype):
        raise TypeError(
            f"k_cache is {k_cache.dtype} and v_cache is {v_cache.dtype}, but both must be "
            f"torch.uint8, or both q's {q.dtype}"
        )
    batch, _, heads, size = q.shape
    shape = k_cache.shape
    if len(shape) != 4 or v_cache.shape != shape or shape[0] != batch:
        raise ValueError(
            f"k_cache has shape {tuple(shape)} and v_cache has {tuple(v_cache.shape)}, but both "
            f"must have one shape, [B, T, Hkv, :], with q's B of {batch}"
        )
    if shape[2] == 0 or heads % shape[2] != 0:
        raise ValueError(f"the caches have {shape[2]} heads, which must divide q's {heads}")
    format = format_of(shape[3]) if k_cache.dtype is torch.uint8 else RowFormat(shape[3], 0)
    if format is None or format.head_size != size:
        lengths = [length for length, known in FORMATS.items() if known.head_size == size]
        raise ValueError(
            f"the caches' rows have length {shape[3]}, but q's head size needs {size} 16-bit "
            f"elements, or a number of bytes in {lengths}"
        )
    return format.groups
