"""A cache's tensors as the kernels take them, and attention over them in PyTorch's operators."""

import math

import torch

from support.decoding import elements
from tileformer import _C
from tileformer._decoding import kv_format


class Rows:
    """Random keys and values, of which each sequence holds `lengths`. 0 groups is 16 bits."""

    def __init__(self, lengths, capacity, heads, size, groups, dtype, wraps):
        stored = next(n for n in kv_format.HEAD_SIZES if n >= size)
        self.size, self.groups, self.wraps = size, groups, wraps
        is_real = torch.arange(stored, device="cuda") < size
        keys, values = (
            torch.randn(2, len(lengths), heads, capacity, stored, device="cuda") * is_real
        )
        self.keys, self.values = (
            (kv_format.quantize(x, groups) if groups else x.to(dtype)).transpose(1, 2)
            for x in (kv_format.rotate(keys) if groups else keys, values)
        )
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        self.arrivals = torch.zeros_like(self.lengths)
        centres = torch.randn(len(lengths), heads, stored, device="cuda") * is_real
        self.centres = centres if groups else None
        state = self.keys, self.values, self.lengths, self.arrivals, self.centres
        self.layer = _C.CacheLayer(*state, groups, groups > 0, wraps)

    def by_position(self, count):
        """In float64 as they were given: [batch, heads, count, size]. A ring's rows repeat."""
        rows = torch.arange(count, device="cuda") % self.keys.size(1)
        keys, values = (elements(x[:, rows]) for x in (self.keys, self.values))
        if self.groups:
            keys = kv_format.rotate(keys) + self.centres[:, None]
        return keys.transpose(1, 2)[..., : self.size], values.transpose(1, 2)[..., : self.size]

    def attend(self, q, dtype, scale, window=0, softcap=0.0, sinks=None, bias=None):
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size], in `dtype`."""
        count, tokens = int(self.lengths.max()), q.size(2)
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in self.by_position(count))
        q, k, v = (x.to(dtype).double() for x in (q, k, v))
        scores = q @ k.mT * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if bias is None else scores + bias[..., :count]
        own = (
            self.lengths[:, None, None, None] - torch.arange(tokens, 0, -1, device="cuda")[:, None]
        )
        behind = own - torch.arange(count, device="cuda")
        scores = scores.masked_fill((behind < 0) | (behind >= (window or math.inf)), -math.inf)
        totals = scores.logsumexp(3, keepdim=True)
        totals = totals if sinks is None else totals.logaddexp(sinks.double()[:, None, None])
        weights = (scores - totals).exp().to(dtype).double()
        return (weights @ v).to(dtype).transpose(1, 2)
