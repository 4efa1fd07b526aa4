"""What attention can have beyond masks and causality."""

from typing import NamedTuple

from torch import Tensor

from .masks import Sequences

UNBOUNDED = -1


class Variant(NamedTuple):
    """Query i sees the keys from i - left to i + right."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED
    aligns_last: bool = False  # i is counted so that the last query has the last key's number
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]
    # For packed tokens, which are a batch of one, and have no masks.
    queries: Sequences | None = None
    keys: Sequences | None = None

    def causal_if(self, causal: bool) -> "Variant":
        return Variant(self.left, 0, *self[2:]) if causal else self

    def only_for_tiles(self) -> str | None:
        """A feature that it has, and that materialised attention has not."""
        if self.softcap:
            return "soft-capped scores"
        if self.sinks is not None:
            return "sinks"
        return None if self.queries is None else "packed sequences"


PLAIN = Variant()
