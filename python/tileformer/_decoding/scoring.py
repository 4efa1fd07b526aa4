"""What turns a query and a key into a score, beyond causality."""

from typing import NamedTuple

from torch import Tensor

from .._ops.variant import UNBOUNDED, Variant


class Scoring(NamedTuple):
    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]
    # Added after the cap: [1 or batch, 1 or heads, new tokens, positions in the cache].
    bias: Tensor | None = None

    def variant(self, window: int, aligns_last: bool) -> Variant:
        """For the tiled kernels. A window of 0 is none."""
        return Variant(window - 1, UNBOUNDED, aligns_last, self.softcap, self.sinks)

    def for_queries(self, tokens: Tensor) -> "Scoring":
        """Each sequence's query i is now its token `tokens[:, i]`."""
        return self._gathered(2, tokens[:, None, :, None])

    def for_keys(self, positions: Tensor) -> "Scoring":
        """Each sequence's key i is now that of `positions[:, i]`. A hidden one may have any."""
        if self.bias is None:
            return self
        return self._gathered(3, positions.clamp(0, self.bias.size(3) - 1)[:, None, None])

    def _gathered(self, axis: int, index: Tensor) -> "Scoring":
        if self.bias is None:
            return self
        bias = self.bias.expand(len(index), -1, -1, -1)
        shape = [*bias.shape[:axis], index.size(axis), *bias.shape[axis + 1 :]]
        return self._replace(bias=bias.gather(axis, index.long().expand(shape)))
