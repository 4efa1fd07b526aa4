"""What the autograd functions share."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._runtime.internals import count_dispatch_modes, is_batched_gradient, is_transformed
from .._runtime.tensors import KERNEL_DTYPES, autocast_dtype, unusual_tensor
from .operators import kernels as operators
from .reference import kernels as reference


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
    if is_transformed():
        return reference
    for grad in grads:
        if grad is not None and is_batched_gradient(grad):
            return reference
    if planned is _C and (count_dispatch_modes() or unusual_tensor(grads)):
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
    return tuple(
        [t if t.dtype is dtype or t.dtype not in KERNEL_DTYPES else t.to(dtype) for t in tensors]
    )
