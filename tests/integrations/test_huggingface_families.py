"""Whole models of each family, fused. Off the GPU, the reference stands in for the kernels."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import assert_accurate, differentiate, stock_training_path
from support.huggingface import (
    MORE_FAMILIES,
    build,
    fused_layers,
    fusing,
    inputs_for,
    transformers,
    with_key_biases_joined,
)
from tileformer._blocks.call import Layers
from tileformer._diagnostics.explain import recorded_choices

DECODERS = ["GPT2", "Bart", "Whisper"]
KINDS = [*DECODERS, "MPNet", "CLIPText", "Dinov2", "Wav2Vec2"]
TO_TEXT = {"GPT2": "LMHeadModel", **dict.fromkeys(DECODERS[1:], "ForConditionalGeneration")}


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def twins(family, device, task="Model", *, lean=False, **options):
    stock = build(family, device, task, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tileformer")
        return stock, tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


def choices_of(model, call):
    """What `call` returns, and the layers' slowest choices."""
    with recorded_choices() as choices:
        result = call()
    return result, [choices[id(layer)] for layer in fused_layers(model)]


def fused(model, call):
    result, choices = choices_of(model, call)
    assert {choice.path for choice in choices} == {"fused"}, choices
    return result


def cache_of(output):
    return next((v for v in output.values() if isinstance(v, transformers.Cache)), None)


def held(cache):
    """The keys and values, as [batch, tokens, heads, size]: the target's, and then any memory's."""
    is_double = isinstance(cache, transformers.EncoderDecoderCache)
    parts = (cache.self_attention_cache, cache.cross_attention_cache) if is_double else (cache,)
    return [
        [x.transpose(1, 2) for layer in part.layers for x in (layer.keys, layer.values)]
        for part in parts
    ]


def real(x, mask):
    if mask is None:
        return x
    return x * mask[:, :: mask.size(1) // x.size(1)].view(*x.shape[:2], *[1] * (x.dim() - 2))


def run(model, inputs, autocast=None):
    """The real tokens' states, keys and values, and the gradients that all those give."""
    dtype = next(model.parameters()).dtype
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = model(**inputs)
    source = inputs.get("attention_mask")
    masks = inputs.get("decoder_attention_mask", source), source
    outputs = [real(output.last_hidden_state, masks[0])]
    if (cache := cache_of(output)) is not None:
        outputs += [
            real(x, mask) for part, mask in zip(held(cache), masks, strict=False) for x in part
        ]
    layers = {f"layer {i}": layer for i, layer in enumerate(fused_or_stock_layers(model))}
    leaves = dict(nn.ModuleDict(layers).named_parameters())
    leaves |= {n: p for n, p in model.named_parameters() if "relative_attention_bias" in n}
    return with_key_biases_joined(differentiate(tuple(outputs), leaves))


def fused_or_stock_layers(model):
    names = ("layer", "layers", "h")
    return [m for name, m in model.named_modules() if f"..{name}".split(".")[-2] in names]


def check(stock, ours, inputs):
    if ours.device.type != "cuda":
        assert_close(fused(ours, lambda: run(ours, inputs)), run(stock, inputs))
        return
    with stock_training_path():
        exact = run(copy.deepcopy(stock).double(), inputs)
    for autocast in (None, torch.bfloat16):
        results = fused(ours, lambda autocast=autocast: run(ours, inputs, autocast))
        with stock_training_path():
            peer = run(stock, inputs, autocast)
        assert_accurate(results, peer, exact, autocast or torch.float32)


def left_padded(inputs):
    return {name: x.flip(1) if "mask" in name else x for name, x in inputs.items()}


@pytest.mark.parametrize("family", MORE_FAMILIES)
def test_results_gradients_and_caches(device, family):
    check(*twins(family, device), inputs_for(family, device))


@pytest.mark.parametrize("family", KINDS)
def test_skip_padding_and_save_memory(device, family):
    (stock, ours), inputs = twins(family, device, lean=True), inputs_for(family, device)
    check(stock, ours, inputs)
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    with fused_layers(ours)[-1].register_forward_hook(lambda _, __, y: outputs.append(y)):
        outputs = []
        ours(**inputs)
    (states,) = outputs[0] if family == "MPNet" else outputs
    assert torch.equal(states.any(-1), real(torch.ones_like(states), mask).any(-1))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
        ("GPT2", {"use_cache": False}),
        ("Wav2Vec2", {"do_stable_layer_norm": True}),
    ],
    ids=str,
)
def test_variants(device, family, options):
    check(*twins(family, device, lean=True, **options), inputs_for(family, device))


@pytest.mark.parametrize("family", ["GPT2", "Bart", "CLIPText"])
def test_causality_and_padding_reach_the_kernels_apart(device, family):
    ours, inputs = twins(family, device)[1], inputs_for(family, device)
    with mock.patch.object(Layers, "results", autospec=True, side_effect=Layers.results) as calls:
        ours(**inputs)
    padding, general, causal, _ = calls.call_args.args[0].masks
    assert (padding.shape[:3], general, causal) == ((3, 1, 1), None, True)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.filterwarnings("ignore:tileformer is not skipping padding")
def test_a_language_models_loss_reads_the_padding_before_a_real_token(device, attention, lean):
    stock, ours = twins("GPT2", device, "LMHeadModel", lean=lean, attn_implementation=attention)
    inputs = left_padded(inputs_for("GPT2", device))
    inputs["attention_mask"][0, 6:9] = 0
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    loss = fused(ours, lambda: ours(**inputs).loss)
    with stock_training_path():
        expected = differentiate(stock(**inputs).loss, dict(stock.named_parameters()))
    assert_close(differentiate(loss, dict(ours.named_parameters())), expected)


@pytest.mark.parametrize("family", ["Bart", "MPNet"])
@pytest.mark.filterwarnings("ignore:tileformer is computing the padding")
def test_left_padding(device, family):
    inputs = left_padded(inputs_for(family, device))
    inputs["attention_mask"][:, 0] = 1
    stock, ours = twins(family, device, lean=True)
    assert_close(fused(ours, lambda: run(ours, inputs)), run(stock, inputs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_decoder_layer_without_a_mask_follows_its_implementation(device, attention):
    stock, ours = twins("GPT2", device, attn_implementation=attention)
    x = torch.randn(2, 5, 64, device=device)
    assert_close(ours.h[0](x), stock.h[0](x))


def test_documents_stay_apart(device):
    stock, ours = twins("GPT2", device)
    tokens = inputs_for("GPT2", device)["input_ids"]
    positions = torch.arange(17, device=device)[None] % 7
    inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
    assert_close(fused(ours, lambda: ours(**inputs)[0]), stock(**inputs)[0])


def test_a_decoder_by_itself_and_one_that_is_given_a_memory(device):
    stock, ours = twins("Bart", device, "ForCausalLM")
    inputs = inputs_for("GPT2", device)
    assert_close(fused(ours, lambda: ours(**inputs).logits), stock(**inputs).logits)
    stock, ours = twins("GPT2", device, add_cross_attention=True)
    inputs["encoder_hidden_states"] = torch.randn(3, 4, 64, device=device)
    output, choices = choices_of(ours, lambda: ours(**inputs)[0])
    assert choices[0].reason == "encoder_hidden_states is given"
    assert_close(output, stock(**inputs)[0])


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
def test_generate(device, family, options):
    stock, ours = (model.eval() for model in twins(family, device, TO_TEXT[family], lean=True))
    inputs = {
        n: x for n, x in left_padded(inputs_for(family, device)).items() if "decoder" not in n
    }
    options = options | {"min_new_tokens": 3, "max_new_tokens": 3, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def generate(model):  # Whisper's own wants a checkpoint's settings
        return transformers.GenerationMixin.generate(model, **inputs, **options).logits

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tileformer")
        logits, choices = choices_of(ours, lambda: generate(ours))
    assert choices[-1].reason in ("its cache holds tokens", "its cache is a StaticCache")
    assert_close(logits, generate(stock))


def test_tileformers_cache_serves_a_converted_model(device):
    from tileformer.generation import HuggingFaceCache

    stock, ours = (
        model.eval() for model in twins("GPT2", device, "LMHeadModel", lean=True, n_head=1)
    )
    inputs = left_padded(inputs_for("GPT2", device))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    name = fused_layers(ours)[0].family.cache
    logits = [
        model.generate(**inputs, **options, **{name: HuggingFaceCache(model, 32)}).logits[0]
        for model in (ours, stock)
    ]
    torch.testing.assert_close(*logits, atol=0.02, rtol=0.02)  # it holds bfloat16
    assert ours.config._attn_implementation == "tileformer"


@pytest.mark.parametrize("family", [*KINDS, "SiglipText"])
def test_hidden_states_and_attentions(device, family):
    stock, ours = twins(family, device, attn_implementation="eager")
    inputs = inputs_for(family, device)
    for kind in ("attentions", "hidden_states"):

        def recorded(model, kind=kind):
            output = model(**inputs, **{f"output_{kind}": True})
            return {name: value for name, value in output.items() if name.endswith(kind) and value}

        found = recorded(ours) if kind == "attentions" else fused(ours, lambda: recorded(ours))
        assert found
        assert_close(found, recorded(stock))


@pytest.mark.parametrize("family", DECODERS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, family, reentrant):
    ours = twins(family, device, lean=True, dropout=0.1 * (device == "cuda"))[1]
    inputs, gradients = inputs_for(family, device), []
    for _ in range(2):
        torch.manual_seed(1)
        ours.zero_grad()
        fused(ours, lambda: ours(**inputs, use_cache=False)[0].sin().sum().backward())
        gradients.append({name: parameter.grad for name, parameter in ours.named_parameters()})
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*gradients)


def test_layer_drop_skips_the_layers_that_stock_skips(device):
    options = {"encoder_layerdrop": 0.5, "decoder_layerdrop": 0.5, "use_cache": False}
    inputs, outputs = inputs_for("Bart", device), []
    for model in twins("Bart", device, **options):
        torch.manual_seed(2)
        outputs.append([model(**inputs)[0] for _ in range(4)])
    assert_close(*outputs)
    assert not torch.equal(*outputs[0][:2])


def test_an_encoders_float16_output_stays_finite(device):
    layer = fused_layers(twins("Whisper", device)[1])[0].half()
    nn.init.constant_(layer.fc2.bias, 60000)
    x = torch.randn(2, 5, 64, device=device).half() + 20000
    assert fused(layer, lambda: layer(x, None)).max() == 64512


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("family", ["GPT2", "Bart", "MPNet", "CLIPText"])
def test_compiles(device, family):
    torch.compiler.reset()
    ours, inputs = twins(family, device)[1], inputs_for(family, device)
    graphs = []

    def backend(graph, example):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, example)

    compiled = copy.deepcopy(ours)
    compiled.compile(backend=backend, fullgraph=True)
    assert_close(run(compiled, inputs), run(ours, inputs))
    assert "tileformer.layer" in graphs[0]


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("family", KINDS)
def test_saving_pickling_and_reverting(device, family, tmp_path):
    stock, ours = twins(family, device, lean=True, attn_implementation="eager")
    for name, model in (("stock", stock), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()
    twin = copy.deepcopy(ours) if family == "Wav2Vec2" else pickle.loads(pickle.dumps(ours))
    assert all(layer.skip_padding for layer in fused_layers(twin))
    tileformer.revert(twin)
    assert twin.config._attn_implementation == "eager"
    for reverted, module in zip(twin.modules(), stock.modules(), strict=True):
        assert type(reverted) is type(module) and vars(reverted).keys() == vars(module).keys()
