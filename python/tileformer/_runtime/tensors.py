"""What can be done with a tensor, in the state that PyTorch is in."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .internals import FakeTensor, has_functorch_transform, is_making_fx_graph

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def autocast_dtype(device_type: str = "cuda") -> torch.dtype | None:
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def can_read_back(tensor: Tensor) -> bool:
    """Whether the tensor has values now, and no graph is being made that would hold them fixed."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_making_fx_graph()
        or has_functorch_transform()
        or tensor.is_meta
        or unusual_tensor((tensor,))
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def count_edits(tensor: Tensor) -> int:
    """Those made in place. An inference tensor counts none."""
    return 0 if tensor.is_inference() else tensor._version


def unusual_tensor(tensors: Iterable[Tensor | None]) -> str | None:
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TENSORS and not _is_exports_stand_in(tensor):
            return f"a tensor is a {type(tensor).__name__}, not a plain Tensor"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
    return None


def _is_exports_stand_in(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and torch.compiler.is_compiling()
