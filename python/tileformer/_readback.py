"""Keeping what a host sync found out about a tensor, so that the next layer need not sync."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

_Found = TypeVar("_Found")


class LastReadback(Generic[_Found]):
    """One entry, which lasts until its tensor is edited, freed or followed by another."""

    def __init__(self) -> None:
        self._entry: tuple[weakref.ref[Tensor], object, _Found] | None = None

    def get(self, tensor: Tensor, read: Callable[[], _Found]) -> _Found:
        if not tensor.is_cuda or tensor.is_inference():  # the latter counts no edits
            return read()
        # What is found may hold tensors, which belong to a stream and to an autograd mode.
        state = (
            tensor._version,
            tensor.data_ptr(),
            tensor.shape,
            torch._C._cuda_getCurrentRawStream(tensor.get_device()),
            torch.is_inference_mode_enabled(),
        )
        entry = self._entry
        if entry is None or entry[0]() is not tensor or entry[1] != state:
            entry = self._entry = weakref.ref(tensor, self._forget), state, read()
        return entry[2]

    def _forget(self, reference: weakref.ref[Tensor]) -> None:
        entry = self._entry
        if entry is not None and entry[0] is reference:
            self._entry = None
