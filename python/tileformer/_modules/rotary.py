"""Rotary positions for `TransformerBlock`: the tables of cosines and sines, and applying them.

No module holds a table, so `.to()`, `meta`, `state_dict` and pickles have none to get wrong. All
blocks with the same frequencies share them here.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._decoding.cache import KVCache
from .._dispatch.readback import read_once
from .._ops.masks import Rotation
from .._runtime.internals import is_transformed
from .._runtime.tensors import KERNEL_DTYPES, unusual_tensor
from .._runtime.tracing import through_operators

_SHORTEST_TABLE = 256
_LONGEST_TABLE_FOR_STEPS = 2**17  # later positions are worked out in each step


class _Spectrum(NamedTuple):
    theta: float
    size: int
    dtype: torch.dtype
    device: torch.device


class _Table(NamedTuple):
    length: int
    frequencies: Tensor
    values: Tensor  # [cosines and sines, positions, 1, size]


_longest: dict[_Spectrum, _Table] = {}
# A CUDA graph may still read an outgrown one. Lengths double, so these at most double the memory.
_every_table: list[_Table] = []
# The layers of a step get the very same views, and so pack them once.
_last_views: dict[_Spectrum, tuple[int, Rotation]] = {}


def rotation_for(
    asker: nn.Module, x: Tensor, positions: Tensor | None, theta: float, size: int
) -> Rotation:
    """For `x` of [batch, length, width]. Without `positions`, they count from 0."""
    length = x.size(1)
    spectrum = _spectrum(x, theta, size)
    if positions is not None:
        _check_positions(positions, x)
    if _is_abstract(x, positions):
        positions = torch.arange(length, device=x.device) if positions is None else positions
        return _rotation(positions, _frequencies(spectrum))
    if positions is not None:
        frequencies = _table(spectrum, 0).frequencies
        return read_once(asker, positions, lambda: _rotation(positions, frequencies), str(spectrum))
    last = _last_views.get(spectrum)
    if last is not None and last[0] == length:
        return last[1]
    table = _table(spectrum, length)
    views = Rotation(*(whole[None, :length, 0] for whole in table.values))
    if table is _longest.get(spectrum):
        _last_views[spectrum] = length, views
    return views


def rotation_after(
    cache: KVCache, x: Tensor, padding: Tensor | None, theta: float, size: int
) -> Rotation:
    """For the tokens that follow a cache's. It leaves padding out, so that takes up no position."""
    layer, (batch, length, _), spectrum = cache._layers[0], x.shape, _spectrum(x, theta, size)
    if layer.sizes[0] != batch or layer.device != spectrum.device:
        raise ValueError(
            f"the cache has {layer.sizes[0]} sequences on {layer.device}, but x has {batch} on "
            f"{x.device}"
        )
    if _is_abstract(x, None):
        lengths, frequencies = cache.lengths, _frequencies(spectrum)
    else:
        lengths, bound = layer.lengths, layer.length_bound()
        is_listed = bound < _LONGEST_TABLE_FOR_STEPS
        table = _table(spectrum, bound + 1 if is_listed else 0)
        if is_listed and length == 1:  # one launch
            return Rotation(*table.values.index_select(1, lengths).unbind())
        frequencies = table.frequencies
    positions = lengths[:, None]
    if length != 1 and padding is None:
        positions = positions + torch.arange(length, device=x.device)
    elif length != 1 and padding is not None:
        positions = positions + (~padding).cumsum(1) - 1
    return _rotation(positions, frequencies)


def checked_rotation(tables: tuple[Tensor, Tensor], x: Tensor, size: int) -> Rotation:
    """The caller's own `position_embeddings`, with three axes and a dtype that the kernels take."""
    is_pair = isinstance(tables, (tuple, list)) and len(tables) == 2
    if not (is_pair and all(isinstance(t, Tensor) and t.is_floating_point() for t in tables)):
        raise TypeError("position_embeddings must be (cos, sin), two floating point tensors")
    cos, sin = tables
    fits = cos.shape == sin.shape and _fits_tokens(cos.shape[:-1], x)
    if not fits or cos.size(-1) % 2 or not 0 < cos.size(-1) <= size:
        raise ValueError(
            f"position_embeddings have shapes {tuple(cos.shape)} and {tuple(sin.shape)}, but both "
            f"must be {_token_shapes(x)}, and then an even number of features, at most {size}"
        )
    for table in tables:
        _check_device(table, x, "position_embeddings")
    if x.dtype in KERNEL_DTYPES and (cos.dtype is not sin.dtype or cos.dtype not in KERNEL_DTYPES):
        cos, sin = cos.float(), sin.float()
    return Rotation(cos, sin) if cos.dim() == 3 else Rotation(cos[None], sin[None])


def rotate(heads: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
    """On [batch, length, heads, size], in float32 or wider."""
    cos, sin = (table[:, :, None] for table in rotation)
    heads = heads.to(torch.promote_types(heads.dtype, torch.float32))
    size = cos.size(-1)
    a, b, rest = heads.split([size // 2, size // 2, heads.size(-1) - size], -1)
    turned = heads[..., :size] * cos + torch.cat([-b, a], -1) * sin
    return torch.cat([turned, rest], -1) if rest.size(-1) else turned


def _spectrum(x: Tensor, theta: float, size: int) -> _Spectrum:
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    return _Spectrum(theta, size, dtype, x.device)


def _frequencies(spectrum: _Spectrum) -> Tensor:
    """[size]: both halves of a head have the same ones."""
    theta, size, dtype, device = spectrum
    steps = torch.arange(0, size, 2, dtype=dtype, device=device)
    return (1.0 / theta ** (steps / size)).repeat(2)


def _rotation(positions: Tensor, frequencies: Tensor) -> Rotation:
    angles = (positions if positions.dim() == 2 else positions[None])[..., None] * frequencies
    return Rotation(angles.cos(), angles.sin())


def _table(spectrum: _Spectrum, length: int) -> _Table:
    """Of at least that length."""
    known, device = _longest.get(spectrum), spectrum.device
    if known is not None and known.length >= length:
        return known
    length = max(_SHORTEST_TABLE, 1 << (length - 1).bit_length())
    with torch.inference_mode(False):  # or no later call could save it for a backward
        frequencies = _frequencies(spectrum)
        values = torch.stack(_rotation(torch.arange(length, device=device)[:, None], frequencies))
    table = _Table(length, frequencies, values)
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # it has no values until a replay
                return table
            torch.cuda.current_stream().synchronize()  # any stream may read it from now on
    _every_table.append(table)
    _longest[spectrum] = table
    return table


def _is_abstract(x: Tensor, positions: Tensor | None) -> bool:
    """Whether a tensor made beside these could be of no use in another call."""
    if through_operators() or torch.jit.is_tracing():
        return True
    return x.is_meta or is_transformed() or unusual_tensor((x, positions)) is not None


def _check_positions(positions: Tensor, x: Tensor) -> None:
    if not isinstance(positions, Tensor) or positions.dtype not in (torch.int64, torch.int32):
        found = positions.dtype if isinstance(positions, Tensor) else type(positions).__name__
        raise TypeError(f"positions is {found}, but must be a tensor of torch.int64 or torch.int32")
    if not _fits_tokens(positions.shape, x):
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}, but must be {_token_shapes(x)}"
        )
    _check_device(positions, x, "positions")


def _fits_tokens(shape: torch.Size, x: Tensor) -> bool:
    if len(shape) == 2 and (shape[0] == x.size(0) or shape[0] == 1):
        return shape[1] == x.size(1)
    return len(shape) == 1 and shape[0] == x.size(1)


def _token_shapes(x: Tensor) -> str:
    batch, length, _ = x.shape
    return f"({batch}, {length}), (1, {length}) or ({length},)"


def _check_device(tensor: Tensor, x: Tensor, name: str) -> None:
    if tensor.device != x.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but must be on x's device, {x.device}")
