"""The kernels' dropout masks, replayed in stock PyTorch."""

import math

import torch
import torch.nn.functional as F

from tileformer import _C

SITES = ["attention", "attention_output", "activation", "feed_forward_output"]


def next_seed(count=1):
    """The seeds that the next call will draw."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
        return _C.draw_seed(torch.empty(0, device="cuda"), count)


def dropout_factors(site, rate, seed, shape):
    """0, or the survivors' scale. Every kernel takes a mask by row and column of its matrix."""
    ones = torch.ones(shape, device="cuda")
    return _C.activation_forward(ones, None, "identity", SITES.index(site), rate, seed)


class Places:
    """From the rows that the kernels work on to the positions of `x`, whose `padding` they skip."""

    def __init__(self, layer, x, padding):
        self.leading, self.batch_first = x.shape[:-1], layer.self_attn.batch_first or x.dim() == 2
        sizes = (1, *self.leading)[-2:]
        self.batch, self.longest = sizes if self.batch_first else sizes[::-1]
        self.rows, self.plan = self.batch * self.longest, None
        if padding is not None:
            mask = padding.detach().reshape(self.batch, 1, 1, self.longest)
            plan = _C.plan_packing(mask, False, True)
            if plan.tokens < self.rows:
                self.rows, self.longest, self.plan = plan.tokens, plan.longest, plan

    def of_tokens(self, rows):
        if self.plan is not None:
            rows = _C.unpack_tokens(rows[None], self.plan, self.batch_first)
        return rows.reshape(*self.leading, rows.size(-1))

    def of_scores(self, scores):
        if self.plan is None:
            return scores
        # Padding has rank -1, and so takes the last row and column, which are added for it.
        scores, ranks = F.pad(scores[self.plan.order.argsort()], (0, 1, 0, 1)), self.plan.ranks
        return torch.stack([s[:, r][:, :, r] for s, r in zip(scores, ranks.long(), strict=True)])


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
