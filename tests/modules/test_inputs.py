"""Shapes, strides, dtypes, devices and autograd, on the stock path and on the kernels."""

import gc

import pytest
import torch

import tileformer
from support.accuracy import assert_identical, awkward, differentiate, short, unaligned
from support.layers import (
    check_module,
    each_route,
    our_layer,
    padding_mask,
    run_module,
    stock_layer,
)

each_order = pytest.mark.parametrize("norm_first", [False, True], ids=["post", "pre"])
each_form = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("shape", [(5, 11, 64), (11, 64)], ids=short)
def test_layouts(device, shape, batch_first):
    check_module(stock_layer(device, batch_first=batch_first), torch.randn(shape, device=device))


@pytest.mark.parametrize("shape", [(64,), (2, 3, 4, 64), (2, 3, 63)], ids=short)
def test_other_ranks_and_widths_raise(device, shape):
    with pytest.raises(AssertionError, match=r"src has shape .* 64"):
        our_layer(device)(torch.randn(shape, device=device))


@each_form
@each_order
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)], ids=short)
@pytest.mark.parametrize("padded", [False, True])
def test_empty_input(device, shape, padded, norm_first, dtype):
    layer = our_layer(device, dtype, dropout=0.1, norm_first=norm_first)
    padding = torch.zeros(shape, dtype=torch.bool, device=device) if padded else None
    x = torch.randn(*shape, 64, device=device, dtype=dtype)
    results = run_module(layer, x, src_key_padding_mask=padding)
    assert results["output 0"].shape == x.shape
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.gpu
@each_form
@pytest.mark.parametrize("disguise", [awkward, unaligned])
@each_route
def test_strides_change_nothing(disguise, dtype, width):
    layer, x = (
        our_layer("cuda", dtype, width=width),
        torch.randn(3, 70, width, device="cuda", dtype=dtype),
    )
    masks = {
        "src_mask": torch.rand(12, 70, 70, device="cuda") < 0.2,
        "src_key_padding_mask": padding_mask([70, 9, 33], 70, "cuda"),
    }
    expected = run_module(layer, x, **masks)
    for parameter in layer.parameters():
        parameter.data = disguise(parameter.data)
    masks = {name: disguise(mask) for name, mask in masks.items()}
    assert_identical(run_module(layer, disguise(x), **masks), expected)


@each_form
@each_order
@each_route
def test_arguments_are_not_written_and_the_output_may_be(device, norm_first, dtype, width):
    layer = our_layer(device, dtype, width=width, norm_first=norm_first)
    x = torch.randn(3, 20, width, device=device, dtype=dtype, requires_grad=True)
    twos, original = torch.full_like(x, 2), x.detach().clone()
    (expected,) = torch.autograd.grad(layer(x), x, twos)
    assert (twos == 2).all()
    assert torch.equal(x, original)
    assert torch.equal(torch.autograd.grad(layer(x).mul_(2).sum(), x)[0], expected)
    assert torch.equal(torch.autograd.grad(layer(x), x, twos[0, 0, 0].expand_as(x))[0], expected)


def test_mismatched_dtypes_raise(device):
    layer, x = our_layer(device), torch.randn(2, 5, 64, device=device)
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.bfloat16())
    assert layer(x).isfinite().all()


@pytest.mark.gpu
def test_mixed_devices_raise():
    layer, x = our_layer("cuda"), torch.randn(2, 5, 64, device="cuda")
    with pytest.raises(RuntimeError, match="mask is on cpu"):
        layer(x, torch.zeros(5, 5))
    layer.norm2.cpu()
    with pytest.raises(RuntimeError, match=r"norm2\.weight is on cpu"):
        layer(x)


@each_order
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short)
def test_autocast_output_dtype(device, dtype, training, norm_first):
    layer = our_layer(device, norm_first=norm_first).train(training)
    with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(training):
        output = layer(torch.randn(2, 5, 64, device=device, dtype=dtype))
    upcast = device == "cuda" and not norm_first
    assert output.dtype is (torch.float32 if upcast else torch.promote_types(dtype, torch.bfloat16))


@pytest.mark.gpu
@each_order
@each_route
def test_overflow_reaches_the_gradient_scaler(norm_first, width):
    layer = our_layer("cuda", width=width, activation="relu", dropout=0.1, norm_first=norm_first)
    with torch.autocast("cuda", torch.float16):
        output = layer(torch.randn(2, 50, width, device="cuda"))
    output.backward(1e8 * torch.randn_like(output))
    assert not layer.linear1.weight.grad.isfinite().all()


@pytest.mark.gpu
@each_form
def test_runs_on_the_current_stream_without_a_sync(dtype):
    layer, x = our_layer("cuda", dtype), torch.randn(4, 64, 64, device="cuda", dtype=dtype)
    padding = padding_mask([64, 1, 2, 3], 64, "cuda")
    expected = run_module(layer, x, src_key_padding_mask=padding)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            results = run_module(layer, late.copy_(x), src_key_padding_mask=padding)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_identical(results, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_inputs_device():
    check_module(stock_layer("cuda:1"), torch.randn(2, 9, 64, device="cuda:1"))


@each_form
@each_route
def test_retain_graph_and_offloading(device, dtype, width):
    layer = our_layer(device, dtype, width=width, activation="relu")
    x = torch.randn(3, 21, width, device=device, dtype=dtype, requires_grad=True)
    output = layer(x)
    first, second = (torch.autograd.grad(output, x, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    if device == "cuda":
        with torch.autograd.graph.saved_tensors_hooks(awkward, lambda tensor: tensor):
            assert torch.equal(torch.autograd.grad(layer(x), x, x)[0], first)


def test_a_weight_edited_before_backward_raises(device):
    layer = our_layer(device)
    output = layer(torch.randn(2, 5, 64, device=device))
    with torch.no_grad():
        layer.linear2.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.gpu
def test_keeps_no_memory_and_no_cycles(one_thread):
    layer = tileformer.convert(stock_layer("cuda", torch.bfloat16, dropout=0.1))

    def step(length):
        x = torch.randn(2, length, 64, device="cuda", dtype=torch.bfloat16)
        layer(x)
        differentiate(layer(x), dict(layer.named_parameters()))

    step(5)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        for length in range(6, 60):
            step(length)
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
