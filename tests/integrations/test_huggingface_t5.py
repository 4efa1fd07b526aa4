"""Whole T5s, fused. Off the GPU, the reference stands in for the kernels."""

import copy
from unittest import mock

import pytest
import torch

from support.accuracy import differentiate, stock_training_path
from support.huggingface import fused_layers, fusing, inputs_for
from support.whole_models import (
    assert_close,
    check,
    check_saving,
    choices_of,
    fused,
    gradients_without_and_with_checkpointing,
    kernel_calls,
    noting_backend,
    run,
    twins,
)
from tileformer._blocks.call import Layers

TO_TEXT = "ForConditionalGeneration"


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device, packs=True):
        yield


def padded(device, where="right"):
    inputs = inputs_for("T5", device)
    for name in ("attention_mask", "decoder_attention_mask"):
        if where == "nowhere":
            del inputs[name]
        elif where == "left":
            inputs[name] = inputs[name].flip(1)
        elif where == "holes":
            inputs[name][:, 1:3] = 0
    return inputs


def assert_gradients_close(ours, expected):
    """Those of unscaled scores are large sums."""
    torch.testing.assert_close(ours, expected, atol=2e-3, rtol=2e-3)


def source_of(inputs):
    return {name: x for name, x in inputs.items() if "decoder" not in name}


def states_and_gradients(model, inputs):
    """Of the padding too."""
    return differentiate(model(**inputs)[0], dict(model.named_parameters()))


@pytest.mark.parametrize(
    ("where", "lean"), [("nowhere", False), ("right", False), ("right", True), ("holes", True)]
)
@pytest.mark.filterwarnings("error:tileformer")
def test_results_gradients_and_caches(device, where, lean):
    check(*twins("T5", device, lean=lean), padded(device, where))


def test_relu_and_heads_that_add_up(device):
    check(*twins("T5", device, feed_forward_proj="relu", d_kv=16), padded(device))


def test_the_encoder_by_itself(device):
    check(*twins("T5", device, "EncoderModel", lean=True), source_of(padded(device, "left")))


@pytest.mark.parametrize("lean", [False, True])
def test_the_bias_is_shared_by_the_sequences_and_the_blocks(device, lean):
    with kernel_calls() as calls:
        twins("T5", device, lean=lean)[1](**padded(device))
    masks = [layers.masks for layers, _, _ in calls]
    assert [m.general.shape for m in masks] == [(1, 4, 17, 17)] * 2 + [(1, 4, 13, 13)] * 2
    assert [m.causal for m in masks] == [False, False, True, True]
    assert len({m.general.data_ptr() for m in masks}) == 2 and masks[0].general.is_contiguous()
    assert all((m.padding is None) == lean for m in masks)
    assert all(layers.memory.masks.general is None for layers, _, _ in calls[2:])
    assert all((sequences is not None) == lean for _, _, sequences in calls)


@pytest.mark.parametrize("former", ["sdpa", "eager"])
def test_a_target_that_starts_with_padding(device, former):
    (stock, ours), inputs = twins("T5", device, attn_implementation=former), padded(device, "left")
    with stock_training_path():
        expected = states_and_gradients(stock, inputs)
    assert_gradients_close(fused(ours, lambda: states_and_gradients(ours, inputs)), expected)
    for block in fused_layers(ours):
        block.layer[0].register_forward_hook(lambda *_: None)
    assert_close(ours(**inputs)[0], expected["output 0"])


@pytest.mark.parametrize("composed", [0, 1])
def test_fused_and_composed_blocks_hand_each_other_their_biases(device, composed):
    (stock, ours), inputs = twins("T5", device), padded(device)
    for stack in (ours.encoder, ours.decoder):
        stack.block[composed].layer[0].register_forward_hook(lambda *_: None)
    found, choices = choices_of(ours, lambda: run(ours, inputs))
    assert [choice.path == "fused" for choice in choices] == [composed == 1, composed == 0] * 2
    with stock_training_path():
        assert_gradients_close(found, run(stock, inputs))


def test_a_block_by_itself_returns_stocks_biases(device):
    x = torch.randn(2, 5, 64, device=device)
    for stock, ours in zip(*(model.decoder.block for model in twins("T5", device)), strict=True):
        assert_close(fused(ours, lambda ours=ours: ours(x)), stock(x))


def test_a_bias_that_only_broadcasts_calls_the_children(device):
    stock, ours = (model.encoder.block[1] for model in twins("T5", device))
    x, bias = torch.randn(2, 5, 64, device=device), torch.randn(4, 5, 5, device=device)
    found, (choice,) = choices_of(ours, lambda: ours(x, None, bias))
    assert choice[:2] == ("composed", "position_bias does not have its usual form")
    with stock_training_path():
        assert_close(found, stock(x, None, bias))


def test_float16_keeps_its_clamps_and_its_wide_projection(device):
    models, inputs = twins("T5", device, "EncoderModel"), source_of(padded(device))
    for model in models:  # as `from_pretrained` leaves it, with activations beyond float16's range
        for block in model.half().encoder.block:
            block.layer[1].DenseReluDense.wo.float().weight.data *= 1e6
    found, choices = choices_of(models[1], lambda: models[1](**inputs)[0])
    assert [choice.reason for choice in choices] == [
        "it clamps a float16 residual stream between its blocks",
        "layer.0.SelfAttention.o does not have the residual stream's dtype",
    ]
    torch.testing.assert_close(found, models[0](**inputs)[0], atol=0.05, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "amp-fp16"])
def test_other_precisions_are_fused(device, autocast):
    (stock, ours), inputs = twins("T5", device), padded(device)
    with torch.autocast(device, torch.float16, enabled=autocast):
        found = fused(ours, lambda: (ours if autocast else ours.bfloat16())(**inputs)[0])
    assert found.dtype is (torch.float32 if autocast else torch.bfloat16)
    torch.testing.assert_close(found.float(), stock(**inputs)[0], atol=0.25, rtol=0.05)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.filterwarnings("error:tileformer")
def test_generate(device, options):
    stock, ours = (model.eval() for model in twins("T5", device, TO_TEXT, lean=True))
    options = options | {"min_new_tokens": 3, "max_new_tokens": 3, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True, **source_of(padded(device))}
    logits, choices = choices_of(ours, lambda: ours.generate(**options).logits)
    assert choices[0].path == "fused"
    if "cache_implementation" in options:
        assert choices[-1].reason == "its cache is a StaticCache"
    else:
        assert choices[-1].path == "fused"
    assert_close(logits, stock.generate(**options).logits)


def test_a_classifier_with_skip_padding(device):
    stock, ours = twins("T5", device, "ForSequenceClassification", lean=True)
    inputs = source_of(padded(device))
    inputs["input_ids"][:, 4] = stock.config.eos_token_id
    inputs["decoder_attention_mask"] = inputs["attention_mask"]
    assert_close(fused(ours, lambda: ours(**inputs).logits), stock(**inputs).logits)


@pytest.mark.parametrize("targets", [["q", "v"], "all-linear"], ids=str)
def test_lora(device, targets):
    peft, models = pytest.importorskip("peft"), []
    for model in twins("T5", device, lean=True):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
        models.append(peft.inject_adapter_in_model(config, model))
        model.shared.requires_grad_()  # so that every key and value has a gradient
    check(*models, padded(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    ours = twins("T5", device, lean=True, dropout=0.1 * (device == "cuda"))[1]
    inputs = padded(device) | {"use_cache": False}
    assert_gradients_close(*gradients_without_and_with_checkpointing(ours, inputs, reentrant))


def test_hidden_states_and_attentions(device):
    (stock, ours), inputs = twins("T5", device, attn_implementation="eager"), padded(device)

    def recorded(model, kind):
        output = model(**inputs, **{f"output_{kind}": True})
        return [value for name, value in output.items() if name.endswith(kind)]

    assert_close(recorded(ours, "attentions"), recorded(stock, "attentions"))
    found = fused(ours, lambda: recorded(ours, "hidden_states"))
    assert len(found) == 2
    assert_close(found, recorded(stock, "hidden_states"))


@pytest.mark.parametrize("device", ["cpu"])
def test_a_graph_holds_the_fused_call(device):
    """Without a GPU, this only traces what leads up to the operator."""
    torch.compiler.reset()
    ours, inputs = twins("T5", device, use_cache=False, num_layers=1)[1], padded(device)

    def results(layers, tokens, sequences, returns_keys):
        return [tokens + layers.masks.general[:, 0, :, :1]]

    with mock.patch.object(Layers, "results", results):
        expected = ours(**inputs)[0]
        ours.compile(backend="eager", fullgraph=True, dynamic=True)
        assert_close(ours(**inputs)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_compiles(device):
    torch.compiler.reset()
    ours, inputs, graphs = twins("T5", device, use_cache=False)[1], padded(device), []
    compiled = copy.deepcopy(ours)
    compiled.compile(backend=noting_backend(graphs), fullgraph=True)
    assert_gradients_close(run(compiled, inputs), run(ours, inputs))
    assert "tileformer.layer" in graphs[0]


@pytest.mark.parametrize("device", ["cpu"])
def test_saving_pickling_and_reverting(device, tmp_path):
    check_saving(*twins("T5", device, TO_TEXT, lean=True), tmp_path)
