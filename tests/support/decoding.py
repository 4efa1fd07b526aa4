"""Inputs for decode attention, and its reference, written apart from the package's own."""

import contextlib

import torch
import torch.nn.functional as F

from support.accuracy import assert_accurate, stock_training_path
from tileformer import functional


def draw_case(device, dtype, batch, capacity, heads, kv_heads, size, groups, new_tokens=1):
    """`q, k_cache, v_cache`. Rows differ in range and centre; 0 groups is a 16-bit cache."""

    def cache():
        shape = (batch, capacity, kv_heads)
        x = torch.randn(*shape, size, device=device) * (0.5 + torch.rand(*shape, 1, device=device))
        x += 0.3 * torch.randn(*shape, 4, device=device).repeat_interleave(size // 4, -1)
        return functional.quantize_kv(x, groups) if groups else x.to(dtype)

    return torch.randn(batch, new_tokens, heads, size, device=device).to(dtype), cache(), cache()


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def elements(cache):
    """In float64, straight from the documented bytes."""
    if cache.dtype is not torch.uint8:
        return cache.double()
    groups = (cache.size(-1) - 1) % 32 // 4 + 1
    headers = cache[..., : 4 * groups].contiguous().view(torch.float16).double()
    pairs = cache[..., 4 * groups :]
    codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
    scale, offset = (
        headers[..., i::2].repeat_interleave(codes.size(-1) // groups, -1) for i in (0, 1)
    )
    return codes * scale + offset


def plain_attention(q, k, v, lengths, dtype, scale=None):
    places = torch.arange(k.size(1), device=q.device)
    newest = lengths[:, None] - q.size(1) + torch.arange(q.size(1), device=q.device)
    visible = places <= newest[..., None]
    k, v = (t.masked_fill(~visible[:, -1, :, None, None], 0) for t in (k, v))
    by_head = (t.to(dtype).transpose(1, 2) for t in (q, k, v))
    with stock_training_path():
        output = F.scaled_dot_product_attention(
            *by_head, visible[:, None], scale=scale, enable_gqa=True
        )
    return output.transpose(1, 2)


def check_decoding(q, k_cache, v_cache, lengths, scale=None):
    """Each sequence by itself: a long one's outputs are small beside a short one's."""
    ours = functional.decode_attention(q, k_cache, v_cache, lengths, scale=scale)
    k, v = elements(k_cache), elements(v_cache)
    stock, exact = (plain_attention(q, k, v, lengths, d, scale) for d in (q.dtype, torch.float64))
    by_sequence = ({f"sequence {b}": row for b, row in enumerate(t)} for t in (ours, stock, exact))
    assert_accurate(*by_sequence, q.dtype)
    return ours


def draw_tokens(device, tokens, batch=3, size=64, dtype=torch.bfloat16):
    """`q, k, v`, with three query heads to each of two KV heads."""
    return [torch.randn(batch, tokens, heads, size).to(device, dtype) for heads in (6, 2, 2)]


def hadamard(size, device):
    common_bits = torch.tensor([[(i & j).bit_count() for i in range(size)] for j in range(size)])
    return ((-1.0) ** common_bits).to(device, torch.float64) / size**0.5


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name, value in first.items():
        parts = (v if isinstance(v, list) else [v] for v in (value, second[name]))
        for a, b in zip(*parts, strict=True):
            assert torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b, name


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
