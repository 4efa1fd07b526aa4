"""Layers inside stock's stack, and tileformer's own stack."""

import copy

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import stock_training_path
from support.layers import check_module, converted, padding_mask, randomised, stock_layer
from support.profiling import kernels_of, runtime_calls_of

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


@pytest.fixture
def stock(device):
    norm = nn.LayerNorm(64, device=device)
    return randomised(nn.TransformerEncoder(stock_layer(device), 2, norm))


@pytest.fixture(params=["stock's stack", "our stack"])
def ours(request, stock):
    if request.param == "our stack":
        return converted(stock)
    stack = copy.deepcopy(stock)
    tileformer.convert(stack.layers)
    return stack


@pytest.fixture
def x(device):
    return torch.randn(3, 20, 64, device=device)


def computed_everywhere(stock, x, padding, **arguments):
    with stock_training_path():
        return stock(x, src_key_padding_mask=padding, **arguments)


def test_training(stock, ours, x):
    mask = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(1)
    padding = padding_mask([20, 7, 1], 20, x.device)
    check_module(stock, x, ours=ours, mask=mask)
    check_module(stock, x, ours=ours, mask=mask, src_key_padding_mask=padding)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("is_causal", [None, True])
@torch.no_grad()
def test_inference_gives_zeros_at_right_padding(stock, ours, x, is_causal, hooked):
    if hooked:
        ours.layers[0].linear1.register_forward_hook(lambda *_: None)
    padding = padding_mask([17, 7, 1], 20, x.device)
    mask = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(1) if is_causal else None
    expected = computed_everywhere(stock.eval(), x, padding, mask=mask)
    expected[padding] = stock.norm.bias
    output = ours.eval()(x, src_key_padding_mask=padding, is_causal=is_causal)
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("case", ["left padding", "finite", "gradients", "disabled"])
def test_otherwise_padded_positions_are_computed(stock, x, case):
    ours, padding = converted(stock).eval(), padding_mask([17, 7, 1], 20, x.device)
    if case == "left padding":
        padding = padding.flip(1)
    if case == "finite":
        padding = -2.0 * padding
    ours.use_nested_tensor = case != "disabled"
    with torch.set_grad_enabled(case == "gradients"):
        output = ours(x, src_key_padding_mask=padding)
    torch.testing.assert_close(output, computed_everywhere(stock, x, padding), atol=2e-5, rtol=0)


@torch.no_grad()
def test_a_batch_of_nothing_but_padding(stock, x):
    output = converted(stock).eval()(x, src_key_padding_mask=padding_mask([0] * 3, 20, x.device))
    assert torch.equal(output, stock.norm.bias.expand_as(x))


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("way", ["plain", "hooked", "float mask", "compiled", "scripted"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_inference_never_reads_right_padding(stock, x, junk, way):
    padding = padding_mask([17, 7, 1], 20, x.device)
    ours, x = converted(stock.eval()), x.masked_fill(padding[..., None], junk)
    expected = stock(x, src_key_padding_mask=padding)
    if way == "hooked":
        ours.layers[1].linear1.register_forward_hook(lambda *_: None)
    if way == "float mask":
        padding = torch.where(padding, -torch.inf, 0.0)
    if way == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    if way == "scripted":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this PyTorch has no TorchScript")
        ours = torch.jit.script(ours)
    # Stock's fast path takes GELU for its tanh form on a GPU.
    torch.testing.assert_close(ours(x, None, padding), expected, atol=2e-3, rtol=0)


@pytest.mark.gpu
@torch.no_grad()
def test_inference_packs_with_one_sync_and_a_capture_has_none():
    ours = converted(nn.TransformerEncoder(stock_layer("cuda"), 2)).eval()
    padding = padding_mask([17, 7, 1], 20, "cuda")
    x = torch.randn(3, 20, 64, device="cuda").masked_fill(padding[..., None], torch.nan)
    with runtime_calls_of() as calls:
        expected = ours(x, None, padding)
    with kernels_of() as names:
        ours(x, None, padding)
    assert calls.count("cudaStreamSynchronize") == 1
    assert sum("move_tokens" in name for name in names) == 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = ours(x, None, padding)
    graph.replay()
    torch.testing.assert_close(output, expected, atol=2e-5, rtol=0)


def replica_of(module):
    """As `DataParallel` makes them, which takes GPUs."""
    replica = module._replicate_for_data_parallel()
    replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
    for name, parameter in module._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.view_as(parameter))
    return replica


def test_a_replica_in_eval_needs_gradients_as_its_original_does(stock, x):
    ours, padding = converted(stock).eval(), padding_mask([17, 7, 1], 20, x.device)
    replica = nn.parallel.replicate(ours, [x.device])[0] if x.is_cuda else replica_of(ours)
    assert not [*replica.parameters()]
    expected = computed_everywhere(stock, x, padding)
    torch.testing.assert_close(replica(x, None, padding), expected, atol=2e-5, rtol=0)


class Subclass(tileformer.TransformerEncoderLayer):
    def forward(self, *args, is_causal, **kwargs):
        self.hints.append(is_causal)
        return super().forward(*args, is_causal=is_causal, **kwargs)


@pytest.mark.parametrize("watcher", ["subclass", "layer", "attention"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_code_that_can_see_the_causal_hint_gets_stocks(stock, x, watcher, dtype):
    ours, hints = converted(stock), []
    layer = ours.layers[1]
    if watcher == "subclass":
        layer.__class__, layer.hints = Subclass, hints
    else:
        (layer if watcher == "layer" else layer.self_attn).register_forward_pre_hook(
            lambda _, __, keywords: hints.append(keywords["is_causal"]), with_kwargs=True
        )
    for diagonal in (1, 2):
        hidden = torch.ones(20, 20, dtype=torch.bool, device=x.device).triu(diagonal)
        mask = hidden if dtype is torch.bool else torch.where(hidden, -torch.inf, 0.0)
        torch.testing.assert_close(ours(x, mask), stock(x, mask), atol=2e-5, rtol=0)
    ours(x, mask, is_causal=False)
    assert hints == [True, False, False]


@pytest.mark.gpu
def test_other_layers_are_not_worth_a_sync_for_the_hint():
    ours = converted(nn.TransformerEncoder(stock_layer("cuda"), 2))
    ours.layers[0].linear1.register_forward_hook(lambda *_: None)
    x = torch.randn(3, 20, 64, device="cuda")
    mask = nn.Transformer.generate_square_subsequent_mask(20, "cuda")
    with runtime_calls_of() as calls:
        ours(x, mask)
    assert "cudaStreamSynchronize" not in calls
