"""Each kernel as an autograd function.

Where `torch.nn.functional` has the operation, the arguments are the same. Where the kernels cannot
run, PyTorch's operators give the same result.
"""

from collections.abc import Sequence as _Sequence

import torch as _torch
from torch import Tensor as _Tensor

from ._decoding.functions import decode_attention, dequantize_kv, quantize_kv
from ._dispatch.attention import attention
from ._dispatch.linear import linear
from ._dispatch.paths import choose as _choose
from ._dispatch.sdpa import scaled_dot_product_attention
from ._ops import norm as _norm
from ._ops import products as _products
from ._ops import softmax as _softmax
from ._ops import transform as _transform
from ._ops.reference import kernels as _reference
from ._runtime import internals as _internals

__all__ = [
    "attention",
    "attention_context",
    "attention_scores",
    "decode_attention",
    "dequantize_kv",
    "layer_norm",
    "linear",
    "quantize_kv",
    "rms_norm",
    "scaled_dot_product_attention",
    "softmax",
    "transform4d_0213",
    "transform_0213",
]


def _on_stock(input: _Tensor, *others: _Tensor | None) -> bool:
    """If so, not by way of `torch.nn.functional`, in which these functions may have been put."""
    return _choose(input, others).path == "stock"


def layer_norm(
    input: _Tensor,
    normalized_shape: _Sequence[int],
    weight: _Tensor | None = None,
    bias: _Tensor | None = None,
    eps: float = 1e-5,
) -> _Tensor:
    """As `torch.nn.functional.layer_norm`."""
    normalise = _torch.layer_norm if _on_stock(input, weight, bias) else _norm.layer_norm
    return normalise(input, normalized_shape, weight, bias, eps)


def rms_norm(
    input: _Tensor,
    normalized_shape: _Sequence[int],
    weight: _Tensor | None = None,
    eps: float | None = None,
) -> _Tensor:
    """As `torch.nn.functional.rms_norm`."""
    normalise = _torch.rms_norm if _on_stock(input, weight) else _norm.rms_norm
    return normalise(input, normalized_shape, weight, eps)


def softmax(
    input: _Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _torch.dtype | None = None
) -> _Tensor:
    """As `torch.nn.functional.softmax`."""
    if dim is None:
        dim = _internals.implicit_softmax_axis("softmax", input.dim(), _stacklevel)
    if dtype is not None:
        input = input.to(dtype)
    if _on_stock(input):
        return input.softmax(dim, dtype=dtype)
    return _softmax.softmax(input, dim, follow_autocast=dtype is None)


def transform_0213(x: _Tensor, heads: int, count: int = 1, bias: _Tensor | None = None) -> _Tensor:
    """Adds `bias` to `x` of shape [B, S, count*H*N], and returns it as [count, B, H, S, N]."""
    if x.dim() != 3 or heads < 1 or count < 1 or x.size(2) % (count * heads) != 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be [B, S, count*H*N] "
            f"with count={count} and heads={heads}, both positive"
        )
    if bias is not None:
        if bias.shape != x.shape[2:]:
            raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have ({x.size(2)},)")
        bias = bias.to(x.dtype)
    return (_reference if _on_stock(x, bias) else _transform).to_heads(x, heads, count, bias)


def transform4d_0213(x: _Tensor) -> _Tensor:
    """The inverse of `transform_0213`: [count, B, H, S, N] or [B, H, S, N] to [B, S, count*H*N]."""
    if x.dim() not in (4, 5):
        raise ValueError(
            f"x has shape {tuple(x.shape)}, but must be [count, B, H, S, N] or [B, H, S, N]"
        )
    return (_reference if _on_stock(x) else _transform).to_tokens(x if x.dim() == 5 else x[None])


def attention_scores(q: _Tensor, k: _Tensor, scale: float) -> _Tensor:
    """`scale * q @ k.mT`, on [B, H, S, N] tensors."""
    _check_product("q", q, "k", k, shared_axis=3)
    if _on_stock(q, k):
        return scale * q @ k.mT
    return _products.product(q, k, transpose_second=True, scale=scale)


def attention_context(probs: _Tensor, v: _Tensor) -> _Tensor:
    """`probs @ v`, on [B, H, S, S] and [B, H, S, N] tensors."""
    _check_product("probs", probs, "v", v, shared_axis=2)
    if _on_stock(probs, v):
        return probs @ v
    return _products.product(probs, v, transpose_second=False, scale=1.0)


def _check_product(a_name: str, a: _Tensor, b_name: str, b: _Tensor, shared_axis: int) -> None:
    if a.dim() == b.dim() == 4 and a.shape[:2] == b.shape[:2] and a.size(3) == b.size(shared_axis):
        return
    raise ValueError(
        f"{a_name} has shape {tuple(a.shape)} and {b_name} has {tuple(b.shape)}, but both must "
        f"have four axes, the same first two, and {a_name}.size(3) == {b_name}.size({shared_axis})"
    )
