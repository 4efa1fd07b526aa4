"""Whole models of each family, fused. Off the GPU, the reference stands in for the kernels."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import differentiate, stock_training_path
from support.huggingface import (
    MORE_FAMILIES,
    fused_layers,
    fusing,
    inputs_for,
    transformers,
)
from support.whole_models import (
    assert_close,
    check,
    choices_of,
    fused,
    gradients_without_and_with_checkpointing,
    noting_backend,
    real,
    run,
    twins,
)
from tileformer._blocks.call import Layers

DECODERS = ["GPT2", "Bart", "Whisper"]
KINDS = [*DECODERS, "MPNet", "CLIPText", "Dinov2", "Wav2Vec2"]
TO_TEXT = {"GPT2": "LMHeadModel", **dict.fromkeys(DECODERS[1:], "ForConditionalGeneration")}


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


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
    if "cache_implementation" in options:
        assert choices[-1].reason == "its cache is a StaticCache"
    else:
        assert choices[-1].path == "fused"
    assert_close(logits, generate(stock))


def test_tileformers_cache_serves_a_converted_model(device):
    from tileformer.generation import HuggingFaceCache

    stock, ours = (
        model.eval() for model in twins("GPT2", device, "LMHeadModel", lean=True, n_head=1)
    )
    inputs = left_padded(inputs_for("GPT2", device))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["prefix_allowed_tokens_fn"] = lambda *_: [7]
    name = fused_layers(ours)[0].family.cache
    logits = [
        model.generate(**inputs, **options, **{name: HuggingFaceCache(model, 32)}).logits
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
    inputs = inputs_for(family, device) | {"use_cache": False}
    assert_close(*gradients_without_and_with_checkpointing(ours, inputs, reentrant))


def test_checkpointing_repeats_a_call_that_recorded_attentions(device):
    inputs, gradients = inputs_for("GPT2", device), []
    for model in twins("GPT2", device, attn_implementation="eager"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        output = model(**inputs, output_attentions=True)
        gradients.append(
            differentiate((output[0], *output.attentions), dict(model.named_parameters()))
        )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    fused(model, lambda: model(**inputs)[0].sum().backward())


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
    # In transformers 5.17, BART's own layer drop, and its building a cache, break the graph.
    ours = twins(family, device, **({"use_cache": False} if family == "Bart" else {}))[1].eval()
    inputs, graphs = inputs_for(family, device), []
    compiled = copy.deepcopy(ours)
    compiled.compile(backend=noting_backend(graphs), fullgraph=True)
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


@pytest.mark.parametrize("length", [1, 2, 300])
def test_mpnets_position_bias_is_stocks(device, length):
    stock, ours = (model.encoder for model in twins("MPNet", device))
    x = torch.empty(3, length, 1, device=device)
    assert torch.equal(ours.compute_position_bias(x), stock.compute_position_bias(x))
