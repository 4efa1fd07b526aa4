"""A `HuggingFaceCache` never serves the keys of one encoder's output for another."""

import copy
import pickle

import pytest
import torch

from support.generation import CACHE, EXACT
from support.huggingface import fusing, inputs_for
from support.turns import PLAIN, draw_calls, feed
from support.whole_models import redrawn, twins
from tileformer.generation import HuggingFaceCache

each_kind = pytest.mark.parametrize("converted", [False, True], ids=["stock", "converted"])


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device):
        yield


def made(family, device, converted, head="ForConditionalGeneration", **options):
    """The stock model, the one under test, and its cache."""
    stock, ours = twins(family, device, head, **options)
    ours.load_state_dict(redrawn(stock).state_dict())
    stock, model = stock.eval(), (ours if converted else stock).eval()
    return stock, model, HuggingFaceCache(model, **EXACT)


def source(family, device):
    return {n: x for n, x in inputs_for(family, device, (17, 9)).items() if "decoder" not in n}


@each_kind
@pytest.mark.parametrize("family", ["T5", "Whisper"])
def test_generate_starts_anew(device, converted, family):
    stock, model, cache = made(family, device, converted)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    first, second = source(family, device), source(family, device)
    for inputs in (first, second, second):
        result = model.generate(**inputs, **options, **{CACHE: cache})
        expected = stock.generate(**inputs, **options)
        torch.testing.assert_close(result.logits, expected.logits, atol=2e-2, rtol=0)


def test_generate_goes_on_where_the_mask_tells_of_earlier_tokens(device):
    stock, model, cache = made("Bart", device, True)
    inputs, start = source("Bart", device), stock.generation_config.decoder_start_token_id
    tokens = torch.tensor([[start, 7, start, 9]] * 2, device=device)
    with torch.no_grad():
        model(**inputs, decoder_input_ids=tokens[:, :2], **{CACHE: cache})
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    options |= {"decoder_attention_mask": torch.ones_like(tokens)}
    rest = {"decoder_input_ids": tokens[:, 2:], CACHE: cache, **options}
    with pytest.raises(ValueError, match="encoder's output is not the one"):
        model.generate(**source("Bart", device), **rest)
    expected = stock.generate(**inputs, decoder_input_ids=tokens, **options)
    result = model.generate(**inputs, **rest)
    torch.testing.assert_close(result.logits, expected.logits, atol=2e-2, rtol=0)


@each_kind
@pytest.mark.parametrize("device", ["cpu"])
def test_whispers_segments_and_temperatures(device, converted):
    stock, model, cache = made("Whisper", device, converted)
    features = torch.cat([source("Whisper", device)["input_features"] for _ in range(2)], 2)
    options = {"return_timestamps": True, "max_new_tokens": 3, "return_segments": True}
    options |= {"temperature": (0.0, 0.0), "logprob_threshold": 0.0, "output_logits": True}
    options |= {"attention_mask": torch.ones_like(features[:, 0]), "return_dict_in_generate": True}

    def logits(model, **others):
        model.generation_config.no_timestamps_token_id = model.config.vocab_size - 2
        segments = model.generate(features, **options, **others)["segments"]
        return [[segment["result"]["logits"] for segment in each] for each in segments]

    expected = logits(stock)
    assert len(expected[0]) >= 2
    torch.testing.assert_close(logits(model, **{CACHE: cache}), expected, atol=2e-2, rtol=0)
    with pytest.raises(ValueError, match="no_speech_threshold"):
        logits(model, no_speech_threshold=0.5, **{CACHE: cache})


@each_kind
def test_a_call_with_another_memory_is_refused(device, converted):
    stock, model, cache = made("Bart", device, converted)
    calls, others = (draw_calls("Bart", device, PLAIN[:2]) for _ in range(2))
    feed(model, calls[:1], cache)
    for each in (cache, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        with pytest.raises(ValueError, match="encoder's output is not the one"):
            feed(model, others[1:], each)
        assert each.get_seq_length() == 5
    cache.reset()
    torch.testing.assert_close(feed(model, others, cache), feed(stock, others), atol=2e-2, rtol=0)


@torch.no_grad()
def test_a_memory_may_be_reordered_with_the_cache_but_not_edited(device):
    _, model, cache = made("Bart", device, True)
    tokens, memory = torch.randint(50, (2, 1), device=device), torch.randn(2, 7, 64, device=device)
    model.model.decoder(tokens, None, memory, **{CACHE: cache})
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    memory = memory.flip(0)
    model.model.decoder(tokens, None, memory, **{CACHE: cache})
    with pytest.raises(ValueError, match="encoder's output is not the one"):
        model.model.decoder(tokens, None, memory.add_(1), **{CACHE: cache})


@pytest.mark.parametrize(("family", "count"), [("Whisper", 5), ("Bart", 13), ("Bart", 1)])
def test_it_has_a_layer_for_each_of_the_decoders(family, count):
    model = twins(family, "cpu", decoder_layers=count)[0]
    assert len(HuggingFaceCache(model)) == count
