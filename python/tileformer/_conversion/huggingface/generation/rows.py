"""The keys and values that a layer of a `HuggingFaceCache` is given, and getting them back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._decoding import kv_format
from ...._decoding.layer_cache import LayerCache
from ...._runtime.tensors import autocast_dtype
from .masks import fit


class Rows(NamedTuple):
    batch: int
    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device


def guess_rows(config: Any, batch: int, dtype: torch.dtype, device: torch.device) -> Rows | None:
    def first(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    heads, width = first("decoder_attention_heads", "num_attention_heads"), first("hidden_size")
    if not (isinstance(heads, int) and isinstance(width, int)):
        return None
    key_heads = first("decoder_attention_heads", "num_key_value_heads") or heads
    size = first("head_dim", "d_kv") or width // heads
    return Rows(batch, key_heads, size, autocast_dtype(device.type) or dtype, device)


def unpack(store: LayerCache, name: str, positions: int, padding: Tensor | None) -> Tensor:
    """The "keys" or "values" of a layer without a window, with zeros for padding.

    They are float32, and [batch, heads, positions, size].
    """
    format, rows = store.format, getattr(store, name)[:, :positions]
    x = kv_format.dequantize(rows, torch.float32) if format.groups else rows.float()
    if name == "keys":
        x = kv_format.rotate(x) if format.rotate else x
        x = x if store.centres is None else x + store.centres[:, None]
    if padding is not None:
        hidden = fit(padding, positions)[:, :, None, None]
        places = ((~hidden).cumsum(1) - 1).clamp(min=0)
        x = x.take_along_dim(places, 1).masked_fill(hidden, 0.0)
    return x[..., : format.head_size].transpose(1, 2)
