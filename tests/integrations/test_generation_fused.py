"""`HuggingFaceCache` on fused layers; and its windows, caps, sinks and encoders, fused or not."""

import copy
import functools
import pickle
from unittest import mock

import pytest
import torch
import transformers

import tileformer
from support.generation import CACHE, EXACT, assert_same_generation, build, generate, prompts
from support.huggingface import WINDOW, fusing, inputs_for
from support.turns import (
    DECODERS,
    GAPS,
    LEFT,
    PLAIN,
    WITH_ENCODER,
    check_turns,
    counted_calls,
    draw_calls,
    feed,
)
from support.whole_models import redrawn, twins
from tileformer.generation import HuggingFaceCache

SLIDING = ["Mistral", "Qwen2", "Gemma2", "Gemma3Text", "Mixtral"]
each_kind = pytest.mark.parametrize("converted", [False, True], ids=["stock", "converted"])


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device):
        yield


def exact(model):
    return HuggingFaceCache(model, bits=16) if model.dtype is torch.bfloat16 else halves(model)


halves = functools.partial(HuggingFaceCache, **EXACT)


def made(device, family, converted, **changes):
    """The stock model, and the one under test."""
    stock = build(device, family, **changes)
    return stock, tileformer.convert(copy.deepcopy(stock)) if converted else stock


@pytest.mark.parametrize("family", DECODERS)
def test_a_token_is_one_call(device, family):
    script = PLAIN if family == "T5" else LEFT if family in SLIDING else GAPS
    counts = check_turns(*twins(family, device), family, script, exact)
    assert counts["step"] >= 4 and counts["step"] + counts["finish"] == 6


@pytest.mark.parametrize("family", ["Gemma2", *WITH_ENCODER])
def test_a_model_that_is_not_converted(device, family):
    stock = redrawn(twins(family, device)[0]).eval()
    calls = draw_calls(family, device, PLAIN if family == "T5" else LEFT)
    torch.testing.assert_close(
        feed(stock, calls, halves(stock)), feed(stock, calls), atol=2e-2, rtol=0
    )


@each_kind
@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ((0, 7, 22), {"max_new_tokens": 76}),
        ((0, 20), {"num_beams": 2}),
        ((0, 20), {"prefill_chunk_size": 10}),
        ((0,), {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["round the ring", "beams", "chunked prompt", "drafts"],
)
def test_past_a_window(device, converted, padding, options):
    sizes = {"num_attention_heads": 2, "num_hidden_layers": 1, "sliding_window": 8}
    stock, ours = made(device, "Mistral", converted, **sizes)
    inputs, cache = prompts(device, padding), halves(ours)
    inputs["input_ids"][0, -8:] = inputs["input_ids"][0, :8]  # something to look up
    if "max_new_tokens" in options:  # so many would meet a near tie
        options = {**options, "prefix_allowed_tokens_fn": lambda _, row: [1 + len(row) % 97]}
    assert_same_generation(
        generate(ours, inputs, cache, **options), generate(stock, inputs, **options)
    )
    assert cache.layers[0].cache._layers[0].keys.size(1) <= 96


@each_kind
def test_padding_after_a_token_is_refused_only_where_a_window_would_count_it(device, converted):
    stock, ours = (model.eval() for model in twins("Qwen2", device))
    model = ours if converted else stock
    calls = draw_calls("Qwen2", device, ["111 101 001", "111 111 111", "1 1 1"])
    assert calls[1][0]["attention_mask"].size(1) == WINDOW
    cache, expected = halves(model), feed(stock, calls[:2])
    torch.testing.assert_close(feed(model, calls[:2], cache), expected, atol=2e-2, rtol=0)
    with pytest.raises(ValueError, match=r"window of 6 .* sequence 1"):
        feed(model, calls[2:], cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [6, 6]
    calls = draw_calls("Qwen2", device, ["1111111 0000101 0000001", "1 1 1"])
    ours, expected = feed(model, calls, halves(model)), feed(stock, calls)
    torch.testing.assert_close(ours, expected, atol=2e-2, rtol=0)


def test_a_crop_back_to_tokens_that_are_gone_is_refused(device):
    model = twins("Qwen2", device)[1].eval()  # its first layer has no window
    cache = HuggingFaceCache(model)
    feed(model, draw_calls("Qwen2", device, ["1" * 120]), cache)
    with pytest.raises(RuntimeError, match="has dropped"):
        cache.crop(-100)
    assert [layer.cache.lengths.item() for layer in cache.layers] == [120, 120]
    cache.crop(-64)
    assert cache.get_seq_length(1) == 56


def test_an_earlier_pickle_has_no_window_to_go_past(device):
    model, inputs = build(device, "Mistral", sliding_window=26), prompts(device)
    cache = HuggingFaceCache(model, 40)
    for layer in cache.layers:
        layer.window = vars(layer).pop("sliding_window")
    with pytest.raises(RuntimeError, match="sliding window of 26"):
        generate(model, inputs, pickle.loads(pickle.dumps(cache)))


def with_sinks(device, converted):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "sliding_window": 8}
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    stock = build(device, "GptOss", num_attention_heads=4, **sizes, **options)
    for layer in stock.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, 2.0)
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("tileformer" if converted else "eager")
    return stock, ours


@each_kind
def test_sinks(device, converted):
    (stock, ours), inputs = with_sinks(device, converted), prompts(device)
    assert_same_generation(generate(ours, inputs, halves(ours)), generate(stock, inputs))


@pytest.mark.parametrize("kind", ["sinks", "cap", "fused cap"])
def test_4_bits_stay_close_where_the_keys_centre_is_noticed(device, kind):
    if kind == "sinks":
        stock, ours = with_sinks(device, False)
    else:
        options = {"attention_bias": True, "attn_logit_softcapping": 1.0}
        stock, ours = made(device, "Gemma2", kind != "cap", attn_implementation="eager", **options)
    for model in (stock, ours):
        for layer in model.model.layers:  # in channels that the rotary embedding hardly turns
            layer.self_attn.k_proj.bias.data.view(2, 64)[:, [30, 31, 62, 63]] = 20.0
    calls = draw_calls("Llama", device, ["1" * 20, *"1111"])
    found = feed(ours, calls, HuggingFaceCache(ours))["results"][20:]
    expected = feed(stock, calls)["results"][20:]
    assert (found - expected).norm() < 0.2 * expected.norm()


def test_a_patched_update_is_called(device, monkeypatch):
    _, ours = made(device, "Llama", True)
    cache = HuggingFaceCache(ours)
    monkeypatch.setattr(cache, "update", mock.Mock(wraps=cache.update))
    generate(ours, prompts(device), cache, max_new_tokens=3)
    assert cache.update.call_count == 6


def test_it_grows(device):
    stock, ours = made(device, "Llama", True, num_hidden_layers=1)
    cache, calls = halves(ours), draw_calls("Llama", device, ["1" * 30, *"111", "1" * 200, "1"])
    torch.testing.assert_close(feed(ours, calls, cache), feed(stock, calls), atol=5e-3, rtol=0)
    assert (cache.get_seq_length(), cache.get_max_length()) == (234, -1)


def test_fused_and_called_layers_take_turns_and_a_refusal_undoes_both(device):
    stock, ours = made(device, "Llama", True, num_hidden_layers=4)
    ours.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    cache, calls = halves(ours), draw_calls("Llama", device, GAPS)
    first = feed(ours, calls[:4], cache)["results"]
    ours.model.layers[3].self_attn.is_causal = False
    with pytest.raises(ValueError, match="is_causal=False"):
        feed(ours, calls[4:], cache)
    ours.model.layers[3].self_attn.is_causal = True
    with counted_calls() as counts:
        results = torch.cat([first, feed(ours, calls[4:], cache)["results"]])
    assert counts == {"finish": 3, "step": 3}
    torch.testing.assert_close(results, feed(stock, calls)["results"], atol=5e-3, rtol=0)


def test_a_fused_layer_at_its_capacity_changes_nothing(device):
    _, ours = made(device, "Llama", True)
    cache = HuggingFaceCache(ours, 26)
    with pytest.raises(RuntimeError, match="capacity of 26"):
        generate(ours, prompts(device), cache)
    assert [layer.cache.lengths.tolist() for layer in cache.layers] == [[26, 19, 4]] * 2
    assert cache.get_seq_length(0) == cache.get_seq_length(1) == 26


def test_sampling_with_a_streamer_and_unmerged_lora(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(build(device), config).eval()
    ours, inputs, streamed = tileformer.convert(copy.deepcopy(stock)), prompts(device, (3,)), []
    streamer = transformers.generation.BaseStreamer()
    streamer.put, streamer.end = streamed.append, lambda: None
    torch.manual_seed(1)
    with counted_calls() as counts:
        result = generate(ours, inputs, halves(ours), do_sample=True, streamer=streamer)
    torch.manual_seed(1)
    assert_same_generation(result, generate(stock, inputs, do_sample=True))
    assert counts["step"] == 10
    assert torch.cat(streamed[1:]).tolist() == result.sequences[0, 24:].tolist()


@each_kind
@pytest.mark.parametrize(
    ("family", "options"),
    [("T5", {"num_beams": 2}), ("Bart", {"prompt_lookup_num_tokens": 2}), ("Whisper", {})],
    ids=str,
)
def test_generate_with_an_encoder(device, converted, family, options):
    layers = {"num_layers": 3, "num_decoder_layers": 2} if family == "T5" else {"decoder_layers": 3}
    stock, ours = twins(family, device, "ForConditionalGeneration", **layers)
    ours.load_state_dict(redrawn(stock).state_dict())
    stock, model = stock.eval(), (ours if converted else stock).eval()
    inputs = inputs_for(family, device, (12,) if family == "Bart" else (17, 5))
    inputs = {name: x for name, x in inputs.items() if "decoder" not in name}
    options = {**options, "max_new_tokens": 4, "output_logits": True, "eos_token_id": 49}
    options |= {"return_dict_in_generate": True, **inputs}
    cache, expected = halves(model), stock.generate(**options)
    assert isinstance(cache, HuggingFaceCache)
    for _ in range(2):
        result = model.generate(**options, **{CACHE: cache})
        torch.testing.assert_close(result.logits, expected.logits, atol=2e-2, rtol=0)
        assert cache.get_seq_length() == expected[CACHE].get_seq_length()
        cache = pickle.loads(pickle.dumps(cache))
        cache.reset()


@pytest.mark.parametrize("options", [EXACT, {}], ids=["16 bits", "4 bits"])
def test_the_rows_beside_an_encoder_can_be_read(device, options):
    stock, ours = (model.eval() for model in twins("Whisper", device))
    cache, calls = HuggingFaceCache(ours, **options), draw_calls("Whisper", device, GAPS)
    feed(ours, calls, cache)
    expected, real = feed(stock, calls, with_cache=True), calls[-1][0]["decoder_attention_mask"]
    for index, rows in enumerate((cache.layers[0].keys, cache.layers[0].values)):
        exact = expected[f"cache 0, tensor {index}"] * real[:, :, None, None]
        assert (rows.transpose(1, 2) - exact).norm() < (1e-3 if options else 0.15) * exact.norm()


@each_kind
def test_a_position_bias_beside_padding_is_refused(device, converted):
    model = twins("T5", device)[converted].eval()
    cache = HuggingFaceCache(model)
    with pytest.raises(ValueError, match="position bias beside padded"):
        feed(model, draw_calls("T5", device, LEFT), cache)
    assert cache.get_seq_length() == 0
