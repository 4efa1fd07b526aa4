"""The centre that is taken off a sequence's keys. Its first tokens decide it, once and for all."""

import functools

import torch
from torch import Tensor

from .._runtime.internals import current_stream_handle
from .._runtime.tensors import can_read_back

_SAMPLE = 128  # tokens of a longer prompt stand for it. Their noise adds 0.4% to a key's error
_LONG_PROMPT = 16  # tokens, whose mean is steady enough to be taken as it is
# A channel of a shorter prompt is centred if its mean is larger than:
_STANDARD_ERRORS = 2  # so many of the head's, given two tokens or more
_MEDIANS = 8  # so many times the key's median magnitude, given one
# A lone key with a larger median magnitude is taken to be all bias. If that is wrong, the error
# grows by the root of two; if a bias of this size stayed in, it would grow tenfold.
_LARGEST_UNBIASED_MEDIAN = 8.0


def centre_of(k: Tensor, counts: Tensor | None, head_size: int) -> Tensor:
    """For each sequence's last `counts` tokens of `k`, [B, S, H, D]: [B, H, D] in float32.

    Channels past `head_size` are zeros. Nothing here waits for the GPU.
    """
    if k.size(1) > _SAMPLE:
        k, counts = _sample(k, counts)
    tokens = k.size(1)
    if counts is None and tokens >= _LONG_PROMPT:
        return k.mean(1, dtype=torch.float32)
    counts = k.new_full(k.shape[:1], tokens, dtype=torch.int32) if counts is None else counts
    padding = (torch.arange(tokens, device=k.device) < (tokens - counts)[:, None])[..., None, None]
    counts = counts[:, None, None]
    mean = k.masked_fill(padding, 0.0).sum(1, dtype=torch.float32) / counts

    # Most of a few tokens' mean is noise, and taking noise off the later keys makes them larger.
    short = slice(-_LONG_PROMPT, None)
    deviations = (k[:, short] - mean[:, None]).masked_fill(padding[:, short], 0.0)
    variance = deviations.square().sum((1, 3))[..., None] / (head_size * (counts - 1))
    median = mean[..., :head_size].abs().sort().values[..., head_size // 2, None]
    threshold = torch.where(
        counts > 1,
        _STANDARD_ERRORS * (variance / counts).sqrt(),
        _MEDIANS * median.masked_fill(median > _LARGEST_UNBIASED_MEDIAN, 0.0),
    )
    # From nothing at the threshold to nearly all at twice that. NaN, as of no tokens, gives zero.
    shrunk = torch.where(mean.abs() > threshold, mean * (1 - (threshold / mean) ** 4), 0.0)
    return torch.where(counts >= _LONG_PROMPT, mean, shrunk)


def _sample(k: Tensor, counts: Tensor | None) -> tuple[Tensor, Tensor | None]:
    tokens = k.size(1)
    if counts is not None:
        spans = counts.clamp(min=_SAMPLE)[:, None]
        places = (tokens - spans + _places(spans, k.device))[..., None, None]
        return k.gather(1, places.expand(-1, -1, *k.shape[2:])), counts.clamp(max=_SAMPLE)
    if not can_read_back(k):  # a graph must make its own
        return k.index_select(1, _places(tokens, k.device)), None
    stream = current_stream_handle(k.get_device()) if k.is_cuda else 0
    return k.index_select(1, _shared_places(tokens, k.device, stream)), None


def _places(tokens: Tensor | int, device: torch.device) -> Tensor:
    """One token from each of so many equal parts, at an irregular place in it.

    At a fixed stride, a channel that a rotary embedding turns once a stride would look like a bias.
    """
    parts = torch.arange(_SAMPLE + 1, device=device)
    edges = parts * tokens // _SAMPLE
    fractions = parts[:-1] ** 3 * 40503 % 2**16  # the golden ratio's, in 16 bits
    return edges[..., :-1] + (edges.diff() * fractions >> 16)


@functools.lru_cache(16)
def _shared_places(tokens: int, device: torch.device, stream: int) -> Tensor:
    """By a model's layers."""
    return _places(tokens, device)
