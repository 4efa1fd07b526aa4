"""Pretrained models, whose outliers random weights lack.

TILEFORMER_TEST_MODEL is a BERT's name on the Hugging Face Hub, or its folder. The other families
come from the Hub too, unless TILEFORMER_TEST_MODELS is a folder that has them under those names.
"""

import copy
import functools
import os

import pytest
import torch
import torch.nn.functional as F

import tileformer
from support.accuracy import assert_accurate, same_operators_off_the_gpu, stock_training_path
from support.huggingface import fusing, transformers
from support.layers import PRECISIONS
from support.whole_models import check, fused, widely

MODEL = os.environ.get("TILEFORMER_TEST_MODEL", "sentence-transformers/all-MiniLM-L6-v2")
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_TO_TEXT = "google/flan-t5-small"
OTHERS = [
    "distilbert/distilgpt2",
    "openai/whisper-tiny",
    "facebook/dinov2-small",
    "sentence-transformers/all-mpnet-base-v2",
]
WEATHER = [
    "Heavy rain is expected across the north by Tuesday evening.",
    "It snowed all night.",
    "The fog lifted at noon, and the afternoon turned warm and clear, with a light wind.",
    "A storm is coming!",
    "Temperatures will fall below freezing, so roads may be icy in the morning.",
    "We had three weeks of sunshine without a single cloud.",
]
COOKING = [
    "Chop two onions and fry them slowly in butter until they are soft.",
    "The soup needs salt.",
    "Leave the dough to rise for an hour, then brush it with egg and bake it at 220 degrees.",
    "Is dinner ready?",
    "She grilled the fish with lemon, garlic and a little olive oil.",
    "Whisk the cream and sugar together.",
]


def load(auto, device, **options):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = auto.from_pretrained(MODEL, dtype=torch.float32, **options)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be loaded: {error}")
    sentences = [*WEATHER, *COOKING, " ".join(WEATHER), " ".join(COOKING)]
    return model.to(device), tokenizer(sentences, padding=True, return_tensors="pt").to(device)


@torch.no_grad()
def embed(model, batch, autocast=None):
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        states = model(**batch).last_hidden_state
    real = states * batch["attention_mask"][..., None]
    return {"tokens": real, "embeddings": F.normalize(real.double().sum(1), dim=1)}


@pytest.mark.parametrize("skip_padding", [False, True])
def test_embeddings(device, skip_padding):
    model, batch = load(transformers.AutoModel, device)
    for dtype, autocast in PRECISIONS.values() if device == "cuda" else [PRECISIONS["fp32"]]:
        stock = copy.deepcopy(model).to(dtype)
        ours = tileformer.convert(copy.deepcopy(stock), skip_padding=skip_padding)
        with same_operators_off_the_gpu(device):
            results = embed(ours, batch, autocast)
        with stock_training_path():
            peer, exact = embed(stock, batch, autocast), embed(stock.double(), batch)
        assert_accurate(results, peer, exact, autocast or dtype)


@pytest.mark.gpu
def test_fine_tuning_follows_stock():
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    stock, batch = load(transformers.AutoModelForSequenceClassification, "cuda", **rates)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True, save_memory=True)
    labels = torch.tensor([0] * len(WEATHER) + [1] * len(COOKING) + [0, 1], device="cuda")
    curves = []
    for model in (ours, stock):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), 2e-4), []
        for _ in range(20):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**batch, labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
    assert curves[0] == pytest.approx(curves[1], abs=0.01)
    assert curves[0][-1] < curves[0][0] - 0.02


def inputs_of(name, config):
    """Padded sentences; or chirps, and rings of colour."""
    if config.model_type == "dinov2":
        axis = torch.linspace(-1, 1, 224)
        rates = torch.arange(1.0, 7.0).view(2, 3, 1, 1)
        return {"pixel_values": 2 * (3 * rates * axis.hypot(axis[:, None] + 0.3)).sin()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text = tokenizer([" ".join(WEATHER), *COOKING], padding=True, return_tensors="pt")
    if config.model_type != "whisper":
        return dict(text)
    time = torch.arange(80_000) / 16_000
    chirps = [(rate * time**2).sin().numpy() for rate in (500, 1500)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sound = extractor(chirps, sampling_rate=16_000, return_tensors="pt").input_features
    return {"input_features": sound, **{f"decoder_{key}": x[:2] for key, x in text.items()}}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OTHERS)
def test_other_families(name):
    name = os.path.join(os.environ.get("TILEFORMER_TEST_MODELS", ""), name)
    try:
        stock = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).cuda()
        inputs = {key: x.cuda() for key, x in inputs_of(name, stock.config).items()}
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    for lean in (False, True):
        ours = tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # for the convolutions
            check(stock, ours, inputs, keeps_weights=True)


def predict(model, batch, autocast=None):
    """The real tokens' logits, and the layers' gradients under a language model's loss, as one."""
    real = batch["attention_mask"].bool()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = model(**batch, labels=batch["input_ids"].where(real, -100))
    gradients = torch.autograd.grad(output.loss, [*model.model.layers.parameters()])
    joined = torch.cat([gradient.flatten() for gradient in gradients])
    return {"logits": output.logits.detach()[real], "gradients": joined}


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
def test_a_language_model(autocast):
    name = os.path.join(os.environ.get("TILEFORMER_TEST_MODELS", ""), LANGUAGE_MODEL)
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).cuda()
        batch = {key: x.cuda() for key, x in inputs_of(name, stock.config).items()}
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    with stock_training_path():
        peer, exact = predict(stock, batch, autocast), widely(stock, lambda m: predict(m, batch))
    for lean in (False, True):
        ours = tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)
        results = fused(ours, functools.partial(predict, ours, batch, autocast))
        assert_accurate(results, peer, exact, autocast or torch.float32)


def answer(model, batch, autocast=None):
    """The real targets' logits, and under their loss the blocks' gradients, as one."""
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        output = model(**batch)
    blocks = [*model.encoder.block.parameters(), *model.decoder.block.parameters()]
    joined = torch.cat([g.flatten() for g in torch.autograd.grad(output.loss, blocks)])
    return {"logits": output.logits.detach()[batch["labels"] >= 0], "gradients": joined}


def test_text_to_text(device):
    name = os.path.join(os.environ.get("TILEFORMER_TEST_MODELS", ""), TEXT_TO_TEXT)
    try:
        stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")
    count = len(WEATHER) if device == "cuda" else 2
    source, target = (
        tokenizer(texts[:count], padding=True, return_tensors="pt").to(device)
        for texts in (WEATHER, COOKING)
    )
    real, stock = target["attention_mask"], stock.to(device)
    batch = {**source, "decoder_attention_mask": real}
    batch["labels"] = target["input_ids"].where(real.bool(), -100)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=True, save_memory=True)
    if device == "cpu":  # the reference stands in for the kernels
        with fusing(device, packs=True):
            results = fused(ours, lambda: answer(ours, batch))
        for key, expected in answer(stock, batch).items():
            assert (results[key] - expected).abs().max() < 1e-4 * expected.abs().max(), key
        return
    with stock_training_path():
        exact = widely(stock, lambda model: answer(model, batch))
    for autocast in (None, torch.bfloat16):
        results = fused(ours, functools.partial(answer, ours, batch, autocast))
        with stock_training_path():
            peer = answer(stock, batch, autocast)
        assert_accurate(results, peer, exact, autocast or torch.float32)
