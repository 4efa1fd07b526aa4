"""Small cases that reach the key-value cache's kernels, for sanitizer_cases.py."""

import torch

from tileformer import KVCache, TransformerBlock, functional


def draw(*shape):
    return torch.randn(shape, dtype=torch.bfloat16).cuda()


def decode_cases():
    """Caches that end mid-chunk and mid-tile, in one split and in several, and wild lengths."""
    for size, groups, heads, kv_heads, new_tokens, capacity in (
        (128, 1, 8, 1, 1, 1059),
        (128, 1, 4, 4, 1, 64),
        (64, 2, 21, 3, 2, 45),
        (64, 4, 10, 1, 8, 131),
        (256, 1, 6, 2, 4, 67),
        (128, 0, 7, 1, 3, 131),
        (256, 0, 2, 2, 1, 19),
    ):
        k, v = (draw(3, capacity, kv_heads, size) for _ in range(2))
        if groups:
            k, v = (functional.quantize_kv(rows, groups) for rows in (k, v))
            functional.dequantize_kv(k)
        lengths = torch.tensor([-1, 17, 2**31 - 1], dtype=torch.int32).cuda()
        functional.decode_attention(draw(3, new_tokens, heads, size), k, v, lengths)
    for bits in (4, 16):
        cache = KVCache(1, 2, 21, 3, 64, bits=bits, device="cuda")
        cache.append(draw(2, 17, 3, 64), draw(2, 17, 3, 64))
        padding = torch.tensor([[False, True, False, False], [False] * 4]).cuda()
        cache.attend(draw(2, 4, 6, 64), draw(2, 4, 3, 64), draw(2, 4, 3, 64), padding=padding)
    few_token_cases()
    torch.cuda.synchronize()


@torch.no_grad()
def few_token_cases():
    """One token and several tiles of them, ragged tiles, several panels, and a ring."""
    for batch, heads, size, hidden, bits in ((1, 3, 24, 104, 4), (35, 2, 96, 2312, 16)):
        options = {"kv_heads": 1, "qk_norm": True, "bias": True, "window": 5}
        block = TransformerBlock(heads * size, heads, hidden, **options).bfloat16().cuda()
        cache = KVCache.for_model(block, batch, bits=bits)
        for tokens in (100, 1, 1):
            block(draw(batch, tokens, heads * size), cache=cache)
