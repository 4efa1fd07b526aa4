"""scaled_dot_product_attention, through each kind of kernel."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileformer
from support import replay
from support.accuracy import (
    DTYPES,
    assert_accurate,
    assert_identical,
    awkward,
    check_function,
    run_function,
    short,
)
from support.kinds import each_kind, each_tiled_kind
from tileformer import functional

pytestmark = pytest.mark.gpu
ours = functional.scaled_dot_product_attention


def heads(dtype, queries, keys, size, batch=2, count=3, key_count=None, value_size=None):
    def draw(*shape):
        return torch.randn(batch, *shape, device="cuda").to(dtype)

    key_count = key_count or count
    return {
        "query": draw(count, queries, size),
        "key": draw(key_count, keys, size),
        "value": draw(key_count, keys, value_size or size),
    }


def check(tensors, mask=None, stock_mask=None, **options):
    stock_mask = mask if stock_mask is None else stock_mask
    stock_options = options if mask is stock_mask else {**options, "is_causal": False}

    def stock(query, key, value):
        widened = stock_mask
        if widened is not None and widened.is_floating_point():
            widened = widened.to(torch.promote_types(widened.dtype, query.dtype))
        return F.scaled_dot_product_attention(query, key, value, widened, **stock_options)

    check_function(functools.partial(ours, attn_mask=mask, **options), stock, **tensors)


@each_kind
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [1, 8, 16, 20, 32, 40, 64, 80, 96, 104, 128, 136, 192, 200, 256])
def test_head_sizes(pinned, size, causal):
    pinned.require_head_size(size)
    check(heads(pinned.dtype, 197, 197, size), is_causal=causal)


@each_kind
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "lengths",
    [
        (1, 1),
        (2, 7),
        (64, 64),
        (65, 63),
        (128, 128),
        (129, 300),
        (300, 129),
        (1, 513),
        (1030, 1030),
    ],
    ids=short,
)
def test_lengths(pinned, lengths, causal):
    check(heads(pinned.dtype, *lengths, 64), is_causal=causal)


@each_kind
@pytest.mark.parametrize("lengths", [(0, 5), (5, 0)], ids=short)
def test_empty_axes(pinned, lengths):
    results = run_function(ours, heads(pinned.dtype, *lengths, 32))
    assert results["output 0"].shape == (2, 3, lengths[0], 32)
    assert not any(tensor.any() for tensor in results.values())


def keep_masks(length):
    """By name: where a key is visible."""
    position = torch.arange(length, device="cuda")
    distance = position[:, None] - position
    lengths = torch.tensor([length // 5, length - 1], device="cuda").view(2, 1, 1, 1)
    return {
        "right padding": position < lengths,
        "left padding": position >= lengths,
        "holes": torch.rand(2, 1, 1, length, device="cuda") < 0.5,
        "window": distance.abs() < 20,
        "random": torch.rand(2, 3, length, length, device="cuda") < 0.7,
        "per head": torch.rand(3, length, length, device="cuda").mT < 0.7,
        "hidden rows": (position % 3 > 0)[:, None],
        "all hidden": distance > length,
    }


@each_kind
@pytest.mark.parametrize("size", [16, 64, 128, 256])
@pytest.mark.parametrize(
    "name",
    [
        "right padding",
        "left padding",
        "holes",
        "window",
        "random",
        "per head",
        "hidden rows",
        "all hidden",
    ],
)
def test_masks(pinned, name, size):
    pinned.require_head_size(size)
    tensors, keep = heads(pinned.dtype, 333, 333, size), keep_masks(333)[name]
    check(tensors, keep)
    bias = torch.randn(keep.shape, device="cuda").masked_fill(~keep, -torch.inf)
    check(tensors, bias)
    check(tensors, bias.to(pinned.dtype))
    visible = keep & torch.ones(333, 333, dtype=torch.bool, device="cuda").tril()
    check(tensors, keep, visible, is_causal=True)


@each_kind
@pytest.mark.parametrize("size", [40, 64])
def test_a_bool_mask_gives_the_bits_of_a_float_one(pinned, size, deterministic):
    tensors, keep = heads(pinned.dtype, 333, 333, size), keep_masks(333)["right padding"]
    masks = keep, torch.where(keep, 0.0, -torch.inf)
    assert_identical(*(run_function(functools.partial(ours, attn_mask=m), tensors) for m in masks))


@each_kind
def test_large_finite_masks_are_numbers(pinned):
    tensors = heads(pinned.dtype, 70, 70, 32)
    mask = torch.zeros(70, 70, device="cuda")
    mask[1], mask[2], mask[3, 5:] = -1e4, torch.finfo().min, torch.finfo().min
    results = run_function(functools.partial(ours, attn_mask=mask), tensors)
    assert all(tensor.isfinite().all() for tensor in results.values())
    out, close = (
        results["output 0"],
        functools.partial(torch.testing.assert_close, atol=2e-2, rtol=0),
    )
    close(out[:, :, 1], ours(*tensors.values())[:, :, 1])
    close(out[:, :, 2], tensors["value"].mean(2))


@each_kind
@pytest.mark.parametrize("scale", [2.0, 0.0, -0.3])
def test_scale(pinned, scale):
    def stock(query, key, value):  # stock takes the square root of a scale
        wide = torch.promote_types(query.dtype, torch.float32)
        scaled = (scale * query.to(wide), key.to(wide), value.to(wide))
        return F.scaled_dot_product_attention(*scaled, is_causal=True, scale=1.0).to(query.dtype)

    tensors = heads(pinned.dtype, 100, 100, 16)
    check_function(functools.partial(ours, is_causal=True, scale=scale), stock, **tensors)


@each_kind
@pytest.mark.parametrize("size", [16, 64, 128])
def test_rows_of_ordinary_and_huge_scores_side_by_side(pinned, size):
    query, key, value = heads(pinned.dtype, 300, 300, size).values()
    key[..., 0] = torch.linspace(1, 1.05, 300, device="cuda") * size**0.5
    query[..., 0] = torch.tensor([0, 41, -45, 46, -46, 300], device="cuda").repeat(50)

    def of_values(attend):
        return lambda value: attend(query.to(value.dtype), key.to(value.dtype), value)

    check_function(of_values(ours), of_values(F.scaled_dot_product_attention), value=value)


@each_kind
def test_grouped_heads_and_another_value_size(pinned):
    check(heads(pinned.dtype, 150, 90, 64, count=6, key_count=2), enable_gqa=True, is_causal=True)
    check(heads(pinned.dtype, 150, 90, 32, value_size=72))
    check(heads(pinned.dtype, 150, 90, 96, value_size=24))


@each_kind
def test_leading_axes_broadcast(pinned):
    def draw(*leading):
        return torch.randn(*leading, 20, 16, device="cuda").to(pinned.dtype)

    mask = torch.rand(3, 1, 20, 20, device="cuda") < 0.8
    check({"query": draw(), "key": draw(), "value": draw()}, mask[0, 0])
    check({"query": draw(2, 3, 4), "key": draw(3, 1), "value": draw(2, 1, 4)}, mask)


@each_kind
def test_more_heads_than_a_grid_axis_holds(pinned):
    check(heads(pinned.dtype, 3, 3, 8, batch=35000, count=2))


@each_kind
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (100, 100, 16),
        (128, 128, 64),
        (197, 333, 64),
        (300, 77, 96),
        (260, 260, 128),
        (150, 270, 160),
        (70, 250, 256),
    ],
    ids=short,
)
def test_dropout_by_replay(pinned, shape, causal):
    pinned.require_head_size(shape[2])
    check_dropout(heads(pinned.dtype, *shape), causal)


def check_dropout(tensors, causal=False):
    scores = (*tensors["query"].shape[:3], tensors["key"].size(2))
    factors = replay.dropout_factors("attention", 0.2, replay.next_seed(), scores)
    check_function(
        functools.partial(ours, dropout_p=0.2, is_causal=causal),
        functools.partial(replay.attention_with(factors), is_causal=causal),
        **tensors,
    )


@each_kind
@pytest.mark.parametrize("size", [16, 64, 80, 128, 192, 256])
def test_few_long_heads(pinned, size, either_order):
    pinned.require_head_size(size)
    tensors = heads(pinned.dtype, 1100, 1100, size, count=6, key_count=3)
    check(tensors, enable_gqa=True)
    check(tensors, enable_gqa=True, is_causal=True)
    check(heads(pinned.dtype, 1100, 1100, size), keep_masks(1100)["window"])
    check_dropout(heads(pinned.dtype, 300, 700, size))


@each_kind
@pytest.mark.parametrize(
    "shape", [(50, 32), (128, 64), (197, 64), (400, 128), (170, 256)], ids=short
)
def test_many_heads_to_a_block(pinned, shape):
    length, size = shape
    pinned.require_head_size(size)
    tensors = heads(pinned.dtype, length, length, size, batch=61, count=7)
    lengths = torch.randint(length + 1, (61, 1, 1, 1), device="cuda")
    check(tensors, torch.arange(length, device="cuda") < lengths)
    check(tensors, is_causal=True)
    check_dropout(tensors)


@each_kind
def test_a_window_over_more_key_tiles_than_a_warp_has_lanes(pinned):
    position = torch.arange(4500, device="cuda")
    check(heads(pinned.dtype, 4500, 4500, 32, 1, 1), (position[:, None] - position).abs() < 300)


@each_kind
def test_a_wrong_backward_mask_is_caught(pinned):
    def with_another_seed(saved):
        return saved + 1 if saved.dtype is torch.int64 else saved

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, with_another_seed)
    with hooks, pytest.raises(AssertionError, match="inaccurate: query"):
        check_dropout(heads(pinned.dtype, 100, 100, 32))


@each_kind
def test_strides_change_nothing_and_runs_repeat(pinned, deterministic):
    clean = heads(pinned.dtype, 600, 600, 64)
    expected = run_function(ours, clean)
    by_token = {name: t.transpose(1, 2).contiguous().transpose(1, 2) for name, t in clean.items()}
    assert_identical(run_function(ours, by_token), expected)
    assert_identical(run_function(ours, {k: awkward(t) for k, t in clean.items()}), expected)


@each_tiled_kind
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_long_runs_of_plain_tiles(pinned, size, causal):
    """The scores rise along the keys, so that each row's reference moves again and again."""
    pinned.require_head_size(size)
    tensors = heads(pinned.dtype, 4300, 4300, size, batch=1, count=8, key_count=2)
    tensors["query"][:, :4, :, 0] = 4 * size**0.5
    tensors["key"][..., 0] = torch.linspace(-3, 3, 4300, device="cuda")
    check(tensors, is_causal=causal, enable_gqa=True)


@each_tiled_kind
@pytest.mark.parametrize(
    "shape", [(1, 9000, 64), (1, 5000, 8), (3, 4100, 128), (70, 6000, 200)], ids=short
)
def test_few_queries_over_many_keys(pinned, shape):
    pinned.require_head_size(shape[2])
    tensors = heads(pinned.dtype, *shape, count=6, key_count=2)
    check(tensors, enable_gqa=True)
    check(tensors, enable_gqa=True, is_causal=True)
    lengths = torch.randint(shape[1], (2, 6, 1, 1), device="cuda")
    lengths[0, :2, 0, 0] = torch.tensor([0, 1])
    check(tensors, torch.arange(shape[1], device="cuda") < lengths, enable_gqa=True)
    check_dropout(heads(pinned.dtype, *shape))


@each_tiled_kind
@pytest.mark.parametrize("counts", [(32, 1), (14, 2)], ids=short)
@pytest.mark.parametrize("size", [20, 128])
def test_few_key_heads(pinned, counts, size, either_order):
    check(heads(pinned.dtype, 700, 650, size, 2, *counts), enable_gqa=True, is_causal=True)


def test_deterministic_mode_repeats_on_one_long_sequence(deterministic):
    tensors = heads(torch.bfloat16, 5000, 5000, 64, batch=1, count=4, key_count=2)
    for causal in (False, True):
        attend = functools.partial(ours, is_causal=causal, enable_gqa=True)
        assert_identical(run_function(attend, tensors), run_function(attend, tensors))


@each_kind
@pytest.mark.parametrize("size", [24, 100])
@pytest.mark.parametrize(
    "shape",
    [(150, 161), (3, 150, 161), (2, 1, 150, 161), (2, 1, 1, 161), (161,), (2, 3, 150, 161)],
    ids=short,
)
def test_a_mask_gets_its_gradient(pinned, shape, size):
    tensors = heads(pinned.dtype, 150, 161, size)
    mask = torch.randn(shape, device="cuda").masked_fill(
        torch.arange(161, device="cuda") < 70, -torch.inf
    )

    def stock(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask.expand(2, 3, 150, 161))

    check_function(ours, stock, **tensors, mask=mask.to(pinned.dtype))
    factors = replay.dropout_factors("attention", 0.2, replay.next_seed(), (2, 3, 150, 161))
    check_function(
        functools.partial(ours, dropout_p=0.2, is_causal=True),
        functools.partial(replay.attention_with(factors), is_causal=True),
        **tensors,
        mask=mask,
    )


@each_tiled_kind
def test_what_is_added_to_whole_rows_has_no_gradient(pinned):
    for keys in (1, 40):
        tensors = heads(pinned.dtype, 30, keys, 16) | {"mask": torch.randn(30, 1, device="cuda")}
        assert not run_function(ours, tensors)["mask"].any()


def test_a_masks_gradient_takes_no_room_for_scores(one_thread):
    tensors = heads(torch.bfloat16, 1024, 1024, 32, batch=16, count=2)
    tensors["mask"] = torch.randn(2, 1024, 1024, device="cuda", dtype=torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_function(ours, tensors)
    assert torch.cuda.max_memory_allocated() - before < 16 * tensors["mask"].nbytes / 2


def test_heads_wider_than_the_tiles_and_rows_wider_than_a_team():
    check(heads(torch.bfloat16, 40, 40, 320))
    check(heads(torch.float32, 40, 40, 129))
    with tileformer.use_attention("materialised"):
        check(heads(torch.float32, 9, 5000, 8), torch.rand(9, 5000, device="cuda") < 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.zeros(2, 3, 9, 16)}, "shapes"),
        ({"key": torch.zeros(2, 2, 8, 16)}, "broadcast"),
        ({"attn_mask": torch.zeros(7, 8)}, "attn_mask has shape"),
        ({"attn_mask": torch.zeros(8, 8, dtype=torch.int32)}, "attn_mask is torch.int32"),
        ({"value": torch.zeros(2, 3, 8, 16).half()}, "value has dtype Half"),
    ],
)
def test_bad_arguments_are_named(change, message):
    tensors = heads(torch.float32, 8, 8, 16)
    with pytest.raises(RuntimeError, match=message):
        ours(**{**tensors, **{name: tensor.cuda() for name, tensor in change.items()}})
    check(tensors)


@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_keys_and_values_with_a_common_offset(dtype):
    """The backward takes each row's mean from the rounded output, and the offsets magnify that.

    Math attention is spared this, so here the peer is stock's own tiled attention.
    """
    tensors = heads(torch.float32, 200, 200, 64, batch=8)
    for name in ("key", "value"):
        tensors[name] = 0.3 * tensors[name] + torch.randn(64, device="cuda")
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        peer = run_function(F.scaled_dot_product_attention, tensors)
    exact = run_function(F.scaled_dot_product_attention, tensors, torch.float64)
    assert_accurate(run_function(ours, tensors), peer, exact, dtype)
