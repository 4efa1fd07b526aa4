"""A mask of known structure, which is built only if a model reads it.

To a model it is the dense mask, and our attention goes by the structure while it is unchanged. It
also stands where "sdpa" would leave a causal mask out: some models do not make up for that, and see
future tokens.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.internals import forbid_reading, tree_map_only, without_subclass_functions
from .mask_structure import EVERYTHING, Structure

_MOST_SCORES_HELD = 2048 * 2048
_UNREAD = "tileformer has not built this long mask; pass on `mask.clone()`, which builds it"
# What models ask about a mask, and torch.compile about an input. Anything else builds the mask.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "_base"),
    *("is_cuda", "is_leaf", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
)
_METHODS = (
    *("size", "dim", "get_device", "stride", "storage_offset", "untyped_storage"),
    *("is_floating_point", "is_conj", "is_neg", "_is_view"),
)
_READS_NO_VALUE = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    torch.is_floating_point,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)


class LazyMask(Tensor):
    """[batch, 1, queries, keys], in which True keeps."""

    _structure: Structure
    _dense: Tensor | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _READS_NO_VALUE:
            with without_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(mask := args[0], LazyMask) and mask._dense is None:
            # Checkpointing, `generate` and `device_map` do these on the way to a layer.
            if func in (Tensor.detach, Tensor.contiguous):
                return mask
            if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
                probe = torch.empty(0, dtype=torch.bool, device=mask.device)
                moved = getattr(probe, func.__name__)(*args[1:], **kwargs)
                if moved.dtype is torch.bool:
                    if moved is probe:
                        return mask
                    return lazy_mask(mask._structure.to(moved.device), mask.shape, moved.device)
        args, kwargs = tree_map_only(LazyMask, as_dense, (args, kwargs))
        return func(*args, **kwargs)


def lazy_mask(structure: Structure, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
    """Its own bytes are read only by what ignores `__torch_function__`, as TorchScript does."""
    if structure is EVERYTHING and shape[2] == 1:
        own = torch.ones(shape, dtype=torch.bool, device=device)
    elif torch.compiler.is_compiling() or shape[2] * shape[3] <= _MOST_SCORES_HELD:
        own = structure.dense(shape, device).contiguous().expand(shape)
    else:  # a stride of 0 along the queries would pass for mere padding
        own = torch.empty(shape[2] + shape[3], dtype=torch.bool, device=device)
        own = own.as_strided(shape, (0, 0, 1, 1))
        if type(own) is Tensor:
            forbid_reading(own, _UNREAD)
    if type(own) is not Tensor:  # a fake tensor, which cannot change its class
        return structure.dense(shape, device).expand(shape).contiguous()
    mask = own.as_subclass(LazyMask)
    mask._structure, mask._dense = structure, None
    return mask


def as_dense(mask: LazyMask) -> Tensor:
    """The same tensor every time, so that a write to the mask, or to a view of it, lasts."""
    if mask._dense is None:
        mask._dense = mask._structure.dense(mask.shape, mask.device).expand(mask.shape).contiguous()
    return mask._dense


def is_unchanged(mask: LazyMask) -> bool:
    """A read is no change: a checkpointed layer must run as it did before a later one read."""
    if mask._dense is None:
        return True
    counts_writes = not (torch.compiler.is_compiling() or mask._dense.is_inference())
    return counts_writes and mask._dense._version == 0
