"""Liger Kernel's loss works on a converted model, and the parts that it patches are called."""

import copy
import functools
import sys
import types
from unittest import mock

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import differentiate, stock_training_path
from support.huggingface import build, fusing, inputs_for
from support.whole_models import assert_close, choices_of, fused
from tileformer._conversion.huggingface import families, functions

pytestmark = pytest.mark.filterwarnings("ignore:tileformer")


def file_of(model):
    return sys.modules[type(model).__module__]


def loss_and_gradients(model, inputs):
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    return differentiate(model(**inputs, labels=labels).loss, dict(model.named_parameters()))


def halved(function):
    @functools.wraps(function)
    def patch(*args, **kwargs):
        result = function(*args, **kwargs)
        return tuple(x / 2 for x in result) if isinstance(result, tuple) else result / 2

    return patch


def function_patch(name):
    return lambda model: mock.patch.object(
        file_of(model), name, halved(getattr(file_of(model), name))
    )


def class_patch(name, method="forward"):
    def patch(model):
        cls = getattr(file_of(model), name)
        return mock.patch.object(cls, method, halved(getattr(cls, method)))

    return patch


def instance_patch(path, method="forward"):
    def patch(model):
        module = model.model.layers[0].get_submodule(path)
        bound = types.MethodType(halved(getattr(type(module), method)), module)
        return mock.patch.dict(vars(module), {method: bound})

    return patch


PATCHES = {
    "apply_rotary_pos_emb is patched": function_patch("apply_rotary_pos_emb"),
    "rotate_half is patched": function_patch("rotate_half"),
    "mlp has a patched forward": class_patch("Gemma3MLP"),
    "input_layernorm has a patched forward": class_patch("Gemma3RMSNorm"),
    "input_layernorm has a patched _norm": class_patch("Gemma3RMSNorm", "_norm"),
    "self_attn.k_norm has a patched forward": instance_patch("self_attn.k_norm"),
    "post_attention_layernorm has a patched _norm": instance_patch(
        "post_attention_layernorm", "_norm"
    ),
}


@pytest.mark.parametrize("reason", PATCHES)
def test_a_patch_of_ligers_kinds_is_called(device, reason, lenient):
    stock, inputs = build("Gemma3Text", device, "ForCausalLM"), inputs_for("Llama", device)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    with fusing(device):
        unpatched = fused(ours, lambda: loss_and_gradients(ours, inputs))
        with PATCHES[reason](ours):
            results, choices = choices_of(ours, lambda: loss_and_gradients(ours, inputs))
        assert choices[0][:2] == ("composed", reason)
        assert_close(fused(ours, lambda: loss_and_gradients(ours, inputs)), unpatched)
    with PATCHES[reason](stock), stock_training_path():
        assert_close(results, loss_and_gradients(stock, inputs))


def test_a_function_that_was_patched_before_the_family_was_loaded():
    model = build("Llama", "cpu")
    attention = model.layers[0].self_attn
    with function_patch("rotate_half")(model):
        watched = functions.watch(file_of(model).__name__, ["rotate_half"])
        assert functions.why_replaced(watched, attention) == "rotate_half is patched"
    assert functions.why_replaced(watched, attention) is None


def test_a_kernel_from_the_hub_is_called():
    layer, kernel = tileformer.convert(build("Llama", "cpu")).layers[0], nn.Module()
    kernel.forward = lambda q, k, *_: (q, k)
    vars(layer.self_attn)["_kernel_funcs"] = {"rotary_pos_emb": kernel}
    assert layer._why_called({}) == "rotary_pos_emb is a kernel from the Hub"


def test_classes_that_were_replaced_before_the_family_was_loaded(request):
    file = file_of(build("Llama", "cpu"))
    foreign = type("Foreign", (file.LlamaRMSNorm,), {"forward": lambda self, x: x * self.weight})
    families._classes.cache_clear()
    request.addfinalizer(families._classes.cache_clear)
    name = f"{families.__name__}.llama"
    with mock.patch.object(file, "LlamaRMSNorm", foreign), mock.patch.dict(vars(families)):
        loaded = sys.modules.pop(name, None)
        try:
            ours = tileformer.convert(build("Llama", "cpu"))
        finally:
            del sys.modules[name]
            sys.modules.update({name: loaded} if loaded else {})
    with fusing("cpu"):
        _, choices = choices_of(ours, lambda: ours(**inputs_for("Llama", "cpu")))
    assert type(ours.norm) is foreign
    assert choices[0].reason == "input_layernorm has a patched forward"


@pytest.fixture
def apply_liger():
    """Liger also patches the model's file, for the whole process."""
    patchers = pytest.importorskip("liger_kernel.transformers.monkey_patch")
    with mock.patch.dict(vars(file_of(build("Llama", "cpu")))):
        yield patchers.apply_liger_kernel_to_llama


@pytest.mark.gpu
@pytest.mark.parametrize("parts", [(), ("rope",), ("rope", "rms_norm", "swiglu")], ids=str)
def test_liger(apply_liger, parts):
    stock, inputs = build("Llama", "cuda", "ForCausalLM"), inputs_for("Llama", "cuda")
    with stock_training_path():
        expected = loss_and_gradients(stock, inputs)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True)
    options = {name: name in parts for name in ("rope", "rms_norm", "swiglu")}
    apply_liger(**options, fused_linear_cross_entropy=True, model=ours)
    results, choices = choices_of(ours, lambda: loss_and_gradients(ours, inputs))
    assert {choice.path for choice in choices} == {"composed" if parts else "fused"}
    assert ours(**inputs, labels=inputs["input_ids"]).logits is None  # the loss was Liger's
    torch.testing.assert_close(results, expected, atol=1e-3, rtol=1e-3)
