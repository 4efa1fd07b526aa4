"""The layer and the stack with `cache=`, against stock's causal forward over the whole sequence."""

import copy

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import HALF_DTYPES, assert_accurate, short, stock_training_path
from tileformer import KVCache

PIECES = [21, 1, 1, 3, 12, 1, 1]
LENGTH = sum(PIECES)


def build(device, dtype=torch.bfloat16, layers=2, width=128, heads=2, **options):
    """`ours, stock`: a stack, or with no `layers` one layer."""
    options.setdefault("batch_first", True)
    stock = nn.TransformerEncoderLayer(width, heads, 96, activation="gelu", **options)
    if layers:
        stock = nn.TransformerEncoder(stock, layers, nn.LayerNorm(width), False)
    for parameter in stock.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    stock = stock.to(device, dtype).eval()
    return tileformer.convert(copy.deepcopy(stock)), stock


def in_pieces(model, x, cache, axis=1, padding=None):
    paddings = [None] * len(PIECES) if padding is None else padding.split(PIECES, -1)
    outputs = [
        model(piece, src_key_padding_mask=hidden, is_causal=True, cache=cache)
        for piece, hidden in zip(x.split(PIECES, axis), paddings, strict=True)
    ]
    return torch.cat(outputs, axis)


def check_against_whole(output, stock, x, precision, padding=None):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
    with stock_training_path():
        peer = stock(x, mask, padding)
        with torch.autocast(x.device.type, enabled=False):
            exact = copy.deepcopy(stock).double()(x.double(), mask, padding)
    real = ... if padding is None else ~padding
    assert_accurate(*({"output": t[real]} for t in (output, peer, exact)), precision)


@torch.no_grad()
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=short)
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("layers", "width", "heads"), [(0, 128, 2), (2, 256, 2), (2, 60, 3)])
def test_equals_the_whole_forward(device, dtype, norm_first, layers, width, heads):
    ours, stock = build(device, dtype, layers, width, heads, norm_first=norm_first)
    x = torch.randn(3, LENGTH, width, device=device, dtype=dtype)
    cache = KVCache.for_model(ours, 3, LENGTH, bits=16)
    check_against_whole(in_pieces(ours, x, cache), stock, x, dtype)


@torch.no_grad()
@pytest.mark.parametrize("shape", [(LENGTH, 3, 128), (LENGTH, 128)])
def test_sequence_first_and_unbatched(device, shape):
    ours, stock = build(device, batch_first=False, bias=False)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    cache = KVCache.for_model(ours, 3 if len(shape) == 3 else 1, LENGTH, bits=16)
    check_against_whole(in_pieces(ours, x, cache, axis=0), stock, x, x.dtype)


@torch.no_grad()
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_weights(device, autocast):
    ours, stock = build(device, torch.float32, norm_first=True)
    x = torch.randn(3, LENGTH, 128, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        cache = KVCache.for_model(ours, 3, LENGTH, bits=16)
        check_against_whole(in_pieces(ours, x, cache), stock, x, torch.bfloat16)


@torch.no_grad()
@pytest.mark.parametrize("as_float", [False, True])
def test_prompts_padded_on_either_side(device, as_float):
    ours, stock = build(device)
    x = torch.randn(3, LENGTH, 128, device=device, dtype=torch.bfloat16)
    padding = torch.zeros(3, LENGTH, dtype=torch.bool, device=device)
    padding[0, :9] = padding[1, 5:21] = padding[2, 24:30] = True
    given = torch.where(padding, -torch.inf, 0.0) if as_float else padding
    cache = KVCache.for_model(ours, 3, LENGTH - 6, bits=16)
    check_against_whole(in_pieces(ours, x, cache, padding=given), stock, x, x.dtype, padding)


@torch.no_grad()
def test_the_int4_default_stays_close(device):
    ours, _ = build(device)
    x = torch.randn(3, LENGTH, 128, device=device, dtype=torch.bfloat16)
    whole = ours(x, is_causal=True).float()
    error = (in_pieces(ours, x, KVCache.for_model(ours, 3, LENGTH)) - whole).norm() / whole.norm()
    assert 0.005 < error < 0.06


@torch.no_grad()
@pytest.mark.gpu
def test_a_step_as_a_graph():
    ours, _ = build("cuda")
    x = torch.randn(3, LENGTH, 128, device="cuda", dtype=torch.bfloat16)
    cache = KVCache.for_model(ours, 3, LENGTH)
    ours(x[:, :30], is_causal=True, cache=cache)
    twin, token = copy.deepcopy(cache), x[:, :1].clone()
    ours(token, is_causal=True, cache=copy.deepcopy(cache))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = ours(token, is_causal=True, cache=cache)
    for position in range(30, LENGTH):
        token.copy_(x[:, position, None])
        graph.replay()
        assert torch.equal(output, ours(token, is_causal=True, cache=twin))


@torch.no_grad()
def test_under_torch_compile():
    ours, _ = build("cpu", layers=0)
    x = torch.randn(3, LENGTH, 128, dtype=torch.bfloat16)
    compiled, eager = (
        in_pieces(model, x, KVCache.for_model(ours, 3, LENGTH))
        for model in (torch.compile(ours, backend="eager", dynamic=True), ours)
    )
    assert torch.equal(compiled, eager)


def test_the_argument_does_not_trip_the_onnx_tracer(tmp_path):
    onnx = pytest.importorskip("onnx")
    ours, _ = build("cpu", torch.float32, layers=1)
    torch.onnx.export(ours, (torch.randn(2, 3, 128),), tmp_path / "m.onnx", dynamo=False)
    assert len(onnx.load(tmp_path / "m.onnx").graph.input) == 1


def test_a_gradient_is_refused(device):
    ours, _ = build(device)
    x = torch.randn(3, LENGTH, 128, device=device, dtype=torch.bfloat16)
    output = in_pieces(ours, x, KVCache.for_model(ours, 3, LENGTH))
    with pytest.raises(RuntimeError, match="no gradient"):
        output.sum().backward()


def test_the_other_childrens_hooks_fire():
    ours, _ = build("cpu")
    calls = []
    for module in (ours.layers[1], ours.layers[1].linear1, ours.layers[1].norm2):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    x = torch.randn(1, 2, 128, dtype=torch.bfloat16)
    ours(x, is_causal=True, cache=KVCache.for_model(ours, 1, 2))
    assert calls == [ours.layers[1].linear1, ours.layers[1].norm2, ours.layers[1]]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda last, call: call.update(is_causal=None), "is_causal=True"),
        (lambda last, call: call.update(cache=call["cache"][0]), "has 1 layers"),
        (lambda last, call: call.update(cache={}), "must be a tileformer.KVCache"),
        (lambda last, call: call.update(src=call["src"].repeat(1, 2, 1)), "capacity of 5"),
        (lambda last, call: call.update(src_key_padding_mask=torch.ones(1, 3)), "only 0 and -inf"),
        (lambda last, call: last.train(), r"call eval\(\)"),
        (lambda last, call: last.self_attn.register_forward_hook(print), "self_attn has a hook"),
        (lambda last, call: setattr(last, "_sa_block", print), "_sa_block is overridden"),
        (lambda last, call: setattr(last, "__class__", nn.TransformerEncoderLayer), "convert"),
    ],
)
def test_what_a_cache_cannot_serve_is_refused_before_it_changes(spoil, cause):
    ours, _ = build("cpu")
    cache = KVCache.for_model(ours, 1, 5)
    call = {"src": torch.randn(1, 3, 128).bfloat16(), "is_causal": True, "cache": cache}
    spoil(ours.layers[-1], call)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
        ours(**call)
    assert not cache.state_dict()["lengths"].any()
