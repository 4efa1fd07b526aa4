"""Whatever intercepts a call that stock would make sees it, or an operator that it can count."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import tileformer
from support.accuracy import stock_training_path
from support.huggingface import build, inputs_for, transformers
from support.layers import converted, our_layer, run_module, stock_layer
from support.subjects import SUBJECTS, Call, tokens, twins
from tileformer import functional as TF
from tileformer._dispatch import interception

pytestmark = pytest.mark.filterwarnings("ignore:tileformer is using stock")


def halved(result):
    return (0.5 * result[0], *result[1:]) if isinstance(result, tuple) else 0.5 * result


def halving_function(original):
    return lambda *args, **kwargs: halved(original(*args, **kwargs))


def halving(owner, name):
    return mock.patch.object(owner, name, halving_function(getattr(owner, name)))


class HalvingFunction(TorchFunctionMode):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return halved(result) if function is self.function else result


class HalvingOperator(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return halved(result) if operator is torch.ops.aten.gelu.default else result


INTERCEPTIONS = {
    **{
        f"F.{name}": lambda name=name: halving(F, name)
        for name in (
            "scaled_dot_product_attention",
            "multi_head_attention_forward",
            "linear",
            "layer_norm",
            "rms_norm",
            "dropout",
            "softmax",
            "gelu",
        )
    },
    **{f"torch.{n}": lambda n=n: halving(torch, n) for n in ("layer_norm", "rms_norm", "bmm")},
    **{
        f"{cls.__name__}.forward": lambda cls=cls: halving(cls, "forward")
        for cls in tileformer._conversion.convert.REPLACEMENTS
    },
    "mode on attention": lambda: HalvingFunction(F.multi_head_attention_forward),
    "mode on linear": lambda: HalvingFunction(F.linear),
    "mode on an operator": HalvingOperator,
}


def everything(modules, x):
    transformer, attention, norm = modules
    x = transformer(x, x.flip(1))
    return x + attention(x, x, x)[0] + norm(x)


def stock_model(device):
    model = nn.Transformer(64, 4, 1, 1, 104, 0.0, "gelu", batch_first=True, device=device)
    model.encoder.layers[0].activation = nn.GELU()  # which looks `F.gelu` up on each call
    model.encoder.norm = model.decoder.norm = None  # they would undo the halving
    attention = nn.MultiheadAttention(64, 4, batch_first=True, device=device)
    return Call(nn.ModuleList([model, attention, nn.RMSNorm(64, device=device)]), everything)


@pytest.mark.parametrize("interception", INTERCEPTIONS.values(), ids=INTERCEPTIONS)
@pytest.mark.parametrize("training", [False, True])
def test_an_interception_takes_effect_and_ends(device, lenient, interception, training):
    stock, x = stock_model(device).train(training), torch.randn(2, 9, 64, device=device)
    ours = converted(stock)
    before = run_module(ours, x)
    with interception():
        results, expected = run_module(ours, x), run_module(stock, x)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(results["output 0"], before["output 0"], atol=1e-2)
    assert tileformer.explain(ours, x)[0].path == ("fused" if device == "cuda" else "stock")


@pytest.mark.parametrize("name", ["F.scaled_dot_product_attention", "mode on linear"])
def test_under_compile(device, lenient, name):
    torch.compiler.reset()
    stock, x = stock_layer(device), torch.randn(2, 9, 64, device=device)
    ours, stock = (
        torch.compile(layer, backend="eager", fullgraph=True) for layer in (converted(stock), stock)
    )
    ours(x)
    with INTERCEPTIONS[name]():
        torch.testing.assert_close(ours(x), stock(x), atol=1e-4, rtol=1e-4)


def test_a_subclass_sees_stocks_attention_function(device, lenient):
    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return halved(result) if function is F.multi_head_attention_forward else result

    stock, x = stock_layer(device), torch.randn(2, 9, 64, device=device).as_subclass(Halving)
    torch.testing.assert_close(converted(stock)(x), stock(x), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
def test_strict_and_explain_name_the_interception():
    layer, x = our_layer("cuda"), torch.randn(2, 9, 64, device="cuda")
    with halving(F, "linear"), pytest.raises(RuntimeError, match=r"F\.linear is replaced"):
        layer(x)
    with halving(F, "gelu"):
        assert tileformer.explain(layer, x)[0][2:] == ("composed", "", "F.gelu is replaced")
    with HalvingOperator(), pytest.raises(RuntimeError, match="HalvingOperator"):
        layer(x)


@pytest.mark.gpu
def test_the_default_device_and_our_own_functions_intercept_nothing():
    layer, x = our_layer("cuda"), torch.randn(2, 9, 64, device="cuda")
    ours = TF.scaled_dot_product_attention
    with torch.device("cuda"), mock.patch.object(F, "scaled_dot_product_attention", ours):
        assert tileformer.explain(layer, x)[0].path == "fused"


def test_this_pytorchs_own_functions_are_recognised():
    forwards = [value for name, value in vars(interception).items() if name.endswith("_FORWARD")]
    watched = sum(forwards, interception.INSIDE_A_LAYER)
    assert len(forwards) == 7 and [path for path, *_, own in watched if own is None] == []


def test_a_patch_from_before_the_import_counts_while_it_lasts():
    program = """if True:
        import torch.nn.functional as F
        original, F.relu = F.relu, lambda x, inplace=False: x
        import tileformer
        from tileformer._dispatch import children
        from tileformer._modules import reader
        for activation in (F.relu, original):
            layer = tileformer.TransformerEncoderLayer(8, 2, activation=activation)
            print(children.watched_everywhere() or reader.describe(layer))
            F.relu = original
        layer.activation = reader.nn.ReLU()
        print(reader.describe(layer).blocks[1].branch.activation)"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert (lines[0], lines[-1]) == ("F.relu is replaced", "relu")


def flops(module, x, passes):
    """Of the forward ("f"), the backward ("b"), or both."""
    loss = None if "f" in passes else module(x).sum()
    with FlopCounterMode(display=False) as counter:
        loss = module(x).sum() if loss is None else loss
        if "b" in passes:
            loss.backward()
    return counter.get_total_flops()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in SUBJECTS if name != "norm"])
@pytest.mark.parametrize("passes", ["f", "fb"])
def test_flops_are_counted_as_stocks(name, passes):
    ours, stock = (flops(module, tokens("cuda"), passes) for module in twins(name, "cuda")[::-1])
    assert ours == stock > 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["post-norm", "composed", "weights"])
def test_flops_of_a_backward_alone(name):
    stock, ours = twins(name, "cuda")
    with stock_training_path():
        expected = flops(stock, tokens("cuda"), "b")
    assert flops(ours, tokens("cuda"), "b") == expected > 0


@pytest.mark.gpu
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("trained", ["", "linear2", "linear1", "norm1", "self_attn.out_proj"])
def test_flops_of_an_exported_layer(trained, norm_first):
    stock = stock_layer("cuda", norm_first=norm_first).requires_grad_(False)
    stock.get_submodule(trained).requires_grad_()
    x = torch.randn(2, 9, 64, device="cuda")
    program = torch.export.export(converted(stock), (x,)).module()
    assert flops(program, x, "fb") == flops(stock, x, "fb") > 0


@pytest.mark.parametrize("name", ["F.sdpa", "sdpa", "eager", "tileformer"])
def test_a_converted_bert_calls_a_replaced_attention(device, lenient, name):
    stock = build("Bert", device, attn_implementation="eager" if name == "eager" else "sdpa")
    ours, inputs = converted(stock), inputs_for("Bert", device)
    if name == "F.sdpa":
        interception = halving(F, "scaled_dot_product_attention")
    elif name == "eager":
        interception = halving(transformers.models.bert.modeling_bert, "eager_attention_forward")
    else:
        registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        if name == "tileformer":  # which is the name that a tool finds in the converted model
            stock.set_attn_implementation(name)
        interception = mock.patch.dict(
            registry._local_mapping, {name: halving_function(registry[name])}
        )
    before = ours(**inputs)[0]
    with interception:
        output = ours(**inputs)[0]
        torch.testing.assert_close(output, stock(**inputs)[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(output, before, atol=1e-2)


@pytest.mark.parametrize("former", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["softmax", "scaled_dot_product_attention"])
def test_a_converted_bert_makes_the_calls_of_its_former_attention(device, lenient, former, name):
    stock = build("Bert", device, attn_implementation=former)
    inputs, calls = inputs_for("Bert", device, (17, 17, 17)), []
    for model in (converted(stock), stock):
        with mock.patch.object(F, name, mock.Mock(wraps=getattr(F, name))) as spy:
            model(**inputs)
        calls.append([call.kwargs.get("attn_mask") for call in spy.call_args_list])
    assert calls[0] == calls[1]


@pytest.mark.parametrize("former", ["sdpa", "eager"])
@pytest.mark.parametrize("lengths", [(17, 17, 17), (17, 4, 6), None])
def test_a_converted_bert_reads_is_causal_as_it_did(device, former, lengths):
    stock = build("Bert", device, attn_implementation=former)
    inputs = {**inputs_for("Bert", device, lengths or (17, 17, 17)), "is_causal": True}
    if lengths is None:
        del inputs["attention_mask"]
    outputs = [model(**inputs)[0] for model in (converted(stock), stock)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["layer_norm", "linear", "rms_norm", "scaled_dot_product_attention", "softmax"]
)
def test_our_functions_may_replace_pytorchs(device, lenient, name):
    stock, x = stock_model(device).double(), torch.randn(2, 9, 64, device=device).double()
    expected = run_module(stock, x)
    with mock.patch.object(F, name, getattr(TF, name)):
        torch.testing.assert_close(run_module(stock, x), expected)


@pytest.mark.gpu
def test_context_parallel_is_noticed_while_it_lasts(tmp_path, monkeypatch):
    from torch.distributed.tensor.experimental import context_parallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    layer, x = our_layer("cuda"), torch.randn(2, 4, 16, 64, device="cuda")
    calls = lambda: layer(x[0]), lambda: TF.scaled_dot_product_attention(x, x, x)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cuda", (1,))
        with context_parallel(mesh, buffers=[x.clone()], buffer_seq_dims=[2]):
            for call in calls:
                with pytest.raises(RuntimeError, match="attention is replaced"):
                    call()
    finally:
        torch.distributed.destroy_process_group()
    assert all(call().isfinite().all() for call in calls)
