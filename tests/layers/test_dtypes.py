"""Every combination of dtypes: where stock works we agree with it, and elsewhere never lie."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from support.accuracy import DTYPES, assert_accurate_over_draws, short, stock_training_path
from support.layers import converted, each_route, randomised, run_module, stock_layer
from tileformer import _C
from tileformer import functional as TF
from tileformer._dispatch.controls import changed

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:tileformer is using stock")]

FLOATS = [*DTYPES, torch.float64]
MASKS = [None, torch.bool, *FLOATS]
each_autocast = pytest.mark.parametrize("autocast", [None, *FLOATS], ids=short)
each_input = pytest.mark.parametrize("input_dtype", FLOATS, ids=short)


def attempt(module, *inputs, **arguments):
    try:
        return run_module(module, *inputs, **arguments)
    except RuntimeError as error:
        assert "CUDA error" not in str(error) and "INTERNAL ASSERT" not in str(error), error
        return error


def judge(stock, ours, x, autocast, *others, **arguments):
    """Returns whether the call worked."""
    double = copy.deepcopy(stock).double()

    def sides(x):
        with changed("strict", torch.float64 not in (x.dtype, autocast)):
            results = attempt(ours, x, *others, autocast=autocast, **arguments)
        with stock_training_path():
            peer = attempt(stock, x, *others, autocast=autocast, **arguments)
            exact = run_module(double, x, *others, cast=torch.float64, **arguments)
        return results, peer, exact, exact

    results, peer, exact, _ = first = sides(x)
    if isinstance(results, Exception):
        assert isinstance(peer, Exception), results
        return False
    if isinstance(peer, Exception):  # there is no peer, so the coarsest type sets the bound
        used = (x.dtype, autocast, *(tensor.dtype for tensor in results.values()))
        rough = 4 * max(torch.finfo(dtype).eps for dtype in used if dtype)
        for name, tensor in exact.items():
            assert (results[name] - tensor).norm() <= rough * tensor.norm(), name
        return True
    # In float64 stock is its own reference, and under autocast the norms run in float32 even so.
    precision = torch.float32 if torch.float64 in (x.dtype, autocast) else autocast or x.dtype
    assert_accurate_over_draws(first, lambda: sides(torch.randn_like(x)), precision)
    return True


def mask_of(dtype, *shape):
    if dtype is None:
        return None
    values = torch.randn(shape, device="cuda")
    return values > 1 if dtype is torch.bool else values.to(dtype)


@each_route
@each_autocast
@each_input
def test_layers(width, input_dtype, autocast):
    x, worked = torch.randn(4, 48, width, device="cuda").to(input_dtype), 0
    for dtype, norm_first in itertools.product(FLOATS, (False, True)):
        stock = stock_layer("cuda", dtype, width, hidden=256, norm_first=norm_first)
        ours = converted(stock)
        for mask in MASKS:
            masks = {"src_key_padding_mask": mask_of(mask, 4, 48)}
            masks = masks if norm_first else {"src_mask": mask_of(mask, 48, 48)}
            worked += judge(stock, ours, x, autocast, **masks)
    assert worked


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("autocast", DTYPES, ids=short)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_enough_tokens_for_the_own_gemms(dtype, autocast, norm_first):
    stock = stock_layer("cuda", dtype, 256, 4, 1024, norm_first=norm_first)
    x = torch.randn(32, 200, 256, device="cuda", dtype=dtype)
    for save_memory in (False, True):
        assert judge(
            stock, tileformer.convert(converted(stock), save_memory=save_memory), x, autocast
        )


@each_route
@pytest.mark.parametrize("autocast", [None, *DTYPES], ids=short)
@pytest.mark.parametrize("dtype", DTYPES, ids=short)
def test_one_parameter_of_another_dtype(width, dtype, autocast):
    """Sequence first: on a transposed input, stock happens to add `in_proj_bias` of any dtype."""
    x = torch.randn(48, 4, width, device="cuda", dtype=dtype)
    plain = stock_layer("cuda", dtype, width, batch_first=False)
    for (name, _), other in itertools.product(plain.named_parameters(), {*FLOATS} - {dtype}):
        stock = copy.deepcopy(plain)
        stock.get_parameter(name).data = stock.get_parameter(name).data.to(other)
        worked = judge(stock, converted(stock), x, autocast)
        assert worked or autocast is None or other is torch.float64


@each_autocast
@each_input
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_modules(input_dtype, autocast, need_weights):
    x, worked = torch.randn(20, 3, 64, device="cuda").to(input_dtype), 0
    for dtype, memory_dtype, mask in itertools.product(FLOATS, FLOATS, MASKS):
        stock = randomised(nn.MultiheadAttention(64, 4, device="cuda")).to(dtype)
        memory = torch.randn(30, 3, 64, device="cuda").to(memory_dtype)
        arguments = {"attn_mask": mask_of(mask, 20, 30), "need_weights": need_weights}
        worked += judge(stock, converted(stock), x, autocast, memory, memory, **arguments)
    assert worked


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


FUNCTIONS = {
    "linear": (lambda lib, x, w, b: lib.linear(x, w, b), (40, 64), (40,)),
    "layer_norm": (lambda lib, x, w, b: lib.layer_norm(x, (64,), w, b), (64,), (64,)),
    "attention": (
        lambda lib, x, kv, mask: (
            lib.scaled_dot_product_attention(x, kv, kv, mask.detach()) + 0 * mask.sum()
        ),
        (2, 3, 30, 64),
        (20, 30),
    ),
}


@each_autocast
@each_input
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, input_dtype, autocast):
    function, *shapes = FUNCTIONS[name]
    stock, ours = (Function(lambda *a, lib=lib: function(lib, *a)) for lib in (F, TF))
    x, worked = torch.randn(2, 3, 20, 64, device="cuda").to(input_dtype), 0
    for dtypes in itertools.product(FLOATS, repeat=2):
        others = (mask_of(dtype, *shape) for dtype, shape in zip(dtypes, shapes, strict=True))
        worked += judge(stock, ours, x, autocast, *others)
    assert worked


@each_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
def test_a_saved_tensor_that_comes_back_in_another_dtype_is_refused(width, dtype):
    layer = converted(stock_layer("cuda", dtype, width, dropout=0.1))
    x = torch.randn(4, 48, width, device="cuda", dtype=dtype, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(x)
    for target in range(len([*layer.parameters()]), len(saved)):
        count = itertools.count()

        def pack(tensor, target=target, count=count):
            return tensor.half() if next(count) == target else tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = layer(x)
        with pytest.raises(RuntimeError, match=r"tileformer.*Half"):
            output.sum().backward()


def test_the_operators_refuse_mixed_dtypes():
    x, ops = torch.randn(2, 1, 2, 64, device="cuda", dtype=torch.bfloat16), torch.ops.tileformer
    lengths = torch.ones(2, dtype=torch.int32, device="cuda")
    statistics = _C.norm_forward(False, x, None, None, 1e-5, True)[1]
    for call in (
        lambda: ops.softmax_backward(x.float(), x),
        lambda: ops.layer_norm_backward(x.half(), x, statistics, None, True, None, None),
        lambda: ops.linear_backward(x.half(), None, x[0, 0].T.repeat(1, 32), x.dtype, None, None),
        lambda: ops.decode_attention(x, x.half(), x.half(), lengths, 0, 1.0),
        lambda: ops.decode_attention(x, x, x, lengths.long(), 0, 1.0),
        lambda: ops.dequantize_kv(x[..., :36], 64, 1, torch.float32),
    ):
        with pytest.raises(RuntimeError, match="tileformer"):
            call()
