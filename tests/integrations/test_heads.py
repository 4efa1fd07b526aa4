"""`skip_padding` under transformers' heads, which must keep stock's results."""

import copy
import warnings

import pytest
import torch

import tileformer
from support.huggingface import build, fused_layers, inputs_for, transformers
from support.profiling import kernels_of


def skipping(stock):
    return tileformer.convert(copy.deepcopy(stock), skip_padding=True)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert"])
def test_question_answering_computes_its_padding(device, family):
    stock, inputs = build(family, device, "ForQuestionAnswering").eval(), inputs_for(family, device)
    inputs["start_positions"] = inputs["end_positions"] = torch.tensor([3, 1, 2], device=device)
    with pytest.warns(UserWarning, match=f"skip_padding.*{family}ForQuestionAnswering may read"):
        ours = skipping(stock)
    assert_close(ours(**inputs).to_tuple(), stock(**inputs).to_tuple())


def test_a_subclass_or_a_wrapped_head_and_one_that_reconstructs_images():
    answering = build("Bert", "cpu", "ForQuestionAnswering")
    answering.__class__ = type("Mine", (type(answering),), {})
    images = build("ViT", "cpu", "ForMaskedImageModeling", encoder_stride=4)
    safe = build("Bert", "cpu", "ForTokenClassification")
    with pytest.warns(UserWarning) as caught:
        model = skipping(torch.nn.ModuleList([answering, images, safe]))
    assert ["Mine" in str(w.message) for w in caught] == [True, False]
    flags = [m.skip_padding for m in model.modules() if hasattr(m, "family")]
    assert flags == [False] * 4 + [True] * 2


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
@pytest.mark.parametrize("padded", ["left", "wholly"])
@pytest.mark.filterwarnings("ignore:tileformer is computing the padding")
def test_a_classifier_reads_the_first_position_even_if_it_is_padding(device, family, padded):
    stock = build(family, device, "ForSequenceClassification")
    inputs = inputs_for(family, device, (17, 5, 11 if padded == "left" else 0))
    if padded == "left":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    assert_close(skipping(stock)(**inputs).logits, stock(**inputs).logits)


@pytest.mark.filterwarnings("ignore:tileformer is computing the padding")
def test_so_does_a_pooler(device):
    stock, inputs = build("Bert", device), inputs_for("Bert", device)
    inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    assert_close(skipping(stock)(**inputs).pooler_output, stock(**inputs).pooler_output)


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("SiglipText", "Model", {}),
        ("GPT2", "ForSequenceClassification", {}),
        ("GPT2", "DoubleHeadsModel", {}),
        ("Bart", "ForQuestionAnswering", {}),
        ("Electra", "ForMultipleChoice", {"summary_type": "last"}),
        ("Wav2Vec2", "ForCTC", {}),
        ("Wav2Vec2", "Model", {"add_adapter": True}),
    ],
    ids=str,
)
def test_other_models_that_read_padding(family, task, options):
    with pytest.warns(UserWarning, match=f"{family}{task} may read padded positions"):
        ours = skipping(build(family, "cpu", task, **options))
    assert not any(layer.skip_padding for layer in fused_layers(ours))


@pytest.mark.parametrize(
    ("family", "task"),
    [
        ("Electra", "ForPreTraining"),
        ("Camembert", "ForMaskedLM"),
        ("GPT2", "ForTokenClassification"),
        ("Marian", "MTModel"),
        ("MBart", "ForSequenceClassification"),
        ("Wav2Vec2", "ForSequenceClassification"),
    ],
)
@pytest.mark.filterwarnings("error:tileformer")
def test_other_models_that_read_real_tokens(family, task):
    stock, inputs = build(family, "cpu", task).eval(), inputs_for(family, "cpu")
    if family == "MBart":  # which is pooled at an end-of-text token
        inputs = inputs_for("Bert", "cpu")
        inputs["input_ids"].clamp_(min=3)[:, 2] = stock.config.eos_token_id
    ours = skipping(stock)
    assert all(layer.skip_padding for layer in fused_layers(ours))
    logits = [model(**inputs).logits for model in (ours, stock)]
    if task != "ForSequenceClassification":
        real = inputs.get("decoder_attention_mask", inputs["attention_mask"]).bool()
        logits = [x[real] for x in logits]
    assert_close(*logits)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@pytest.mark.parametrize("left", [False, True])
@pytest.mark.filterwarnings("ignore:tileformer")
def test_two_towers_are_pooled_as_in_stock(device, family, left):
    towers = {f"{k}_config": build(family + k.title(), "cpu").config for k in ("text", "vision")}
    config = getattr(transformers, f"{family}Config")(**towers)
    stock = getattr(transformers, f"{family}Model")(config).to(device)
    inputs = inputs_for(f"{family}Text", device)
    inputs["input_ids"][:, 4] = 3  # the end of text
    inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, 3)
    inputs = {name: x.flip(1) if left else x for name, x in inputs.items()}
    inputs |= inputs_for(f"{family}Vision", device)
    assert_close(skipping(stock)(**inputs).logits_per_text, stock(**inputs).logits_per_text)


def test_a_decoder_is_said_to_need_the_encoders_mask():
    with pytest.warns(UserWarning) as caught:
        skipping(torch.nn.Transformer(8, 2, 1, 1, 16, batch_first=True))
    assert any("memory_key_padding_mask" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["ForSequenceClassification", "ForMaskedLM"])
def test_other_heads_skip_right_padding(task):
    stock, inputs = build("Bert", "cuda", task), inputs_for("Bert", "cuda")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tileformer")
        ours = skipping(stock)
        with kernels_of() as names:
            logits = ours(**inputs).logits
    assert sum("move_tokens" in name for name in names) == 2
    assert_close(logits[:, 0], stock(**inputs).logits[:, 0])
