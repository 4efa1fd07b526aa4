"""The kernels' dropout masks, replayed in stock PyTorch."""

import math

import torch

from tileformer import _C


def next_seed():
    """The seed that the next call will draw."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        return _C.draw_seed(torch.empty(0, device="cuda"))


def dropout_factors(site, rate, seed, shape):
    """0, or the survivors' scale. Every kernel takes a mask by row and column of its matrix."""
    ones = torch.ones(shape, device="cuda")
    return _C.activation_forward(ones, None, "identity", site, rate, seed)


def attention_with(factors):
    """Stock's math attention, which works in float32 or wider, with `factors` as its dropout."""

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False):
        wide = torch.promote_types(query.dtype, torch.float32)
        with torch.autocast("cuda", enabled=False):
            scores = query.to(wide) @ key.to(wide).mT / math.sqrt(query.size(-1))
            if attn_mask is not None:
                scores = scores + attn_mask
            if is_causal:
                scores = scores + torch.full_like(scores, -math.inf).triu(1)
            probs = torch.ops.aten._safe_softmax(scores, -1) * factors.to(wide)
            return (probs @ value.to(wide)).to(query.dtype)

    return attention


class Replayed(torch.nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        return (x * self.factors).to(x.dtype)
