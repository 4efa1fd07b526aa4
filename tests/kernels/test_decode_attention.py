"""`decode_attention`, against float64 attention over the dequantised cache."""

import pytest
import torch

from support.accuracy import HALF_DTYPES, awkward, short, unaligned
from support.decoding import check_decoding, draw_case, elements, int32
from tileformer.functional import decode_attention, dequantize_kv, quantize_kv

each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=short)
each_cache = pytest.mark.parametrize("groups", [0, 1, 2, 4])
BF16 = torch.bfloat16


@each_dtype
@each_cache
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize(("heads", "kv_heads", "new_tokens"), [(8, 1, 1), (14, 2, 3)])
def test_every_format(device, dtype, groups, size, heads, kv_heads, new_tokens):
    case = draw_case(device, dtype, 7, 301, heads, kv_heads, size, groups, new_tokens)
    check_decoding(*case, int32([301, 0, 1, 2, 32, 33, 257], device))


@pytest.mark.parametrize("groups", [0, 1])
@pytest.mark.parametrize("new_tokens", [1, 2, 8])
@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(1, 1), (5, 5), (9, 3), (12, 6), (28, 4), (32, 8), (32, 2), (71, 1)]
)
def test_every_head_ratio(device, groups, new_tokens, heads, kv_heads):
    case = draw_case(device, BF16, 3, 203, heads, kv_heads, 128, groups, new_tokens)
    check_decoding(*case, int32([203, 5, 130], device))


@each_cache
def test_every_remainder(device, groups):
    case = draw_case(device, torch.float16, 70, 69, 4, 1, 64, groups, new_tokens=4)
    check_decoding(*case, int32(range(70), device))


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("groups", [0, 1, 4])
@pytest.mark.parametrize(("batch", "capacity"), [(1, 150_001), (3, 20_000), (600, 700)])
def test_long_contexts_and_large_batches(dtype, groups, batch, capacity):
    case = draw_case("cuda", dtype, batch, capacity, 8, 2, 128, groups)
    lengths = torch.linspace(capacity, 40, batch, device="cuda").int()
    assert torch.equal(check_decoding(*case, lengths), decode_attention(*case, lengths))


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [0, 1])
def test_long_sums_do_not_drift(groups):
    """A full GPU, so that one warp adds up thousands of values that share a mean."""
    q, k, v = draw_case("cuda", torch.float16, 1, 8192, 4, 4, 64, groups)
    shifted = elements(v).float() + 3
    v = quantize_kv(shifted, groups) if groups else shifted.half()
    lengths = int32([8192], "cuda")
    alone = check_decoding(q, k, v, lengths)
    many = decode_attention(*(t.expand(1056, *t.shape[1:]) for t in (q, k, v, lengths)))
    torch.testing.assert_close(many, alone.expand_as(many), atol=0, rtol=2**-10)


@pytest.mark.parametrize("groups", [0, 1, 4])
@pytest.mark.parametrize(
    ("dtype", "q_size", "k_size", "v_size"),
    [
        (BF16, 1e20, 1, 1),
        (BF16, 1e-20, 1, 1),
        (BF16, 1e6, 1e-5, 1e4),
        (torch.float16, 1e-3, 1e3, 1e-3),
        (torch.float16, 1e3, 1e3, 1e4),
        (torch.float16, 5, 1, 1),
        (torch.float16, 0, 1, 1),
        (BF16, 1, 1, 1e-5),
    ],
    ids=short,
)
def test_any_magnitude(device, groups, dtype, q_size, k_size, v_size):
    q = (q_size * torch.randn(2, 2, 4, 128, device=device)).to(dtype)
    k, v = (size * torch.randn(2, 500, 1, 128, device=device) for size in (k_size, v_size))
    caches = (quantize_kv(t, groups) if groups else t.to(dtype) for t in (k, v))
    check_decoding(q, *caches, int32([500, 77], device))


@each_dtype
def test_outliers_constant_rows_and_growing_rows(device, dtype):
    q = torch.randn(3, 1, 8, 128, device=device).to(dtype)
    k, v = torch.randn(2, 3, 900, 1, 128, device=device)
    k[0, ..., 5] += 40
    v[0, ..., 9] -= 100
    k[1, ::2], v[1, ::3] = 0.25, -2.0
    growth = torch.logspace(-3, 0.5, 900, device=device)[:, None, None]
    k[2] *= growth
    v[2] *= growth**2
    check_decoding(q, quantize_kv(k), quantize_kv(v), int32([900] * 3, device))


@pytest.mark.parametrize("groups", [0, 1])
@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_scale(device, groups, scale):
    q, k, v = draw_case(device, BF16, 2, 90, 4, 2, 64, groups, new_tokens=2)
    ours = decode_attention(q, k, v, int32([90, 3], device), scale=scale)
    sign = -1 if scale < 0 else 1
    assert torch.equal(ours, check_decoding(sign * q, k, v, int32([90, 3], device), abs(scale)))


@each_cache
@pytest.mark.parametrize("kv_heads", [1, 3])
def test_bytes_past_the_length_do_not_matter(device, groups, kv_heads):
    q, k, v = draw_case(device, BF16, 6, 300, 6, kv_heads, 128, groups, new_tokens=2)
    lengths = [0, 1, 31, 64, 129, 299]
    clean = decode_attention(q, k, v, int32(lengths, device))
    for cache in (k, v):
        for sequence, length in enumerate(lengths):
            cache[sequence, length:].view(torch.uint8).fill_(0xFF)  # NaN in every format
    assert torch.equal(decode_attention(q, k, v, int32(lengths, device)), clean)
    assert not clean[0].any() and not clean[1, 0].any() and clean[1, 1].any()


@pytest.mark.parametrize("groups", [0, 1])
def test_lengths_are_clamped(device, groups):
    case = draw_case(device, BF16, 4, 400, 4, 1, 64, groups, new_tokens=2)
    wild = decode_attention(*case, int32([401, 2**31 - 1, -1, -(2**31)], device))
    assert torch.equal(wild, decode_attention(*case, int32([400, 400, 0, 0], device)))


@pytest.mark.parametrize("side", [1, 2], ids=["key", "value"])
def test_a_value_beyond_float16_shows_as_nan(device, side):
    case = list(draw_case(device, BF16, 2, 300, 4, 1, 64, 1))
    case[side][0, 170] = quantize_kv(torch.full((1, 1, 1, 64), 1e6, device=device))[0, 0]
    output = decode_attention(*case, int32([300, 300], device))
    assert output[0].isnan().all() and output[1].isfinite().all()


LAYOUTS = {
    "head-major": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "token-major": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "half of a pair": lambda t: torch.stack([t, t], 2)[:, :, 1],
    "later tokens": lambda t: torch.cat([t, t], 1)[:, t.size(1) :],
    "awkward": awkward,
    "unaligned": unaligned,
}


@each_cache
@pytest.mark.parametrize("kv_heads", [1, 3, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, groups, kv_heads, layout):
    q, k, v = draw_case(device, BF16, 2, 131, 12, kv_heads, 64, groups, new_tokens=2)
    lengths, arrange = int32([131, 66], device), LAYOUTS[layout]
    clean = decode_attention(q, k, v, lengths)
    for keys in (k, arrange(k)):
        arranged = decode_attention(arrange(q), keys, arrange(v), awkward(lengths))
        torch.testing.assert_close(arranged, clean, atol=2**-8, rtol=2**-7)
        assert arranged.is_contiguous()


def test_one_row_expanded_over_the_tokens(device):
    q, k, v = draw_case(device, BF16, 2, 1, 4, 2, 64, 1)
    check_decoding(q, k.expand(-1, 99, -1, -1), v.expand(-1, 99, -1, -1), int32([99, 9], device))


@pytest.mark.parametrize(("batch", "capacity"), [(0, 5), (2, 0)])
def test_empty(device, batch, capacity):
    q, k, v = draw_case(device, BF16, batch, capacity, 4, 2, 64, 1)
    assert torch.equal(decode_attention(q, k, v, int32([3] * batch, device)), torch.zeros_like(q))


@pytest.mark.gpu
def test_a_cache_of_over_four_gibibytes():
    q, k, v = draw_case("cuda", BF16, 2, 5000, 8, 1, 128, 1)
    lengths = int32([5000, 4321], "cuda")
    room = torch.empty(2, 2**24 + 2**20, 2, 68, dtype=torch.uint8, device="cuda")
    far_k, far_v = room[:, -5000:].split(1, 2)
    check_decoding(q, far_k.copy_(k), far_v.copy_(v), lengths)


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    case = draw_case("cuda", BF16, 2, 3000, 8, 1, 128, 1)
    lengths = int32([1, 1], "cuda")
    decode_attention(*case, lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = decode_attention(*case, lengths)
    for new in ([3000, 0], [17, 2049]):
        lengths.copy_(int32(new, "cuda"))
        graph.replay()
        assert torch.equal(output, check_decoding(*case, lengths))


def test_compiles_as_one_graph_for_any_shape(device):
    def step(q, x, lengths):
        rows = quantize_kv(x, 2)
        return decode_attention(q, rows, rows, lengths), dequantize_kv(rows)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    for capacity in (50, 77):
        q, x, _ = draw_case(device, BF16, 2, capacity, 4, 2, 64, 0)
        lengths = int32([capacity, 9], device)
        (output, restored), eager = compiled(q, x, lengths), step(q, x, lengths)
        assert torch.equal(restored, eager[1])
        torch.testing.assert_close(output, eager[0], atol=2**-8, rtol=2**-7)


@pytest.mark.gpu
def test_the_operators_describe_their_results():
    q, k, v = draw_case("cuda", BF16, 2, 50, 4, 2, 64, 1)
    operators = torch.ops.tileformer
    torch.library.opcheck(operators.quantize_kv, (awkward(q), 2))
    torch.library.opcheck(operators.dequantize_kv, (awkward(k), 64, 1, BF16))
    lengths = int32([50, 9], "cuda")
    torch.library.opcheck(operators.decode_attention, (awkward(q), k, v, lengths, 1, 0.1))


def test_a_gradient_is_refused(device):
    q, k, v = draw_case(device, BF16, 1, 9, 2, 1, 64, 1)
    with pytest.raises(RuntimeError, match="no gradient"):
        decode_attention(q.requires_grad_(), k, v, int32([9], device))
    with torch.no_grad():
        assert not decode_attention(q, k, v, int32([9], device)).requires_grad


@pytest.mark.parametrize(
    ("name", "change", "error", "cause"),
    [
        ("q", lambda q: q.float(), TypeError, "q is torch.float32"),
        ("q", lambda q: q.repeat(1, 9, 1, 1), ValueError, "Tq from 1 to 8"),
        ("q", lambda q: q[..., :32], ValueError, "D in"),
        ("q", lambda q: q.repeat(1, 1, 1, 2), ValueError, "rows have length 36"),
        ("q", lambda q: q[:, :, :3], ValueError, "must divide"),
        ("q", lambda q: q[:1], ValueError, "B of 1"),
        ("k_cache", lambda k: k.half(), TypeError, "k_cache is torch.float16"),
        ("v_cache", lambda v: v[:, 1:], ValueError, "one shape"),
        ("lengths", lambda n: n.long(), TypeError, "torch.int32"),
        ("lengths", lambda n: n.tolist(), TypeError, "a list"),
        ("lengths", lambda n: n[:1], ValueError, "lengths has shape"),
        ("lengths", lambda n: n.to("meta"), RuntimeError, "lengths is on meta"),
    ],
)
def test_bad_arguments_are_named(device, name, change, error, cause):
    tensors = (*draw_case(device, BF16, 2, 9, 4, 2, 64, 1), int32([9, 9], device))
    arguments = dict(zip(("q", "k_cache", "v_cache", "lengths"), tensors, strict=True))
    arguments[name] = change(arguments[name])
    with pytest.raises(error, match=cause):
        decode_attention(**arguments)
