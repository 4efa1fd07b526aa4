"""Greedy `generate` of pretrained models in 16 bits is stock's, up to near ties.

The models come from the Hub, unless TILEFORMER_TEST_MODELS is a folder that has them.
"""

import copy
import functools
import os

import pytest
import torch

import tileformer
from benchmarks.generation.watching import Scores
from support.accuracy import assert_accurate, stock_training_path
from support.generation import CACHE
from support.huggingface import transformers
from support.whole_models import fused
from tileformer.generation import HuggingFaceCache

NEW_TOKENS = 40
QUESTIONS = [
    "Explain, step by step and for a child of ten, why the sky is blue by day and red at sunset.",
    "Tell me a story.",
    "How do I bake a loaf of bread?",
]


def load(auto, name, **options):
    name = os.path.join(os.environ.get("TILEFORMER_TEST_MODELS", ""), name)
    try:
        return auto.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be loaded: {error}")


def scores_of(model, inputs, *, cache=None, forced=None):
    """What each token is chosen from: [batch, new tokens, vocabulary], -inf where it is barred."""
    scores, given = Scores(forced), dict(inputs)
    if "input_features" in given:
        given["input_features"] = given["input_features"].to(model.dtype)
    if cache is not None:
        given[CACHE] = cache
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(**given, **lengths, do_sample=False, logits_processor=[scores])
    assert len(scores.steps) == NEW_TOKENS
    return torch.stack(scores.steps, 1)


def assert_near_ties(chosen, stock, noise, where):
    """Stock's own best score must be within rounding noise of that of each token chosen `where`."""
    gaps = stock.amax(2) - stock.take_along_dim(chosen[..., None], 2)[..., 0]
    clear = where & ~(gaps <= 2 * noise)  # either of the two scores can move
    assert not clear.any(), f"at {clear.nonzero().tolist()}: {gaps[clear]}, noise {noise[clear]}"


def check_greedy(stock, inputs):
    """A position's noise is stock's largest error there, against the same weights in float32."""
    with stock_training_path():
        peer = scores_of(stock, inputs)
        tokens = peer.argmax(2)
        exact = scores_of(copy.deepcopy(stock).float(), inputs, forced=tokens)
    assert all(len(row.unique()) > NEW_TOKENS // 4 for row in tokens), "stock only repeats itself"
    allowed = peer > -torch.inf
    noise = (peer - exact).where(allowed, 0).abs().amax(2)
    ours = tileformer.convert(copy.deepcopy(stock))
    generate = functools.partial(scores_of, ours, inputs)
    caches = {"default": lambda: None, "HuggingFaceCache": lambda: HuggingFaceCache(ours, bits=16)}
    for name, make_cache in caches.items():
        free = fused(ours, functools.partial(generate, cache=make_cache())).argmax(2)
        differences = (free != tokens).cumsum(1)
        assert_near_ties(free, peer, noise, where=(free != tokens) & (differences == 1))

        taught = generate(cache=make_cache(), forced=tokens)
        chosen = taught.argmax(2)
        print(
            f"\n{type(stock).__name__}, {name}: of {NEW_TOKENS} tokens, the first "
            f"{(differences == 0).sum(1).tolist()} are stock's, and with teacher forcing "
            f"{(chosen == tokens).sum(1).tolist()}"
        )
        assert_near_ties(chosen, peer, noise, where=chosen != tokens)
        sides = ({"scores": scores.where(allowed, 0)} for scores in (taught, peer, exact))
        assert_accurate(*sides, stock.dtype)


def language_model(questions, device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = load(transformers.AutoTokenizer, name, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in questions]
    options = {"padding": True, "return_tensors": "pt", "return_dict": True}
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **options)
    assert inputs["attention_mask"][:, -1].all()
    assert inputs["attention_mask"].all() == (len(questions) == 1)
    model = load(transformers.AutoModelForCausalLM, name, dtype=torch.bfloat16)
    return model.to(device), inputs.to(device)


def speech_model(device):
    """Chirps have no words, so it may neither stop nor say anything twice."""
    name = "openai/whisper-tiny"
    time = torch.arange(80_000) / 16_000
    chirps = [(rate * time**2).sin().numpy() for rate in (500, 1500)]
    extractor = load(transformers.AutoFeatureExtractor, name)
    sound = extractor(chirps, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"language": "en", "no_repeat_ngram_size": 1, "force_unique_generate_call": True}
    model = load(transformers.AutoModelForSpeechSeq2Seq, name, dtype=torch.float16)
    return model.to(device), {"input_features": sound.to(device), **options}


@pytest.mark.gpu
@pytest.mark.parametrize("questions", [QUESTIONS[:1], QUESTIONS], ids=["one", "left-padded"])
def test_a_language_model(questions):
    check_greedy(*language_model(questions, "cuda"))


@pytest.mark.gpu
def test_a_speech_model():
    check_greedy(*speech_model("cuda"))
