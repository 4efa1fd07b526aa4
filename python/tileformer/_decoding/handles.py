"""How a compiled graph knows a cache: by a tensor on the host, whose one value is a number.

The value tells, and not the tensor, since a compiler may hand an operator a clone.
"""

import os
import weakref
from typing import Any

import torch
from torch import Tensor

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(owner: object) -> Tensor:
    number = int.from_bytes(os.urandom(7), "little")  # no other process has it either
    _owners[number] = owner
    with torch.inference_mode(False):
        return torch.tensor([number], device="cpu")


def owner_of(handle: Tensor) -> Any:
    owner = _owners.get(int(handle))
    if owner is None:
        raise RuntimeError("the KVCache that this graph was given no longer exists")
    return owner
