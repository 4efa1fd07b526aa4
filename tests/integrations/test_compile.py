"""torch.compile: one graph, on the kernels, with the eager call's results."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tileformer
from support.accuracy import assert_identical, run_function
from support.layers import (
    PRECISIONS,
    causal_mask,
    converted,
    each_route,
    our_layer,
    padding_mask,
    run_module,
    stock_decoder_layer,
)
from support.profiling import kernels_of
from tileformer import functional as TF

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Compiled(nn.Module):
    """`module` under torch.compile, with its parameters under their own names."""

    def __init__(self, module, backend="aot_eager", fullgraph=True, **options):
        super().__init__()
        self._modules, self._parameters = module._modules, module._parameters
        self.counter = CompileCounterWithBackend(backend)
        backend = backend if backend == "inductor" else self.counter
        self.forward = torch.compile(
            module, backend=backend, fullgraph=fullgraph, **options
        ).forward

    def operators(self):
        """Ours, in the latest graph."""
        targets = (str(n.target) for graph in self.counter.graphs[-1:] for n in graph.graph.nodes)
        return [target.split(".")[1] for target in targets if target.startswith("tileformer.")]


def assert_as_eager(module, compiled, *inputs, exact=True, **arguments):
    results = [run_module(twin, *inputs, **arguments) for twin in (compiled, module)]
    if exact:
        assert_identical(*results)
    else:
        torch.testing.assert_close(*results, atol=2e-4, rtol=2e-4)


def stack_of(layer, **options):
    return tileformer.TransformerEncoder(layer, 2, enable_nested_tensor=False, **options)


def test_a_stack_with_masks_is_one_graph_for_every_shape(device):
    stack = stack_of(our_layer(device))
    compiled = Compiled(stack, dynamic=True)
    for batch, length in ((3, 9), (5, 70), (2, 131)):
        x = torch.randn(batch, length, 64, device=device)
        mask = torch.rand(length, length, device=device) < 0.2
        padding = padding_mask([length - i for i in range(batch)], length, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_as_eager(
                stack, compiled, x, mask=mask, src_key_padding_mask=padding, exact=False
            )
    assert compiled.operators() == ["layer"] * 2 * (device == "cuda")


@gpu
@each_route
@pytest.mark.parametrize(
    ("precision", "norm_first", "activation"),
    [("fp32", False, "relu"), ("bf16", True, "gelu"), ("amp-bf16", False, "gelu")],
)
def test_training_and_inference_match_bit_for_bit(width, precision, norm_first, activation):
    dtype, autocast = PRECISIONS[precision]
    options = {"norm_first": norm_first, "activation": activation, "batch_first": norm_first}
    layer = our_layer("cuda", dtype, width, hidden=200, **options)
    x, compiled = torch.randn(6, 37, width, device="cuda", dtype=dtype), Compiled(layer)
    assert_as_eager(layer, compiled, x, autocast=autocast, is_causal=True)
    with torch.inference_mode(), torch.autocast("cuda", autocast, autocast is not None):
        assert torch.equal(compiled(x[0]), layer(x[0]))
    assert compiled.operators() == ["layer"]


@gpu
def test_absent_and_frozen_parameters_and_a_mask_that_needs_a_gradient():
    layer = our_layer("cuda", bias=False)
    layer.linear1.requires_grad_(False)
    x, mask = torch.randn(3, 9, 64, device="cuda"), torch.randn(9, 9, device="cuda")
    assert_as_eager(layer, Compiled(layer), x, src_mask=mask.requires_grad_(), exact=False)


@gpu
def test_empty_input():
    layer = our_layer("cuda", activation="relu")
    assert_as_eager(layer, Compiled(layer), torch.randn(0, 9, 64, device="cuda"))


def test_later_changes_take_effect(device):
    layer, x = our_layer(device), torch.randn(3, 9, 64, device=device)
    compiled = Compiled(layer, backend="eager")
    compiled(x)
    layer.norm2.eps, layer.activation = 0.5, F.silu
    assert torch.equal(compiled(x), layer(x))
    layer.linear2 = nn.Sequential(layer.linear2, nn.Tanh())
    torch.testing.assert_close(compiled(x), layer(x))


@gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_composed_layer_keeps_its_kernels(autocast):
    layer = our_layer("cuda")
    layer.linear1.register_forward_hook(lambda _, __, output: 2 * output)
    compiled, x = Compiled(layer, dynamic=True), torch.randn(3, 9, 64, device="cuda")
    results = [run_module(twin, x, autocast=autocast) for twin in (compiled, layer)]
    tolerance = (
        0.05 if autocast else 1e-5
    )  # compiled, the weights' gradients are rounded as stock's
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    assert {*compiled.operators()} == {"attention", "layer_norm_forward", "linear_forward"}


@gpu
def test_functional():
    def attention(qkv, bias):
        q, k, v = TF.transform_0213(qkv, 2, 3, bias)
        probs = TF.softmax(TF.attention_scores(q, k, 0.25), -1)
        tiled = TF.scaled_dot_product_attention(q, k[:, :1], v[:, :1], enable_gqa=True)
        return TF.transform4d_0213(TF.attention_context(probs, v) + tiled)

    tensors = {"qkv": torch.randn(3, 9, 96, device="cuda"), "bias": torch.randn(96, device="cuda")}
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run_function(compiled, tensors), run_function(attention, tensors))


@gpu
def test_attention_weights_and_their_gradient():
    attention = tileformer.MultiheadAttention(32, 2, device="cuda")
    x, memory = torch.randn(5, 3, 32, device="cuda"), torch.randn(11, 3, 32, device="cuda")
    assert_as_eager(attention, Compiled(attention), x, memory, memory, exact=False)


@gpu
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_save_memory_holds_a_tenth_less(activation):
    plain = our_layer("cuda", width=160, hidden=320, activation=activation)
    lean = tileformer.convert(copy.deepcopy(plain), save_memory=True)
    x, held, results = torch.randn(8, 64, 160, device="cuda"), [], []

    def weigh(tensor):
        held[-1] += 0 if isinstance(tensor, nn.Parameter) else tensor.nbytes
        return tensor

    for layer in (plain, lean):
        held.append(0)
        compiled = Compiled(layer)
        results.append(run_module(compiled, x))
        with torch.autograd.graph.saved_tensors_hooks(weigh, lambda tensor: tensor):
            compiled(x.requires_grad_())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert held[1] <= 0.9 * held[0]


@gpu
@pytest.mark.parametrize("fullgraph", [False, True])
def test_skip_padding_packs_unless_the_graph_must_be_whole(fullgraph):
    stack, x = stack_of(our_layer("cuda"), skip_padding=True), torch.randn(3, 9, 64, device="cuda")
    compiled, padding = Compiled(stack, fullgraph=fullgraph), padding_mask([9, 2, 5], 9, "cuda")
    assert_as_eager(stack, compiled, x, src_key_padding_mask=padding, exact=not fullgraph)
    assert compiled.operators() == ["layer"] * 2 * fullgraph


def test_a_transformer_with_masks_is_one_graph_for_every_shape(device):
    model = tileformer.Transformer(64, 4, 1, 1, 96, 0.0, "gelu", batch_first=True, device=device)
    # A graph is slow to build, and the GPU's shows the same.
    sizes = ((3, 9, 6), (5, 20, 70)) if device == "cuda" else ((3, 9, 6),)
    compiled = Compiled(model, "aot_eager" if device == "cuda" else "eager", dynamic=len(sizes) > 1)
    for batch, keys, queries in sizes:
        inputs = (torch.randn(batch, length, 64, device=device) for length in (keys, queries))
        padding = padding_mask([keys - i for i in range(batch)], keys, device)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        masks["tgt_mask"] = causal_mask(queries, queries, device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_as_eager(model, compiled, *inputs, exact=False, **masks)
    assert compiled.operators().count("layer") == 2 * (device == "cuda")


@gpu
@pytest.mark.parametrize(("precision", "norm_first"), [("bf16", True), ("amp-bf16", False)])
def test_a_decoder_layer_matches_bit_for_bit(precision, norm_first, deterministic):
    dtype, autocast = PRECISIONS[precision]
    layer = converted(stock_decoder_layer("cuda", dtype, norm_first=norm_first, batch_first=False))
    x, memory = (torch.randn(length, 3, 64, device="cuda", dtype=dtype) for length in (37, 20))
    compiled = Compiled(layer)
    assert_as_eager(layer, compiled, x, memory, autocast=autocast, tgt_is_causal=True)
    assert_as_eager(layer, compiled, x, x, autocast=autocast, memory_is_causal=True)
    assert compiled.operators() == ["layer"]


@pytest.mark.parametrize(
    ("device", "fullgraph"),
    [("cpu", True), *(pytest.param("cuda", whole, marks=gpu) for whole in (False, True))],
)
def test_a_decoder_packs_unless_the_graph_must_be_whole(device, fullgraph):
    stack = tileformer.TransformerDecoder(stock_decoder_layer(device), 1, skip_padding=True)
    x, memory = (torch.randn(3, length, 64, device=device) for length in (9, 20))
    masks = {
        "tgt_key_padding_mask": padding_mask([9, 2, 5], 9, device),
        "memory_key_padding_mask": padding_mask([4, 20, 11], 20, device),
    }
    memory[masks["memory_key_padding_mask"]] = torch.nan
    compiled = Compiled(stack, "aot_eager" if device == "cuda" else "eager", fullgraph)
    assert_as_eager(stack, compiled, x, memory, exact=False, **masks)
    assert compiled.operators() == ["layer"] * (fullgraph and device == "cuda")


def test_strict_and_explain_see_through_it():
    compiled, x = torch.compile(our_layer("cpu"), backend="eager"), torch.randn(3, 9, 64)
    compiled(x)
    assert "on cpu" in tileformer.explain(compiled, x)[0].reason
    with tileformer.strict(), pytest.raises(RuntimeError, match="on cpu"):
        compiled(x)


def mask_revealing_layer():
    """On an input of zeros, its output is its last dropout mask."""
    layer = our_layer("cuda", norm_first=True)
    layer.dropout2.p = 0.5
    for parameter in (*layer.self_attn.out_proj.parameters(), layer.linear2.weight):
        nn.init.zeros_(parameter)
    nn.init.ones_(layer.linear2.bias)
    return layer


@gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_draws_new_masks_and_replays_them_under_checkpointing(mode):
    layer, x = mask_revealing_layer(), torch.zeros(4, 32, 64, device="cuda")

    @torch.compile(fullgraph=True, mode=mode)
    def twice(x):
        return layer(x), checkpoint(layer, x, use_reentrant=False)

    masks = []
    for _ in range(4):
        layer.zero_grad()
        first, second = twice(x)
        masks += first.detach().clone(), second.detach().clone()
        (first + 3 * second).sum().backward()
        assert torch.equal(layer.linear2.bias.grad, (masks[-2] + 3 * masks[-1]).sum((0, 1)))
    kept = torch.stack(masks).flatten(1) / 2
    assert (kept.mean(1) - 0.5).abs().max() < 0.05
    assert torch.corrcoef(kept).triu(1).abs().max() < 0.1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@gpu
def test_inductor_with_changing_shapes_runs_the_kernels():
    stack = stack_of(our_layer("cuda", width=160))
    compiled = Compiled(stack, backend="inductor", dynamic=True)
    for batch, length in ((3, 9), (5, 70)):
        x = torch.randn(batch, length, 160, device="cuda")
        padding = padding_mask([length - i for i in range(batch)], length, "cuda")
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_as_eager(stack, compiled, x, autocast=torch.half, src_key_padding_mask=padding)
    with kernels_of() as names, torch.autocast("cuda", torch.half):
        compiled(x.requires_grad_(), src_key_padding_mask=padding)
    assert sum("tileformer" in name for name in names) >= 8
