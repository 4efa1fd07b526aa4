"""The decoder's results and gradients against stock's: layer, stack and `Transformer`."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tileformer
from support.accuracy import assert_identical, awkward, stock_training_path
from support.layers import (
    PRECISIONS,
    causal_mask,
    check_module,
    converted,
    padding_mask,
    randomised,
    run_module,
    stock_decoder_layer,
)
from support.profiling import kernels_of, runtime_calls_of
from tileformer import _C

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
OPTIONS = {"dim_feedforward": 96, "dropout": 0.0, "activation": "gelu"}
CLOSE = {"atol": 2e-4, "rtol": 2e-4}
QUERIES, KEYS = 37, 70
each_precision = pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), *(pytest.param("cuda", name, marks=gpu) for name in PRECISIONS)],
)
in_both_families = pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "fp32"), *(pytest.param("cuda", name, marks=gpu) for name in ("fp32", "bf16"))],
)


def inputs_of(device, dtype=torch.float32, lengths=(QUERIES, KEYS), batch_first=True, width=64):
    shapes = ((3, n, width) if batch_first else (n, 3, width) for n in lengths)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def paddings(device, pattern="right"):
    """The sequences' lengths have two different orders."""
    tgt, memory = (
        padding_mask([QUERIES, 1, 20], QUERIES, device),
        padding_mask([9, KEYS, 41], KEYS, device),
    )
    if pattern == "left":
        tgt, memory = tgt.flip(1), memory.flip(1)
    if pattern == "holes":
        tgt, memory = (torch.rand(mask.shape, device=device) < 0.4 for mask in (tgt, memory))
    if pattern == "empty sequences":
        tgt[1], memory[0] = True, True
    if pattern == "no memory":
        memory[:] = True
    masks = {"tgt_key_padding_mask": tgt, "memory_key_padding_mask": memory}
    return {name: mask for name, mask in masks.items() if pattern != f"without {name[:3]}"}


def stock_stack(device, dtype=torch.float32, **options):
    layer, norm = stock_decoder_layer(device, **options), nn.LayerNorm(64, device=device)
    return randomised(nn.TransformerDecoder(layer, 2, norm)).to(dtype)


@contextlib.contextmanager
def fused_calls(device):
    """Yields the calls into C++, of which a GPU must see some."""
    if device == "cpu":
        yield []
        return
    with mock.patch.object(_C, "run_layers", wraps=_C.run_layers) as spy:
        yield spy.call_args_list
    assert spy.called


def check_fused(stock, *inputs, **arguments):
    with fused_calls(inputs[0].device.type):
        check_module(stock, *inputs, **arguments)


@each_precision
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("batch_first", "width"), [(False, 64), (True, 160)])
def test_a_layer(device, precision, norm_first, batch_first, width):
    dtype, autocast = PRECISIONS[precision]
    layer = stock_decoder_layer(
        device, dtype, width, norm_first=norm_first, batch_first=batch_first
    )
    inputs = inputs_of(device, dtype, batch_first=batch_first, width=width)
    mask = causal_mask(QUERIES, QUERIES, device)
    check_fused(layer, *inputs, autocast=autocast, tgt_mask=mask, **paddings(device))


@in_both_families
@pytest.mark.parametrize("kind", ["none", "bool", "for each head", "learned"])
def test_all_four_masks(device, precision, kind):
    dtype, _ = PRECISIONS[precision]
    heads = (3 * 4,) if kind == "for each head" else ()
    shapes = {
        "tgt_mask": (*heads, QUERIES, QUERIES),
        "memory_mask": (*heads, QUERIES, KEYS),
        "tgt_key_padding_mask": (3, QUERIES),
        "memory_key_padding_mask": (3, KEYS),
    }
    masks = {name: torch.randn(shape, device=device).to(dtype) for name, shape in shapes.items()}
    masks = {name: m.requires_grad_() if kind == "learned" else m > 1 for name, m in masks.items()}
    layer = stock_decoder_layer(device, dtype, bias=kind != "none")
    check_fused(layer, *inputs_of(device, dtype), **({} if kind == "none" else masks))


@in_both_families
@pytest.mark.parametrize("lengths", [(QUERIES, KEYS), (150, 33)])
@pytest.mark.parametrize(("with_masks", "padded"), [(False, False), (True, False), (False, True)])
def test_causal_hints_align_the_first_query_with_the_first_key(
    device, precision, lengths, with_masks, padded
):
    dtype, _ = PRECISIONS[precision]
    masks = {
        f"{side}_mask": causal_mask(lengths[0], keys, device)
        for side, keys in zip(("tgt", "memory"), lengths, strict=True)
    }
    padding = {"memory_key_padding_mask": padding_mask([30, 2, 17], lengths[1], device)}
    padding = padding if padded else {}
    with fused_calls(device) as calls:
        check_module(
            stock_decoder_layer(device, dtype),
            *inputs_of(device, dtype, lengths),
            stock_arguments=masks | padding,
            tgt_is_causal=True,
            memory_is_causal=True,
            **(masks if with_masks else {}),
            **padding,
        )
    assert all(all(call.args[-1].causal) for call in calls)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_unbatched(device, batch_first, skip_padding):
    stock = RealTokens(stock_stack(device, batch_first=batch_first))
    masks = {name: mask[2] for name, mask in paddings(device).items()}
    masks["memory_mask"] = torch.rand(4, QUERIES, KEYS, device=device) < 0.2
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=skip_padding)
    check_fused(stock, *(x[0] for x in inputs_of(device)), ours=ours, **masks)


@each_precision
@pytest.mark.parametrize("norm_first", [False, True])
def test_memory_that_is_the_target(device, precision, norm_first):
    dtype, autocast = PRECISIONS[precision]
    x, _ = inputs_of(device, dtype)
    check_fused(stock_stack(device, dtype, norm_first=norm_first), x, x, autocast=autocast)


@gpu
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("narrow", [0, 1], ids=["tgt", "memory"])
def test_under_autocast_either_input_may_have_its_dtype(norm_first, narrow):
    inputs = inputs_of("cuda")
    inputs[narrow] = inputs[narrow].bfloat16()
    layer = stock_decoder_layer("cuda", norm_first=norm_first)
    check_fused(layer, *inputs, autocast=torch.bfloat16)


def test_any_strides(device):
    x, memory = inputs_of(device)
    masks = {name: awkward(mask) for name, mask in paddings(device).items()}
    layer = stock_decoder_layer(device)
    check_fused(layer, awkward(x), awkward(memory), **masks)
    check_fused(layer, x, memory[:1].expand_as(memory))


@pytest.mark.parametrize("wanted", ["memory", "multihead_attn", "self_attn", "linear2"])
def test_only_some_gradients(device, wanted):
    stock, inputs = stock_decoder_layer(device), inputs_of(device)
    results = []
    for layer in (converted(stock), stock):
        x, memory = (tensor.clone() for tensor in inputs)
        layer.requires_grad_(False)
        (memory if wanted == "memory" else getattr(layer, wanted)).requires_grad_()
        layer(x, memory).mul(x).sum().backward()
        results.append([tensor.grad for tensor in (memory, *layer.parameters())])
    torch.testing.assert_close(*results, **CLOSE)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 7), (3, 0, 7), (3, 5, 0)])
def test_empty_input(device, batch, queries, keys, padded, skip_padding):
    stock = stock_decoder_layer(device)
    x, memory = (torch.randn(batch, n, 64, device=device) for n in (queries, keys))
    masks = {
        f"{side}_key_padding_mask": torch.zeros(batch, n, dtype=torch.bool, device=device)
        for side, n in (("tgt", queries), ("memory", keys))
        if padded
    }
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=skip_padding)
    with fused_calls(device):
        results = run_module(ours, x, memory, **masks)
    assert (results["output 0"].shape, results["input 1"].shape) == (x.shape, memory.shape)
    if keys:
        assert not any(tensor.any() for tensor in results.values())
        return
    # No key is the same as one that is hidden.
    hidden = torch.ones(batch, 1, dtype=torch.bool, device=device)
    with stock_training_path():
        expected = run_module(stock, x, x[:, :1], memory_key_padding_mask=hidden)
    del results["input 1"], expected["input 1"]
    torch.testing.assert_close(results, expected, **CLOSE)


@each_precision
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_whole_transformer(device, precision, norm_first):
    dtype, autocast = PRECISIONS[precision]
    model = nn.Transformer(64, 4, 1, 2, norm_first=norm_first, device=device, **OPTIONS)
    padding = padding_mask([KEYS, 9, 41], KEYS, device)
    with fused_calls(device) as calls:
        check_module(
            randomised(model).to(dtype),
            *inputs_of(device, dtype, (KEYS, QUERIES), batch_first=False),
            autocast=autocast,
            tgt_mask=causal_mask(QUERIES, QUERIES, device),
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )
    assert [len(call.args[1]) for call in calls] == [1, 2] * (device == "cuda")  # a call a stack


def test_inference_with_padding(device):
    stock = randomised(nn.Transformer(64, 4, 2, 1, batch_first=True, device=device, **OPTIONS))
    source, target = inputs_of(device, lengths=(20, 7))
    padding = padding_mask([18, 9, 3], 20, device)
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    with torch.no_grad():
        output = converted(stock.eval())(source, target, **masks)
        with stock_training_path():
            torch.testing.assert_close(output, stock(source, target, **masks), atol=1e-4, rtol=1e-4)


@gpu
def test_a_plain_step_has_no_host_sync_and_can_be_captured(deterministic):
    model = tileformer.Transformer(64, 4, 1, 2, batch_first=True, device="cuda", **OPTIONS)
    inputs = inputs_of("cuda", lengths=(KEYS, QUERIES))
    masks = {"tgt_mask": causal_mask(QUERIES, QUERIES, "cuda"), **paddings("cuda")}
    rows = tileformer.explain(model, *inputs, **masks)
    assert [row.path for row in rows] == ["fused", "kernels", "fused", "fused", "kernels"]
    with runtime_calls_of() as calls:
        model(*inputs, **masks).sum().backward()
    assert "cudaStreamSynchronize" not in calls
    tileformer.convert(model.decoder, skip_padding=True)
    with torch.no_grad():
        expected = model(*inputs, **masks)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = model(*inputs, **masks)
    graph.replay()
    torch.testing.assert_close(output, expected, **CLOSE)


class RealTokens(nn.Module):
    """What a loss that reads real tokens alone sees of a decoder."""

    def __init__(self, decoder, batch_first=True):
        super().__init__()
        self.decoder, self.batch_first = decoder, batch_first

    def forward(self, *inputs, **masks):
        output, padding = self.decoder(*inputs, **masks), masks.get("tgt_key_padding_mask")
        if padding is None:
            return output
        hidden = padding.isneginf() if padding.is_floating_point() else padding
        return output.masked_fill((hidden if self.batch_first else hidden.T)[..., None], 0.0)


def check_packed(stock, *inputs, **arguments):
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    with fused_calls(inputs[0].device.type) as calls:
        check_module(stock, *inputs, ours=ours, **arguments)
    assert all(starts is not None for call in calls for starts in call.args[4])


@in_both_families
@pytest.mark.parametrize(
    "pattern",
    ["right", "left", "holes", "empty sequences", "no memory", "without tgt", "without mem"],
)
@pytest.mark.parametrize("by", ["hints", "masks"])
def test_skip_padding(device, precision, pattern, by):
    dtype, _ = PRECISIONS[precision]
    causal = {
        "tgt_mask": causal_mask(QUERIES, QUERIES, device),
        "memory_mask": causal_mask(QUERIES, KEYS, device),
    }
    if by == "masks":
        causal["memory_mask"] = torch.rand(QUERIES, KEYS, device=device) < 0.3
    hints, masks = {"tgt_is_causal": True, "memory_is_causal": True}, paddings(device, pattern)
    check_packed(
        RealTokens(stock_decoder_layer(device, dtype)),
        *inputs_of(device, dtype),
        stock_arguments=causal | masks,
        **(hints if by == "hints" else causal),
        **masks,
    )


@each_precision
@pytest.mark.parametrize("norm_first", [False, True])
def test_skip_padding_in_a_whole_transformer(device, precision, norm_first):
    dtype, autocast = PRECISIONS[precision]
    model = nn.Transformer(64, 4, 1, 2, norm_first=norm_first, device=device, **OPTIONS)
    masks = paddings(device)
    stock = RealTokens(randomised(model).to(dtype), batch_first=False)
    with pytest.warns(UserWarning, match="needs its memory_key_padding_mask"):
        ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    check_fused(
        stock,
        *inputs_of(device, dtype, (KEYS, QUERIES), batch_first=False),
        ours=ours,
        autocast=autocast,
        tgt_mask=causal_mask(QUERIES, QUERIES, device),
        src_key_padding_mask=masks["memory_key_padding_mask"],
        **masks,
    )


def test_skip_padding_takes_finite_values_for_biases(device):
    masks = {
        name: torch.randn(mask.shape, device=device).masked_fill(mask, -torch.inf).requires_grad_()
        for name, mask in paddings(device, "holes").items()
    }
    check_packed(RealTokens(stock_decoder_layer(device)), *inputs_of(device), **masks)


def test_skip_padding_with_memory_that_is_the_target(device):
    x, padding = inputs_of(device)[0], paddings(device)["tgt_key_padding_mask"]
    stock = RealTokens(stock_stack(device))
    check_packed(stock, x, x, tgt_key_padding_mask=padding, memory_key_padding_mask=padding)
    check_packed(stock, x, x, tgt_key_padding_mask=padding)


@pytest.mark.parametrize("way", ["one call", "hooked layer", "composed", "stock's stack"])
@pytest.mark.parametrize("pattern", ["right", "without tgt"])
def test_skipped_padding_is_never_read_and_comes_out_as_zeros(device, way, pattern):
    stock, (x, memory) = stock_stack(device), inputs_of(device)
    stock.norm, masks = None, paddings(device, pattern)
    ours = copy.deepcopy(stock)
    tileformer.convert(ours.layers if way == "stock's stack" else ours, skip_padding=True)
    if way in ("hooked layer", "composed"):
        hooked = ours.layers[0].norm3 if way == "composed" else ours.layers[0]
        hooked.register_forward_hook(lambda *_: None)
    expected = RealTokens(stock)(x, memory, **masks)
    for tokens, side in ((x, "tgt"), (memory, "memory")):
        if (mask := masks.get(f"{side}_key_padding_mask")) is not None:
            tokens[mask] = torch.nan
    results = run_module(ours, x, memory, **masks)
    torch.testing.assert_close(results["output 0"], expected, **CLOSE)
    assert all(tensor.isfinite().all() for tensor in results.values())


@gpu
@pytest.mark.parametrize("pattern", ["right", "without tgt", "without mem"])
def test_a_stack_packs_once_and_layers_share_their_syncs(pattern):
    ours = tileformer.convert(stock_stack("cuda"), skip_padding=True)
    inputs, masks = inputs_of("cuda"), paddings("cuda", pattern)
    with kernels_of() as names:
        ours(*inputs, **masks)
    assert sum("move_tokens" in name for name in names) == 3
    tileformer.revert(ours), tileformer.convert(ours.layers, skip_padding=True)
    with mock.patch.object(_C, "plan_packing", wraps=_C.plan_packing) as plan_packing:
        ours(*inputs, **masks)
    assert plan_packing.call_count == 2


@gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_save_memory(precision, norm_first, activation, deterministic):
    dtype, autocast = PRECISIONS[precision]
    options = {"norm_first": norm_first, "activation": activation, "dropout": 0.1}
    plain = converted(stock_decoder_layer("cuda", dtype, 160, hidden=640, **options))
    lean = tileformer.convert(copy.deepcopy(plain), save_memory=True)
    inputs, held, results = inputs_of("cuda", dtype, (128, 128), width=160), [], []

    def weigh(tensor):
        held[-1] += 0 if isinstance(tensor, nn.Parameter) else tensor.nbytes
        return tensor

    for layer in (plain, lean):
        held.append(0)
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(weigh, lambda t: t), fused_calls("cuda"):
            results.append(run_module(layer, *inputs, autocast=autocast, tgt_is_causal=True))
    assert_identical(*results)
    assert held[1] <= 0.9 * held[0]


@pytest.mark.parametrize(
    "site", ["self_attn", "dropout1", "multihead_attn", "dropout2", "dropout", "dropout3"]
)
def test_a_rate_of_one_acts_at_its_site_alone(device, site):
    layer = stock_decoder_layer(device)
    setattr(getattr(layer, site), "dropout" if "attn" in site else "p", 1.0)
    check_fused(layer, *inputs_of(device))


def test_the_blocks_drop_independently(device):
    """Each block adds a power of two where it is kept."""
    layer = converted(stock_decoder_layer(device, norm_first=True, dropout=0.5))
    lasts = layer.self_attn.out_proj, layer.multihead_attn.out_proj, layer.linear2
    for bit, linear in enumerate(lasts):
        nn.init.zeros_(linear.weight), nn.init.constant_(linear.bias, 2**bit / 2)
    x = torch.zeros(4, 64, 64, device=device)
    with fused_calls(device):
        outputs = [layer(x, x).int().flatten() for _ in range(2)]
    kept = torch.stack([output >> bit & 1 for output in outputs for bit in range(3)]).float()
    assert (kept.mean(1) - 0.5).abs().max() < 0.03
    assert torch.corrcoef(kept).triu(1).abs().max() < 0.05


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_dropout(device, use_reentrant):
    ours, inputs, results = converted(stock_stack(device, dropout=0.2)), inputs_of(device), []
    for run in (ours, lambda *both: checkpoint(ours, *both, use_reentrant=use_reentrant)):
        torch.manual_seed(1), ours.zero_grad()
        x, memory = (tensor.clone().requires_grad_() for tensor in inputs)
        run(x, memory).mul(inputs[0]).sum().backward()
        results.append([tensor.grad for tensor in (x, memory, *ours.parameters())])
    torch.testing.assert_close(*results, **CLOSE)
