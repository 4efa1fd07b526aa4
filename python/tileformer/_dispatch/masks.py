"""The modules' masks: checking them, and giving them the four axes of the scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.masks import Masks
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import warn


class MaskNames(NamedTuple):
    """What the caller's arguments are called, for error messages."""

    padding: str
    general: str
    pair: str = ""  # in the warning about two dtypes, if stock's has other names: users filter it


class ScoreShape(NamedTuple):
    batch: int | None  # None for unbatched input
    heads: int
    queries: int
    keys: int


def check_dtypes(
    input: Tensor, padding: Tensor | None, general: Tensor | None, names: MaskNames
) -> None:
    for mask, name in ((padding, names.padding), (general, names.general)):
        if mask is None or mask.dtype in (torch.bool, torch.float32, input.dtype):
            continue
        if not mask.is_floating_point():
            raise AssertionError(
                f"only bool and floating types of {name} are supported, but it is {mask.dtype}"
            )
        autocast = autocast_dtype(input.device.type)  # which casts every type but float64
        if autocast is None or (mask.dtype is torch.float64 and autocast is not torch.float64):
            raise RuntimeError(
                f"{name} is {mask.dtype}, but must be bool, float32 or the input's {input.dtype}"
            )
    if padding is None or general is None:
        return
    if (padding.dtype is torch.bool) != (general.dtype is torch.bool):
        pair = names.pair or f"{names.padding} and {names.general}"
        warn(f"Support for mismatched {pair} is deprecated. Use same type for both instead.", 3)


def arrange(
    shape: ScoreShape,
    padding: Tensor | None,
    general: Tensor | None,
    names: MaskNames,
    *,
    is_causal: bool,
    need_weights: bool = False,
) -> Masks:
    """Checks the shapes, and settles `is_causal` beside a mask as stock does."""
    batch = 1 if shape.batch is None else shape.batch
    if padding is not None:
        expected = (shape.keys,) if shape.batch is None else (batch, shape.keys)
        if padding.shape != expected:
            raise AssertionError(
                f"{names.padding} has shape {tuple(padding.shape)}, but must have {expected}"
            )
        padding = padding.view(batch, 1, 1, shape.keys)
    if general is None:
        return Masks(padding, None, is_causal)

    shared = (shape.queries, shape.keys)
    per_head = (batch * shape.heads, *shared)
    if general.shape != (shared if general.dim() == 2 else per_head):
        wrong_size_only = general.dim() == 2 or (general.dim() == 3 and shape.batch is not None)
        raise (RuntimeError if wrong_size_only else AssertionError)(
            f"{names.general} has shape {tuple(general.shape)}, "
            f"but must have {shared} or {per_head}"
        )
    if is_causal and padding is None and not need_weights:
        return Masks(None, None, True)
    leading = (1, 1) if general.dim() == 2 else (batch, shape.heads)
    return Masks(padding, general.view(*leading, *shared), False)
