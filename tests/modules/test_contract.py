"""What a drop-in must keep, beyond what the tests of each topic show."""

import copy
import itertools
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize, prune

import tileformer
from support import replay
from support.accuracy import assert_identical, stock_training_path
from support.layers import (
    check_module,
    converted,
    our_layer,
    padding_mask,
    run_module,
    stock_layer,
)
from support.profiling import kernels_of

gpu = pytest.mark.gpu
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def x(device):
    return torch.randn(3, 20, 64, device=device)


def test_building_and_converting_touch_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("CUDA was asked for"))
    layer = tileformer.TransformerEncoderLayer(16, 2, batch_first=True, skip_padding=True)
    stack = tileformer.convert(tileformer.TransformerEncoder(layer, 2), save_memory=True)
    assert stack(torch.ones(1, 2, 16)).is_cpu


def test_parameters_keep_their_order_and_an_optimizer_goes_on(x):
    stock = stock_layer(x.device)
    ours = copy.deepcopy(stock)
    optimizers = [torch.optim.SGD(m.parameters(), 0.01, momentum=0.9) for m in (ours, stock)]
    tileformer.convert(ours)
    assert [name for name, _ in ours.named_parameters()] == [*stock.state_dict()]
    assert not [*ours.buffers()]
    for _, (layer, optimizer) in itertools.product(
        range(3), zip((ours, stock), optimizers, strict=True)
    ):
        layer(x).sin().mean().backward()  # and gradients accumulate
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=1e-5, rtol=1e-5)


def test_a_layer_moves_between_dtypes_and_devices_after_a_forward(x):
    layer = tileformer.convert(our_layer(x.device).bfloat16().float(), save_memory=True)
    expected = layer(x)
    assert layer.bfloat16()(x.bfloat16()).dtype is torch.bfloat16
    assert torch.equal(layer.cpu().float().to(x.device)(x), expected)
    assert layer.to("meta").to_empty(device=x.device).save_memory


@gpu
def test_frozen_weights_skip_their_work():
    layer, x = our_layer("cuda", torch.half, 160), torch.randn(4, 64, 160, device="cuda").half()
    counts = []
    for frozen in (nn.Identity(), layer.self_attn, layer):
        frozen.requires_grad_(False)
        layer.norm2.requires_grad_(True)
        layer.zero_grad()
        output = layer(x)
        with kernels_of() as names:
            output.backward(x)
        counts.append(len(names))
        assert all((p.grad is not None) == p.requires_grad for p in layer.parameters())
    assert counts[0] > counts[1] > counts[2]


def test_the_layers_own_training_flag_decides_nothing(x):
    layer = our_layer(x.device, dropout=0.5).eval()
    expected, layer.training = layer(x), True
    assert torch.equal(layer(x), expected)
    layer.eval().dropout1.train()
    with torch.no_grad():
        assert not torch.equal(layer(x), expected)


@torch.no_grad()
def test_inference_follows_the_training_path(x):
    """Stock's fast path would run ReLU here, and take the mask for a bool one."""
    stock = stock_layer(x.device, activation="relu").eval()
    stock.activation, ones = nn.GELU("tanh"), torch.ones(3, 20, device=x.device)
    with stock_training_path():
        expected = stock(x)
    torch.testing.assert_close(converted(stock)(x, src_key_padding_mask=ones), expected, **CLOSE)


@gpu
@pytest.mark.parametrize("scale", [2.0**8, 2.0**40])
def test_the_gradient_scaler_skips_a_step_only_on_overflow(scale):
    layer, x = our_layer("cuda"), torch.randn(3, 20, 64, device="cuda")
    before, scaler = layer.linear1.weight.clone(), torch.amp.GradScaler(init_scale=scale)
    with torch.autocast("cuda", torch.half):
        loss = layer(x).sin().mean()
    scaler.scale(loss).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 1.0))
    assert torch.equal(layer.linear1.weight, before) == (scale > 2**16)


def test_the_argument_decides_a_square_masks_kind(device):
    stock, x = stock_layer(device), torch.randn(9, 9, 64, device=device)
    mask = torch.rand(9, 9, device=device) < 0.3
    check_module(stock, x, src_mask=mask)
    check_module(stock, x, src_key_padding_mask=mask)


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shared_mask_is_not_expanded(dtype):
    layer, x = our_layer("cuda", dtype), torch.randn(16, 2048, 64, device="cuda", dtype=dtype)
    mask, peaks = torch.randn(2048, 2048, device="cuda"), []
    for arguments in ({}, {}, {"src_mask": mask}):
        torch.cuda.reset_peak_memory_stats()
        run_module(layer, x, **arguments)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] - peaks[1] < mask.nbytes


def test_real_tokens_do_not_depend_on_the_amount_of_padding(x):
    layer = our_layer(x.device)
    for before, after in ((0, 1), (130, 0), (61, 250)):
        padding = F.pad(torch.zeros(3, 20, device=x.device), (before, after), value=1).bool()
        output = layer(F.pad(x, (0, 0, before, after), value=7.0), None, padding)
        torch.testing.assert_close(output[:, before : before + 20], layer(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_large_finite_values_are_numbers(x, dtype):
    layer, x = our_layer(x.device, dtype), x.to(dtype)
    uniform, mask = copy.deepcopy(layer), torch.zeros(20, 20, device=x.device, dtype=dtype)
    with torch.no_grad():  # a query of zeros attends uniformly
        uniform.self_attn.in_proj_weight[:64] = uniform.self_attn.in_proj_bias[:64] = 0
    mask[3], mask[4] = -1e4, torch.finfo(dtype).min
    output = layer(x, mask)
    tolerance = {"atol": 2e-3 + 8 * torch.finfo(dtype).eps, "rtol": 0}
    torch.testing.assert_close(output[:, 3], layer(x)[:, 3], **tolerance)
    lowest = layer if dtype is torch.float16 else uniform
    torch.testing.assert_close(output[:, 4], lowest(x)[:, 4], **tolerance)


def test_valid_input_never_warns(x):
    stack = converted(nn.TransformerEncoder(stock_layer(x.device), 2))
    mask, padding = torch.randn(20, 20, device=x.device), torch.zeros(3, 20, device=x.device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        stack(x, mask, padding).sum().backward()
        stack(x, mask > 1, padding.bool()).sum().backward()
        with torch.no_grad():
            assert stack.eval()(x, None, padding_mask([20, 3, 9], 20, x.device)).isfinite().all()


def test_stocks_stack_copies_the_layer_and_its_float_masks_skip_padding(x):
    layer = tileformer.TransformerEncoderLayer(64, 4, batch_first=True, skip_padding=True)
    stack = nn.TransformerEncoder(layer, 2).to(x.device)
    assert stack.use_nested_tensor
    assert_identical(*(twin.state_dict() for twin in stack.layers))
    padding = padding_mask([20, 3, 9], 20, x.device)
    assert torch.equal(stack(x, src_key_padding_mask=padding).any(-1), ~padding)


@gpu
def test_a_sites_mask_does_not_depend_on_the_other_rates():
    layer, x = our_layer("cuda", norm_first=True), torch.zeros(4, 32, 64, device="cuda")
    for parameter in (*layer.self_attn.out_proj.parameters(), layer.linear2.weight):
        nn.init.zeros_(parameter)
    nn.init.ones_(layer.linear2.bias)
    layer.dropout2.p = 0.5
    for others in (0.0, 0.1, 0.7):
        layer.self_attn.dropout = layer.dropout.p = layer.dropout1.p = others
        expected = replay.dropout_factors("feed_forward_output", 0.5, replay.next_seed(), x.shape)
        assert torch.equal(layer(x), expected)


def test_hooks_of_every_kind_fire_in_stocks_order(x):
    def calls_of(layer):
        calls = []
        for (name, child), kind in itertools.product(
            layer.named_modules(), ("forward_pre", "forward", "full_backward_pre", "full_backward")
        ):
            getattr(child, f"register_{kind}_hook")(lambda *_, e=(name, kind): calls.append(e))
        run_module(layer, x)
        return calls

    stock = stock_layer(x.device)
    assert calls_of(converted(stock)) == calls_of(stock)


def test_convert_keeps_pruning_and_parametrizations(x):
    class Counted(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return 2 * weight

    results, counts = [], []
    stock = stock_layer(x.device)
    for layer, finish in ((copy.deepcopy(stock), tileformer.convert), (stock, lambda m: m)):
        prune.l1_unstructured(layer.self_attn, "in_proj_weight", 0.5)
        parametrize.register_parametrization(
            layer.self_attn.out_proj, "weight", counted := Counted()
        )
        results.append(run_module(finish(layer), x))
        counts.append(counted.calls)
    torch.testing.assert_close(*results, **CLOSE)
    assert counts[0] <= counts[1]


def test_inference_mode_and_a_mask_that_was_made_in_it(x):
    layer = our_layer(x.device)
    with torch.inference_mode():
        mask = torch.rand(20, 20, device=x.device) < 0.3
        output = layer(x.clone(), mask)
    torch.testing.assert_close(run_module(layer, x, src_mask=mask)["output 0"], output)


def test_forward_mode_and_second_derivatives_under_math_attention(x, lenient):
    stock, direction = stock_layer(x.device), torch.randn_like(x)

    def derivatives(layer):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, direction))).tangent
        return tangent, torch.autograd.functional.hvp(lambda x: layer(x).sin().sum(), x, direction)

    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(derivatives(converted(stock)), derivatives(stock), **CLOSE)


@pytest.mark.filterwarnings(
    "ignore:tileformer is using stock", "ignore:There is a performance drop"
)
def test_per_sample_gradients_and_tensor_subclasses(x, lenient):
    class Tagged(torch.Tensor):
        pass

    layer = our_layer(x.device)
    parameters = dict(layer.named_parameters())

    def loss(parameters, sample):
        return torch.func.functional_call(layer, parameters, sample).sin().sum()

    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[1]), [*parameters.values()])
    torch.testing.assert_close([gradient[1] for gradient in gradients.values()], expected, **CLOSE)
    tagged = layer(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    torch.testing.assert_close(tagged.as_subclass(torch.Tensor), layer(x), **CLOSE)


@gpu
def test_a_stack_given_a_mask_does_not_sync():
    stack = converted(nn.TransformerEncoder(stock_layer("cuda", dropout=0.1), 2))
    x, mask = (
        torch.randn(3, 20, 64, device="cuda"),
        torch.ones(20, 20, device="cuda").triu(1).bool(),
    )
    padding = padding_mask([20, 3, 9], 20, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack(x, mask, padding).sum().backward()
        with torch.no_grad():
            output = stack.eval()(x, mask, padding)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert output[padding].all()


@gpu
def test_a_failed_launch_raises_at_its_call():
    """Every launch fails on a stream whose capture was spoilt, and so does the process later on."""
    program = """
import contextlib, torch, tileformer
with torch.cuda.stream(torch.cuda.Stream()):
    x = torch.ones(4, 64, device="cuda")
    tileformer.functional.softmax(x, -1)
    (graph := torch.cuda.CUDAGraph()).capture_begin()
    with contextlib.suppress(RuntimeError):
        torch.cuda.current_stream().synchronize()
    try:
        tileformer.functional.softmax(x, -1)
    except RuntimeError as error:
        print(error, flush=True)
"""
    message = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout
    assert message.startswith(b"tileformer")
    assert b"capture" in message
