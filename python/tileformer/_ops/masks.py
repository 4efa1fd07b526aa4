"""Masks as the kernels take them, and as PyTorch's operators do."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Masks(NamedTuple):
    """Each broadcasts to [batch, heads, queries, keys]. A float mask is added to the scores."""

    padding: Tensor | None = None
    general: Tensor | None = None
    causal: bool = False
    true_keeps: bool = False  # in a bool mask; otherwise True hides

    def with_extra_keys(self, count: int) -> "Masks":
        padding, general = (
            None if mask is None else F.pad(mask, (0, count)) for mask in self.hiding()[:2]
        )
        return Masks(padding, general, self.causal)

    def hiding(self) -> "Masks":
        """The same masks, in which True hides."""
        padding, general = (
            ~mask if self.true_keeps and mask is not None and mask.dtype is torch.bool else mask
            for mask in self[:2]
        )
        return Masks(padding, general, self.causal)


class Sequences(NamedTuple):
    """Where each sequence lies among packed tokens, which are [1, count, width]."""

    starts: Tensor  # int32, [batch + 1]
    longest: int

    def rows(self, tokens: int) -> Tensor:
        """[batch, longest]: each position's token, or `tokens` past its sequence's end."""
        rows = self.starts[:-1, None] + torch.arange(self.longest, device=self.starts.device)
        return torch.where(rows < self.starts[1:, None], rows, tokens)

    def with_their_ends(self, masks: Masks) -> Masks:
        """For scores that are rectangles. A padding mask hides what is past an end already."""
        if masks.padding is not None:
            return masks
        positions = torch.arange(self.longest, device=self.starts.device)
        lengths = self.starts.diff().view(-1, 1, 1, 1)
        padding = positions < lengths if masks.true_keeps else positions >= lengths
        return masks._replace(padding=padding)


class Memory(NamedTuple):
    """What cross-attention takes its keys and values from, laid out like the layer's input.

    True means the same in these masks as in the input's.
    """

    tokens: Tensor
    masks: Masks = Masks()
    sequences: Sequences | None = None


class Rotation(NamedTuple):
    """Rotary positions: each is [batch or 1, length, size], and has no gradient.

    The first `size` features of a head, in halves a and b, become (a, b) * cos + (-b, a) * sin.
    """

    cos: Tensor
    sin: Tensor


def additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """A bool mask as 0 and -inf, the form in which stock hands masks to children."""
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, float("-inf"))


def hidden_positions(padding: Tensor) -> Tensor:
    """A finite value is a bias, and hides nothing."""
    return padding.isneginf() if padding.is_floating_point() else padding


def causal_mask(queries: int, keys: int, like: Tensor) -> Tensor:
    return torch.full((queries, keys), float("-inf"), dtype=like.dtype, device=like.device).triu(1)
