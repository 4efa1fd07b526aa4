"""torch.export, ONNX, TorchScript, torch.fx, quantization and `revert`."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import tileformer
from support.accuracy import assert_identical, stock_training_path
from support.layers import (
    converted,
    our_layer,
    padding_mask,
    run_module,
    stock_decoder_layer,
    stock_layer,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript"
)


class Model(nn.Module):
    def __init__(self, device, depth=2, **options):
        super().__init__()
        layer, norm = stock_layer(device, **options), nn.LayerNorm(64, device=device)
        self.encoder = nn.TransformerEncoder(layer, depth, norm, enable_nested_tensor=False)

    def forward(self, x, mask, padding):
        return self.encoder(x, mask, padding)


def batch_of(batch, length, device):
    mask = (torch.rand(length, length, device=device) < 0.3).triu(1)
    padding = padding_mask([length - i for i in range(batch)], length, device)
    return torch.randn(batch, length, 64, device=device), mask, padding


def assert_as_stock(run, stock, *inputs):
    with stock_training_path():
        torch.testing.assert_close(run(*inputs), stock(*inputs), atol=1e-4, rtol=1e-4)


def changing_shapes():
    batch, length = Dim("batch", max=1024), Dim("length", max=1024)
    return {0: batch, 1: length}, {0: length, 1: length}, {0: batch, 1: length}


def has_our_operators(program):
    return any(str(node.target).startswith("tileformer") for node in program.graph.nodes)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_changing_shapes(device, strict):
    ours = tileformer.convert(Model(device))
    with torch.no_grad():
        program = torch.export.export(
            ours, batch_of(3, 9, device), dynamic_shapes=changing_shapes(), strict=strict
        )
    assert has_our_operators(program) == (device == "cuda")
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    inputs = batch_of(5, 70, device)
    results = (run_module(model, *inputs) for model in (torch.export.load(file).module(), ours))
    torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("hooked", [False, True])
@torch.no_grad()
def test_a_decomposed_program_can_be_saved(hooked):
    ours, inputs = tileformer.convert(Model("cuda")), batch_of(3, 9, "cuda")
    if hooked:
        ours.encoder.layers[0].linear1.register_forward_hook(lambda *_: None)
    program = torch.export.export(ours, inputs).run_decompositions()
    assert has_our_operators(program)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(*inputs), ours(*inputs))


@pytest.mark.gpu
def test_export_under_math_attention_has_standard_operators(lenient):
    stock, inputs = Model("cuda"), batch_of(3, 9, "cuda")
    with sdpa_kernel(SDPBackend.MATH):
        program = torch.export.export(converted(stock), inputs)
    assert not has_our_operators(program)
    assert_as_stock(program.module(), stock, *inputs)


@pytest.mark.parametrize("dynamo", [True, False], ids=["export", "trace"])
def test_onnx_with_changing_shapes(device, lenient, dynamo, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    stock, path, names = (
        Model(device, depth=1).eval(),
        tmp_path / "m.onnx",
        ["x", "mask", "padding"],
    )
    axes = [{axis: dim.__name__ for axis, dim in dims.items()} for dims in changing_shapes()]
    shapes = (
        {"dynamic_shapes": changing_shapes()}
        if dynamo
        else {"dynamic_axes": dict(zip(names, axes, strict=True))}
    )
    example = batch_of(3, 9, device)
    torch.onnx.export(
        converted(stock), example, path, input_names=names, dynamo=dynamo, verbose=False, **shapes
    )
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs):
        feed = {name: tensor.cpu().numpy() for name, tensor in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0]).to(device)

    assert_as_stock(run, stock, *batch_of(5, 20, device))


def saved_and_loaded(module):
    torch.jit.save(module, file := io.BytesIO())
    file.seek(0)
    loaded = torch.jit.load(file)
    assert {node.kind().split(":")[0] for node in loaded.inlined_graph.nodes()} <= {"aten", "prim"}
    return loaded


@needs_torchscript
def test_trace(device, lenient):
    stock = Model(device)
    traced = torch.jit.trace(converted(stock), batch_of(3, 9, device))
    assert_as_stock(saved_and_loaded(traced), stock, *batch_of(5, 20, device))


@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "activation": nn.SiLU(), "bias": False}]
)
@needs_torchscript
def test_script_leaves_the_model_converted(device, options):
    stock = Model(device, **options).eval()
    ours = converted(stock)
    before = [(module, type(module)) for module in ours.modules()]
    scripted = saved_and_loaded(torch.jit.script(ours))
    with torch.no_grad():
        assert_as_stock(scripted, stock, *batch_of(5, 20, device))
    assert [(module, type(module)) for module in ours.modules()] == before


@pytest.mark.parametrize("batch_first", [False, True])
@needs_torchscript
def test_a_scripted_layer_keeps_is_causal_and_skip_padding(batch_first):
    layer = tileformer.convert(our_layer("cpu", batch_first=batch_first), skip_padding=True)
    scripted, (x, _, padding) = torch.jit.script(layer), batch_of(3, 9, "cpu")
    for inputs in (
        (x, None, None, True),
        (x if batch_first else x.transpose(0, 1), None, padding, True),
        (x[2], None, padding[2]),
    ):
        torch.testing.assert_close(scripted(*inputs), layer(*inputs))


@pytest.mark.parametrize("gradients", [False, True])
@needs_torchscript
def test_a_scripted_stack_treats_padded_positions_as_the_eager_one_does(gradients):
    stack, (x, _, padding) = (
        tileformer.TransformerEncoder(our_layer("cpu"), 2),
        batch_of(3, 9, "cpu"),
    )
    with torch.set_grad_enabled(gradients):
        output = torch.jit.script(stack.eval())(x, None, padding)
        torch.testing.assert_close(output, stack(x, None, padding))
    assert output[padding].any() == gradients


@needs_torchscript
def test_scripted_attention():
    attention = tileformer.MultiheadAttention(16, 2, kdim=8, vdim=4, add_bias_kv=True)
    inputs = torch.randn(5, 3, 16), torch.randn(7, 3, 8), torch.randn(7, 3, 4)
    torch.testing.assert_close(torch.jit.script(attention)(*inputs), attention(*inputs))


class Translator(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.whole = nn.Transformer(64, 4, 1, 1, 32, 0.0, "gelu", batch_first=True, device=device)

    def forward(self, x, mask, padding):
        return self.whole(x, x.flip(2), None, mask, mask, padding, padding, padding)


@pytest.mark.filterwarnings("ignore:tileformer.convert leaves zeros")
@pytest.mark.parametrize(
    "tool",
    ["export", "fx", *(pytest.param(t, marks=needs_torchscript) for t in ("script", "trace"))],
)
def test_a_transformer_that_skips_padding(device, lenient, tool):
    stock, example = Translator(device), batch_of(3, 9, device)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    if tool == "export":
        shapes = changing_shapes() if device == "cuda" else None
        program = torch.export.export(ours, example, dynamic_shapes=shapes)
        assert has_our_operators(program) == (device == "cuda")
        run = program.module()
    elif tool == "fx":
        run = torch.fx.symbolic_trace(ours)
        assert [node.target for node in run.graph.nodes if node.op == "call_module"] == ["whole"]
    else:
        made = torch.jit.script(ours) if tool == "script" else torch.jit.trace(ours, example)
        run = saved_and_loaded(made)
    x, mask, padding = batch_of(5, 20, device) if device == "cuda" else batch_of(3, 9, device)
    expected = stock(x, mask, padding)
    expected[padding] = stock.whole.decoder.norm.bias
    torch.testing.assert_close(run(x, mask, padding), expected, atol=1e-4, rtol=1e-4)


def test_symbolic_trace_takes_a_decoders_parts_for_leaves():
    class Decoding(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = stock_decoder_layer("cpu")
            self.stack = nn.TransformerDecoder(self.layer, 1)

        def forward(self, x, mask, padding):
            return self.stack(self.layer(x, x, tgt_mask=mask), x, memory_key_padding_mask=padding)

    stock = Decoding()
    traced = torch.fx.symbolic_trace(converted(stock))
    assert [n.target for n in traced.graph.nodes if n.op == "call_module"] == ["layer", "stack"]
    assert_as_stock(traced, stock, *batch_of(3, 9, "cpu"))


class Parent(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.model = stock_layer(device), Model(device)
        self.attention = nn.MultiheadAttention(64, 4, batch_first=True, device=device)
        self.norm = nn.LayerNorm(64, device=device)

    def forward(self, x, mask, padding):
        x = self.model(self.layer(x, src_key_padding_mask=padding), mask, padding)
        x, weights = self.attention(x, x, x, attn_mask=mask)
        return self.norm(x), weights


def test_symbolic_trace_takes_the_modules_for_leaves(device):
    stock = Parent(device)
    ours, inputs = converted(stock), batch_of(3, 9, device)
    traced = torch.fx.symbolic_trace(ours)
    assert [(node.op, node.target) for node in traced.graph.nodes] == [
        (node.op, node.target) for node in torch.fx.symbolic_trace(stock).graph.nodes
    ]
    assert_identical(run_module(traced, *inputs), run_module(ours, *inputs))


def test_symbolic_trace_applies_a_hook_once():
    ours, inputs = converted(Parent("cpu")), batch_of(3, 9, "cpu")
    ours.layer.register_forward_hook(lambda _, __, output: 2 * output)
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(*inputs), ours(*inputs))


def test_symbolic_trace_of_a_norm_alone():
    norm, x = tileformer.LayerNorm(8), torch.randn(3, 8)
    assert torch.equal(torch.fx.symbolic_trace(norm)(x), norm(x))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantize_dynamic():
    stock = nn.TransformerEncoder(stock_layer("cpu"), 2).eval()
    stock, ours = (
        torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
        for model in (stock, converted(stock))
    )
    assert callable(ours.layers[0].linear1.weight)
    x, _, padding = batch_of(3, 9, "cpu")
    with torch.no_grad():
        output = ours(x, src_key_padding_mask=padding)
        with stock_training_path():
            expected = stock(x, src_key_padding_mask=padding)
    torch.testing.assert_close(output[~padding], expected[~padding], atol=0.02, rtol=0)


def test_revert_gives_a_pickle_that_needs_no_tileformer():
    stock = Parent("cpu")
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True, save_memory=True)
    parameters = list(ours.parameters())
    assert tileformer.revert(ours) is ours
    assert all(a is b for a, b in zip(ours.parameters(), parameters, strict=True))
    assert [(type(m), vars(m).keys()) for m in ours.modules()] == [
        (type(m), vars(m).keys()) for m in stock.modules()
    ]
    built = tileformer.revert(tileformer.TransformerEncoderLayer(16, 2, skip_padding=True))
    assert b"tileformer" not in pickle.dumps(built)
    with pytest.raises(TypeError, match=r"nn\.Module"):
        tileformer.revert(stock.state_dict())
