"""A prompt needs nothing from the cache, so it takes the tiled kernels, and loses no bits."""

import torch
from torch import Tensor

from .._dispatch.attention import attend
from .._ops.masks import Masks
from .scoring import Scoring


def attend_among(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, scoring: Scoring, window: int
) -> Tensor:
    """On [batch, tokens, heads, size]. The queries are those of the last tokens."""
    tokens, bias, hidden = k.size(1), scoring.bias, None
    if padding is not None:  # a weight of zero would not stop NaN there
        hidden = padding[:, None, None]
        k, v = (t.where(~padding[:, :, None, None], 0.0) for t in (k, v))
    if bias is not None:
        bias = bias[..., :tokens]
        if bias.dtype is not q.dtype:
            bias = bias.to(torch.promote_types(q.dtype, torch.float32))
    variant = scoring.variant(window if window < tokens else 0, q.size(1) != tokens)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    output, _ = attend(q, k, v, Masks(hidden, bias, True), variant, 0.0, scoring.scale)
    return output.transpose(1, 2).contiguous()
