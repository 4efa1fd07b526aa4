"""What the autograd functions share."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _C
from .._masks import Masks
from .._operators import kernels as operators
from .._paths import KERNEL_DTYPES, autocast_dtype, unusual_tensor
from .._reference import kernels as reference


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """Autograd saves no tensor that was made under `inference_mode`, so such a one is copied."""
    ctx.save_for_backward(
        *[t.clone() if t is not None and t.is_inference() else t for t in tensors]
    )


def kernels_for(planned: ModuleType, *grads: Tensor | None) -> Any:
    """Where a backward runs. `planned` is `_C` or the operators, whichever its forward ran on."""
    if torch.is_grad_enabled():  # create_graph=True
        return reference
    if torch.compiler.is_dynamo_compiling():  # compiled autograd
        return operators
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return reference
    for grad in grads:
        if grad is not None and torch._C._functorch.is_legacy_batchedtensor(grad):
            return reference
    if planned is _C and (torch._C._len_torch_dispatch_stack() or unusual_tensor(grads)):
        return reference
    return planned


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
