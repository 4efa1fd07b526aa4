"""What the autograd functions share."""

from typing import Any

import torch
from torch import Tensor

from .._masks import Masks
from .._paths import KERNEL_DTYPES, autocast_dtype


def wanted_dtypes(ctx: Any, *tensors: Tensor | None) -> list[torch.dtype | None]:
    """For a function's leading arguments: the dtype of each gradient that is needed."""
    pairs = zip(tensors, ctx.needs_input_grad, strict=False)
    return [tensor.dtype if tensor is not None and needed else None for tensor, needed in pairs]


def cast_for_autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    dtype = autocast_dtype()
    if dtype is None:
        return tensors
    return tuple(t.to(dtype) if t.dtype in KERNEL_DTYPES else t for t in tensors)


def masks_to_save(masks: Masks) -> tuple[Tensor | None, Tensor | None]:
    """Copies the masks that stock copies, which users may therefore overwrite before backward."""
    padding, general = masks.padding, masks.general
    if general is not None and (general.dtype is torch.bool or general.is_inference()):
        general = _copy_unexpanded(general)
    return None if padding is None else padding.clone(), general


def _copy_unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())].clone()
