"""`torch.ops.tileformer`: schemas, fake kernels and gradients agree with the real ones."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode

from support.accuracy import differentiate
from support.layers import PRECISIONS, each_route, our_layer, run_module
from tileformer import _fusion, use_attention
from tileformer._operators import layer_plan
from tileformer._operators.layer import LoweredLayer

pytestmark = pytest.mark.gpu
ops = torch.ops.tileformer


def leaf(*sizes, dtype=torch.bfloat16):
    return torch.randn(sizes, device="cuda", dtype=dtype, requires_grad=True)


def heads(length):
    return leaf(2, length, 3, 16).detach().transpose(1, 2).requires_grad_()


def attention(kind, dropout, mask):
    seed = torch.tensor([5], device="cuda")
    return heads(9), heads(11), heads(11), None, mask, seed, kind, None, dropout, False, False


def plan_for(layer, kind, autocast):
    parts = _fusion.read_parts(layer)
    flags = parts.attention.batch_first, layer.norm_first, False, layer.save_memory
    options = 4, *flags, parts.activation, kind, parts.eps, parts.dropout
    return parts.parameters, options, layer_plan.Plan(*options, autocast)


def whole_layer():
    parameters, options, _ = plan_for(our_layer("cuda", bias=False), "portable", None)
    return leaf(2, 9, 64, dtype=torch.float32), *parameters, None, None, *options, None, 0


def masked_layer():
    layer = our_layer("cuda", torch.bfloat16, 160)
    parameters, options, _ = plan_for(layer, "materialised", None)
    return leaf(2, 9, 160), *parameters, None, leaf(1, 1, 9, 9), *options, None, 0


def layer_forward():
    x, seed = leaf(2, 9, 160), torch.tensor([5], device="cuda")
    layer = our_layer("cuda", x.dtype, 160, dropout=0.25)
    parameters, _, plan = plan_for(layer, "materialised", None)
    plan = layer_plan.for_training(plan, x, parameters[:8:2])
    tensors = [tensor.detach() for tensor in (x, *parameters)]
    return *tensors, None, leaf(1, 1, 9, 9).detach(), seed, *plan


def layer_backward():
    arguments = layer_forward()
    output, kept = ops.encoder_layer_forward(*arguments)
    saved = dict(zip(arguments[-1], kept, strict=True))
    saved[layer_plan.Saved.ATTENTION_INPUT] = arguments[0]
    by_slot = [saved.get(slot) for slot in range(layer_plan.Saved.COUNT)]
    return torch.randn_like(output), *arguments[1:-1], by_slot, [True] * 14


# The other backward operators are checked as part of their forwards' gradients.
CASES = {
    "encoder_layer": whole_layer,
    "encoder_layer-masked": masked_layer,
    "encoder_layer_inference": lambda: layer_forward()[:-1],
    "encoder_layer_forward": layer_forward,
    "encoder_layer_backward": layer_backward,
    "attention_forward-tiled": lambda: attention("portable", 0.25, None),
    "attention_forward-materialised": lambda: attention("materialised", 0.25, leaf(1, 3, 9, 11)),
    "layer_norm_forward": lambda: (leaf(3, 5, 24), leaf(24), None, 1e-5),
    "linear_forward": lambda: (leaf(3, 5, 24), leaf(7, 24), leaf(7)),
    "batched_product": lambda: (leaf(2, 3, 8, 5), True, leaf(2, 3, 7, 8), True, 0.5),
    "softmax_forward": lambda: (leaf(3, 5, 24),),
    "to_heads": lambda: (leaf(3, 5, 24), 2, 3, leaf(24)),
    "to_tokens": lambda: (leaf(3, 2, 4, 5, 8),),
    "token_sums": lambda: (leaf(3, 5, 24).detach(),),
}


@pytest.mark.parametrize("case", CASES)
def test_opcheck(case):
    outcomes = torch.library.opcheck(getattr(ops, case.split("-")[0]).default, CASES[case]())
    assert {*outcomes.values()} == {"SUCCESS"}


@each_route
@pytest.mark.parametrize("kind", ["portable", "materialised"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_one_plan_serves_every_size(width, kind, precision, deterministic):
    dtype, autocast = PRECISIONS[precision]
    for norm_first, activation, lean, hidden in itertools.product(
        (False, True), ("relu", "gelu"), (False, True), (8, 1024)
    ):
        options = {"norm_first": norm_first, "activation": activation, "batch_first": norm_first}
        layer = our_layer("cuda", dtype, width, hidden=hidden, dropout=0.25, **options)
        layer.save_memory = lean
        parameters, _, plan = plan_for(layer, kind, autocast)
        plan = layer_plan.for_training(plan, leaf(1, 1, width, dtype=dtype), parameters[:8:2])
        for sizes in ((0, 3), (1, 1), (5, 7), (3, 400)):
            x = leaf(*sizes, width, dtype=dtype)
            with use_attention(kind), torch.random.fork_rng(devices=[torch.cuda.current_device()]):
                expected = run_module(layer, x, autocast=autocast)
            seed = torch.empty(1, dtype=torch.int64, device="cuda").random_()
            tensors = x, *parameters, None, None, seed
            with torch.no_grad():
                saved = ops.encoder_layer_forward(*tensors, *plan)[1]
                with FakeTensorMode(allow_non_fake_inputs=True):
                    fakes = ops.encoder_layer_forward(*tensors, *plan)[1]
            output = LoweredLayer.apply(plan, *tensors)
            assert [(t.shape, t.dtype) for t in saved] == [(t.shape, t.dtype) for t in fakes]
            results = differentiate(output, {"input 0": x, **dict(layer.named_parameters())})
            errors = [(results[name] - exact).float().norm() for name, exact in expected.items()]
            scales = [exact.float().norm() for exact in expected.values()]
            # What is recomputed may round differently.
            tolerance = 16 * torch.finfo(autocast or dtype).eps * lean
            assert (torch.stack(errors) <= tolerance * torch.stack(scales)).all(), (plan, sizes)
