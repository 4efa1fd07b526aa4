"""FlashAttention-3, where it is installed by itself or as a part of xformers."""

import contextlib
import importlib
from typing import Any

import torch
from torch import Tensor


def is_installed() -> bool:
    for home in ("flash_attn_3._C", "xformers.flash_attn_3._C"):
        with contextlib.suppress(ImportError):
            importlib.import_module(home)
            return True
    return False


class Attention(torch.autograd.Function):
    """On [batch, length, heads, size] tensors."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        ctx.options = {"softmax_scale": q.size(3) ** -0.5, "is_causal": causal}
        out, log_totals, *_ = torch.ops.flash_attn_3.fwd(q, k, v, **ctx.options)
        ctx.save_for_backward(q, k, v, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.flash_attn_3.bwd(grads[0], *ctx.saved_tensors, **ctx.options)
        return *gradients[:3], None
