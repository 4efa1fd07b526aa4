"""The append and the attention of a cache's layer, with windows, rings, caps, sinks and biases."""

import random

import pytest
import torch

from support.accuracy import HALF_DTYPES, assert_accurate
from support.cached_rows import Rows
from tileformer import _C

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("seed", range(192))
def test_a_random_call(seed):
    draw = random.Random(seed)
    size, groups = draw.choice([64, 128, 256]), draw.choice([0, 0, 1, 2, 4])
    key_heads, ratio = draw.choice([1, 3]), draw.choice([1, 4, 7])
    heads, tokens, dtype = key_heads * ratio, draw.choice([1, 1, 3, 20]), draw.choice(HALF_DTYPES)
    capacity, wraps = draw.choice([32, 96, 2080]), draw.random() < 0.5
    widest = capacity + 1 - tokens
    window = draw.choice([1, draw.randint(1, widest), widest, *[0] * 2 * (not wraps)])
    most = 3 * capacity if wraps else capacity - tokens
    lengths = [most, 0, draw.randint(0, most)]
    rows = Rows(lengths, capacity, key_heads, size, groups, dtype, wraps)

    q, k, v = (
        torch.randn(3, tokens, n, size, device="cuda").to(dtype) for n in (heads, *[key_heads] * 2)
    )
    softcap = draw.choice([0.0, 0.0, 1.5, 50.0])
    sinks = draw.choice([None, 3 * torch.randn(heads, device="cuda").to(dtype)])
    sizes = most + tokens, tokens, draw.choice([1, heads]), draw.choice([1, 3])
    bias = torch.randn(sizes, device="cuda").to(draw.choice([dtype, torch.float32]))
    options = size**-0.5, window, softcap, sinks, draw.choice([None, bias.permute(3, 2, 1, 0)])
    ours = _C.attend_cache(rows.layer, _C.append_kv(rows.layer, q, k, v, None, dtype), *options)

    assert rows.lengths.tolist() == [length + tokens for length in lengths]
    assert not rows.arrivals.any()
    for given, held in zip((k, v), rows.by_position(most + tokens), strict=True):
        new = torch.stack([held[i, :, n : n + tokens] for i, n in enumerate(lengths)])
        error = new.transpose(1, 2) - given
        assert error.square().mean(3).max() <= (0.06 if groups else 0)
    stock, exact = (rows.attend(q.transpose(1, 2), d, *options) for d in (dtype, torch.float64))
    by_sequence = ({f"sequence {b}": row for b, row in enumerate(t)} for t in (ours, stock, exact))
    assert_accurate(*by_sequence, dtype)


def test_a_ring_keeps_the_last_rows_of_a_long_call():
    rows = Rows([5, 70], 32, 2, 64, 0, torch.bfloat16, wraps=True)
    k, v = torch.randn(2, 2, 100, 2, 64, device="cuda").bfloat16()
    counts = torch.tensor([100, 40], dtype=torch.int32, device="cuda")
    _C.append_kv(rows.layer, None, k, v, counts, torch.bfloat16)
    assert rows.lengths.tolist() == [105, 110]
    for given, held in zip((k, v), rows.by_position(110), strict=True):
        for i, end in enumerate([105, 110]):
            assert torch.equal(held[i, :, end - 32 : end].transpose(0, 1), given[i, -32:].double())


def test_a_ring_that_lacks_a_window_is_refused():
    rows = Rows([40], 32, 1, 64, 0, torch.bfloat16, wraps=True)
    q = torch.randn(1, 2, 1, 64, device="cuda").bfloat16()
    with pytest.raises(RuntimeError, match="each new token's window"):
        _C.attend_cache(rows.layer, q, 1.0, 32, 0.0, None, None)
