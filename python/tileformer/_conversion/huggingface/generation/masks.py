"""Reading transformers' masks. In them True shows a token; in `padding`, True hides it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def is_plainly_causal(arguments: dict[str, Any]) -> bool:
    """Whether a mask function is asked for nothing but causality and the 2-D `attention_mask`."""
    window, padding = arguments.get("local_size"), arguments.get("attention_mask")
    return (
        arguments.get("allow_is_causal_skip", False)
        and (window is None or arguments["kv_length"] <= window)
        and (padding is None or padding.dim() == 2)
    )


def fit(mask: Tensor, width: int) -> Tensor:
    """[batch, any] to [batch, width]: cut short, or extended with False."""
    return mask[:, :width] if mask.size(1) >= width else F.pad(mask, (0, width - mask.size(1)))


def split_padding(
    mask: Tensor | None, batch: int, held: int, tokens: int
) -> tuple[Tensor | None, Tensor | None]:
    """A 4-D mask's padding among the held tokens, and among the new ones. None is no padding.

    The mask is [batch, 1, tokens, held + tokens], or covers the new tokens alone.
    """
    if mask is None:
        return None, None
    shapes = [(b, 1, tokens, keys) for b in (1, batch) for keys in (tokens, held + tokens)]
    if isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.shape in shapes:
        shown = mask[:, 0, -1:]  # the last query sees all but padding
        covered = mask.size(3) - tokens
        if torch.equal(mask[:, 0], shown.expand(-1, tokens, -1).tril(covered)):
            old, new = (~shown[:, 0]).expand(batch, -1).split([covered, tokens], 1)
            return old if covered else None, new if new.any() else None
    raise ValueError("HuggingFaceCache takes no mask but causality and a 2-D attention_mask")


def check_same_padding(asked: Tensor, stored: Tensor) -> None:
    """Both are [batch, held tokens]."""
    if torch.equal(asked, stored):
        return
    sequence, position = (asked != stored).nonzero()[0].tolist()
    token = f"token {position} of sequence {sequence}"
    if stored[sequence, position]:
        raise ValueError(
            f"this call shows {token}, which was padding, so HuggingFaceCache did not store it; "
            "pass an attention_mask that still hides it"
        )
    raise ValueError(
        f"attention_mask hides {token}, which HuggingFaceCache holds and cannot hide; the mask "
        f"must cover the {stored.size(1)} earlier tokens, as they were, and then the new ones"
    )
