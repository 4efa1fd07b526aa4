"""Reading transformers' masks. In them True shows a token; in `padding`, True hides it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..mask_formula import is_causal_window


def is_causal(arguments: dict[str, Any]) -> bool:
    """Whether a mask is just causality, the 2-D `attention_mask`, and a window of `local_size`."""
    window, padding = arguments.get("local_size"), arguments.get("attention_mask")
    if not arguments.get("allow_is_causal_skip") or (padding is not None and padding.dim() != 2):
        return False
    if window is None or arguments["kv_length"] <= window:
        return True
    return is_causal_window(arguments["mask_function"], window)


def check_window(shown: Tensor, tokens: int, window: int) -> None:
    """A model's window counts padding, and ours does not. Raises if a query would see otherwise."""
    counts = shown.cumsum(1)
    older = F.pad(counts, (window, 0))[:, : counts.size(1)]  # the real tokens before each window
    differs = (older > 0) & (counts - older < window)
    is_read = F.pad(shown[:, :-1], (0, 1), value=True)
    if found := (differs & is_read)[:, -tokens:].any(1).nonzero()[:1].tolist():
        raise ValueError(
            f"HuggingFaceCache cannot go past a sliding window of {window} tokens while that holds "
            f"padding after a real token, as in sequence {found[0][0]}; pad on the left only"
        )


def fit(mask: Tensor, width: int) -> Tensor:
    """[batch, any] to [batch, width]: cut short, or extended with False."""
    missing = width - mask.size(1)
    return mask if missing == 0 else F.pad(mask, (0, missing))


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
