"""Fused layers on transformers' default cache. Off the GPU, the reference stands in for kernels."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import transformers

import tileformer
from support.generation import CACHE
from support.huggingface import fused_layers, fusing
from support.turns import (
    DECODERS,
    GAPS,
    PLAIN,
    check_turns,
    counted_calls,
    draw_calls,
    feed,
)
from support.whole_models import assert_close, cache_of, choices_of, twins
from tileformer._conversion.huggingface import layer as layer_file
from tileformer._conversion.huggingface import steps


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device):
        yield


@pytest.mark.parametrize("family", DECODERS)
def test_results_and_caches(device, family):
    assert check_turns(*twins(family, device), family, GAPS) == {"finish": 5}


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
@pytest.mark.parametrize("is_large", [False, True])
def test_only_a_large_cache_gets_contiguous_tokens(device, family, is_large, monkeypatch):
    """One strided input sends all of `torch.cat` to a slower kernel, but a copy takes a launch."""
    ours, calls = twins(family, device)[1].eval(), draw_calls(family, device, PLAIN)
    cache, ahead = transformers.DynamicCache(), transformers.DynamicCache()
    with torch.no_grad():
        feed(ours, calls[:2], ahead)
        feed(ours, calls[:1], cache)
        elements = ahead.layers[0].keys.numel()
        monkeypatch.setattr(steps, "_LARGE_CACHE", elements + (not is_large))
        with counted_calls() as counts, mock.patch.object(torch, "cat", wraps=torch.cat) as cat:
            feed(ours, calls[1:2], cache)
    appended = [call.args[0][1] for call in cat.call_args_list if call.kwargs.get("dim") == -2]
    assert len(appended) == 2 * counts["finish"] > 0
    assert all(tokens.is_contiguous() for tokens in appended) == is_large


def test_results_beside_a_large_cache(device, monkeypatch):
    monkeypatch.setattr(steps, "_LARGE_CACHE", 1)
    assert check_turns(*twins("Qwen2", device), "Qwen2", GAPS) == {"finish": 5}


@pytest.mark.parametrize("family", ["Mistral", "Gemma2", "T5"])
def test_without_padding(device, family):
    assert check_turns(*twins(family, device), family, PLAIN, dtype=torch.float32) == {"finish": 5}


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "T5"])
def test_a_chunk_in_which_a_query_sees_no_key(device, family):
    models = twins(family, device, attn_implementation="eager")
    assert check_turns(*models, family, ["11 00 00", "111 011 001", "1 1 1"]) == {"finish": 2}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("family", ["Qwen3", "GPT2", "Whisper"])
def test_autocast_hands_back_stocks_dtypes(device, family):
    precision = {"dtype": torch.float32, "autocast": torch.bfloat16}
    assert check_turns(*twins(family, device), family, GAPS, **precision) == {"finish": 5}


def test_a_model_that_was_set_back_to_sdpa(device):
    stock, ours = twins("Qwen2", device)
    ours.set_attn_implementation("sdpa")
    assert check_turns(stock, ours, "Qwen2", PLAIN) == {"finish": 5}


def test_a_memory_that_comes_after_the_first_tokens(device):
    tokens, memory = torch.randint(50, (2, 4), device=device), torch.randn(2, 7, 64, device=device)

    @torch.no_grad()
    def run(model):
        parts = transformers.DynamicCache(), transformers.DynamicCache()
        cache = {CACHE: transformers.EncoderDecoderCache(*parts)}
        model.eval().decoder(tokens[:, :2], **cache)
        steps = [model.decoder(tokens[:, [i]], None, memory, **cache)[0] for i in (2, 3)]
        return steps, parts[1].layers[1].keys

    stock, ours = twins("Bart", device)
    with counted_calls() as counts:
        assert_close(run(ours), run(stock))
    assert counts == {"finish": 4}


def two_calls(device, family="Llama", **options):
    stock, ours = (model.eval() for model in twins(family, device, **options))
    return stock, ours, draw_calls(family, device, PLAIN[:2])


def checks_made(call):
    with mock.patch.object(layer_file, "make_step", wraps=layer_file.make_step) as made:
        return call(), made.call_count


@pytest.mark.parametrize(
    ("family", "options", "count"),
    [
        ("Llama", {"num_hidden_layers": 4}, 1),
        ("Qwen2", {"num_hidden_layers": 4, "max_window_layers": 2}, 2),
        ("Whisper", {"decoder_layers": 4}, 1),
        ("T5", {"num_layers": 4}, 2),
    ],
)
def test_layers_that_are_alike_share_their_checks(device, family, options, count):
    stock, ours, calls = two_calls(device, family, **options)
    results, made = checks_made(lambda: feed(ours, calls))
    assert made == count
    assert_close(results, feed(stock, calls))
    _, choices = choices_of(ours, lambda: feed(ours, calls))  # each tells an observer
    assert {choice.path for choice in choices} == {"fused"}


def test_a_layer_that_differs_checks_for_itself(device):
    stock, ours, calls = two_calls(device, num_hidden_layers=4)
    for model in (stock, ours):
        model.layers[1].self_attn.scaling = 0.7
        model.layers[2].mlp.register_forward_hook(lambda *arguments: 2 * arguments[-1])
    with counted_calls() as counts:
        assert_close(feed(ours, calls), feed(stock, calls))
    assert counts == {"finish": 3}


def test_a_layer_with_other_arguments_checks_for_itself(device):
    stock, ours, calls = two_calls(device)

    @torch.no_grad()
    def run(model):
        cache = cache_of(model(**calls[0][0], use_cache=True))
        x = model.embed_tokens(calls[1][0]["input_ids"])
        for position, layer in enumerate(model.layers):
            tables = model.rotary_emb(x, torch.tensor([[5 + 9 * position]], device=device))
            x = layer(x, position_embeddings=tables, **{CACHE: cache})
        return x

    result, made = checks_made(lambda: run(ours))
    assert made == 2
    assert_close(result, run(stock))


@pytest.mark.parametrize("editor", ["hook", "loop"])
def test_a_mask_that_is_edited_between_layers_is_read_again(device, editor):
    stock, ours, calls = two_calls(device, num_hidden_layers=3, attn_implementation="eager")

    def hide_a_key(arguments):
        mask = arguments["attention_mask"]
        mask[..., 4] = False if mask.dtype is torch.bool else -1e4

    def edit_after_the_first_layer(model):
        first = model.layers[0]
        if editor == "hook":
            model.layers[1].register_forward_pre_hook(
                lambda _, __, arguments: hide_a_key(arguments), with_kwargs=True
            )
        else:
            model.layers[0] = Editing(first, hide_a_key)

    @torch.no_grad()
    def run(model):
        cache = cache_of(model(**calls[0][0], use_cache=True))
        edit_after_the_first_layer(model)
        return model(**calls[1][0], **{CACHE: cache})[0]

    assert_close(run(ours), run(stock))


class Editing(torch.nn.Module):
    def __init__(self, layer, edit):
        super().__init__()
        self.layer, self.edit = layer, edit

    def forward(self, x, **arguments):
        output = self.layer(x, **arguments)
        self.edit(arguments)
        return output


@pytest.mark.parametrize("fails", [False, True])
@torch.no_grad()
def test_nothing_keeps_the_cache_alive(device, fails):
    _, ours, calls = two_calls(device, "Bart")
    cache = cache_of(ours(**calls[0][0], use_cache=True))
    if fails:
        ours.decoder.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ours(**calls[1][0], **{CACHE: cache})
    else:
        states = ours(**calls[1][0], **{CACHE: cache})[0]  # the last layer's very output
        assert states.size(1) == 1
    reference = weakref.ref(cache)
    del cache
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("trained", ["weights", "cache", "nothing"])
def test_a_gradient_through_the_cache_calls_the_children(device, trained):
    stock, ours, calls = two_calls(device)

    def run(model):
        model.requires_grad_(trained == "weights")
        with torch.no_grad():
            cache = cache_of(model(**calls[0][0], use_cache=True))
        leaf = model.layers[0].mlp.up_proj.weight if trained == "weights" else cache.layers[0].keys
        leaf.requires_grad_(trained != "nothing")
        output = model(**calls[1][0], **{CACHE: cache})[0]
        return output if trained == "nothing" else torch.autograd.grad(output.sin().sum(), leaf)

    result, choices = choices_of(ours, lambda: run(ours))
    assert {choice.path for choice in choices} == {"fused" if trained == "nothing" else "composed"}
    assert_close(result, run(stock))


def test_dropout_calls_the_children(device):
    _, ours, calls = two_calls(device, "GPT2", dropout=1.0)
    _, choices = choices_of(ours, lambda: feed(ours.train(), calls))
    assert {choice.reason for choice in choices} == {"it goes on from its cache, with dropout"}


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 2}, {"num_beams": 2}], ids=str)
def test_generate_with_unmerged_lora(device, options):
    peft = pytest.importorskip("peft")
    tokens, found = torch.tensor([[5, 6, 7, 8, 5, 6]], device=device), []
    options = {**options, "max_new_tokens": 5, "output_logits": True, "eos_token_id": None}
    for model in twins("Llama", device, "ForCausalLM"):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config).eval()
        with counted_calls() as counts:
            found.append(model.generate(input_ids=tokens, return_dict_in_generate=True, **options))
    assert counts["finish"] >= len(fused_layers(model))
    assert_close(found[1].logits, found[0].logits)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_materialised_cross_attention_calls_the_children(device):
    stock, ours, calls = two_calls(device, "Bart")
    with tileformer.use_attention("materialised"):
        results, choices = choices_of(ours, lambda: feed(ours, calls))
    assert choices[-1].path == "composed"
    assert_close(results, feed(stock, calls))
