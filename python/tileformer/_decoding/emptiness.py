"""Whether a cache may have a sequence with no tokens, found out without waiting for the GPU."""

from typing import Any

import torch
from torch import Tensor

_ON_ITS_WAY = -1


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class Emptiness:
    """Errs towards "possible", which costs the caller launches, and never changes a result.

    Where only the device knows, the lengths are sent to pinned memory and read when they are
    there. An event would tell that too, but may not be queried while a graph is captured.
    """

    def __init__(self) -> None:
        self._is_possible = True
        self._lengths: Tensor | None = None  # on the host
        self._is_outdated = True  # a sequence may have shrunk since `_lengths` was sent

    def is_possible(self) -> bool:
        if self._is_possible and self._least_length() > 0:
            self._is_possible = False
        return self._is_possible

    def settle(self, is_possible: bool) -> None:
        self._is_possible, self._is_outdated = is_possible, True

    def after_growing(self, lengths: Tensor) -> None:
        # A copy that is on its way is kept, or a host that runs ahead would never see one arrive.
        if self._is_outdated or self._least_length() == 0:
            self._send(lengths)

    def after_shrinking(self, lengths: Tensor) -> None:
        self.settle(True)
        self._send(lengths)

    def __getstate__(self) -> dict[str, Any]:
        return {"_is_possible": self.is_possible(), "_lengths": None, "_is_outdated": True}

    def _least_length(self) -> int:
        return 0 if self._is_outdated or self._lengths is None else int(self._lengths.min())

    def _send(self, lengths: Tensor) -> None:
        if lengths.is_meta or is_capturing(lengths):
            return
        # New memory, since an earlier copy may have yet to land in the old.
        self._lengths = torch.full(
            lengths.shape,
            _ON_ITS_WAY,
            dtype=lengths.dtype,
            device="cpu",
            pin_memory=lengths.is_cuda,
        )
        self._lengths.copy_(lengths, non_blocking=lengths.is_cuda)
        self._is_outdated = False
