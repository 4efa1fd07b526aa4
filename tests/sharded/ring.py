"""`context_parallel` has its ring only for a GPU's attention operators. This gives the CPU one."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


def _forward(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    own = aten._scaled_dot_product_flash_attention_for_cpu
    results = own(q, k, v, dropout_p, is_causal, scale=scale)
    generator = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return *results, None, None, q.size(2), k.size(2), *generator, q.new_empty(0)


def _backward(*arguments, scale=None):
    own = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return own(*arguments[:6], *arguments[10:12], scale=scale)  # the tensors, dropout and causality


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_
):
    assert attn_mask is None
    own = aten._scaled_dot_product_flash_attention
    return own(query, key, value, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def flash_attention_only(device):
    if device == "cuda":
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            yield
        return
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention),
    ):
        library.impl("_scaled_dot_product_flash_attention", _forward, "CPU")
        library.impl("_scaled_dot_product_flash_attention_backward", _backward, "CPU")
        yield
