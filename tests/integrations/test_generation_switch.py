"""A `HuggingFaceCache` leaves its model as it was."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import tileformer
from support.generation import CACHE, EXACT, assert_same_generation, build, generate, prompts
from tileformer.generation import HuggingFaceCache

each_implementation = pytest.mark.parametrize("name", ["eager", "sdpa", "tileformer"])


def never_used(model, inputs, cache):
    pass


def generating(model, inputs, cache):
    generate(model, inputs, cache)


def past_the_capacity(model, inputs, cache):
    with pytest.raises(RuntimeError, match="capacity"):
        generate(model, inputs, cache, max_new_tokens=9)


def with_a_bad_mask(model, inputs, cache):
    model(**inputs, **{CACHE: cache})
    with pytest.raises(ValueError, match="was padding"):
        model(inputs["input_ids"], **{CACHE: cache})


def with_a_failing_layer(model, inputs, cache):
    hook = model.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        generate(model, inputs, cache)


def by_hand(model, inputs, cache):
    assert cache.get_mask_sizes(3, 0) == (3, 0)
    with pytest.raises(NotImplementedError, match="model's attention"):
        cache.update(torch.ones(1, 2, 3, 64), torch.ones(1, 2, 3, 64), 0)


@each_implementation
@pytest.mark.parametrize(
    "use",
    [never_used, generating, past_the_capacity, with_a_bad_mask, with_a_failing_layer, by_hand],
)
def test_the_model_is_left_as_it_was(device, name, use):
    model, inputs = build(device, attn_implementation=name), prompts(device)
    before, config = model(**inputs).logits, dict(vars(model.config))
    cache = HuggingFaceCache(model, 29)
    use(model, inputs, cache)
    assert vars(model.config) == config
    assert torch.equal(model(**inputs).logits, before)


@each_implementation
def test_the_pickle_of_a_reverted_model_needs_no_tileformer(name):
    model = tileformer.convert(build("cpu", attn_implementation=name))
    cache = HuggingFaceCache(model, 29)
    generate(model, prompts("cpu"), cache)
    assert b"tileformer" not in pickle.dumps(tileformer.revert(model))


@pytest.mark.parametrize("name", ["eager", "sdpa", "tileformer", "flex_attention"])
def test_any_implementation_is_served_even_if_chosen_later(device, name):
    model, inputs = build(device), prompts(device)
    stock, cache = generate(model, inputs), HuggingFaceCache(model, 29, **EXACT)
    model.set_attn_implementation(name)
    assert_same_generation(generate(model, inputs, cache), stock)
    assert model.config._attn_implementation == name


@torch.no_grad()
def test_several_caches_take_turns(device):
    model, tokens = build(device, attn_implementation="eager"), torch.randint(1, 99, (3, 2, 9))
    caches = [*(HuggingFaceCache(model, 9, **EXACT) for _ in range(2)), transformers.DynamicCache()]
    for piece in (slice(5), slice(5, 6), slice(6, 9)):
        for cache, own in zip(caches, tokens.to(device), strict=True):
            ours, whole = model(own[:, piece], **{CACHE: cache}).logits, model(own).logits
            torch.testing.assert_close(ours, whole[:, piece], atol=5e-3, rtol=0)


def before_looking_up_attention(monkeypatch, cache, action):
    """That is while the config has tileformer's name in it."""
    update = cache.update

    def update_and_act(*arguments, **options):
        return action(*update(*arguments, **options))

    monkeypatch.setattr(cache, "update", update_and_act)


@each_implementation
def test_another_thread_is_not_disturbed(name, monkeypatch):
    model, inputs = build("cpu", attn_implementation=name), prompts("cpu")
    stock, cache, results = model(**inputs).logits, HuggingFaceCache(model, 29), []
    alone = model(**inputs, **{CACHE: HuggingFaceCache(model, 29)}).logits

    def others():
        plain = model(**inputs).logits
        cached = model(**inputs, **{CACHE: HuggingFaceCache(model, 29)}).logits
        results.append(torch.equal(plain, stock) and torch.equal(cached, alone))

    def run_them(k, v):
        thread = threading.Thread(target=others)
        thread.start()
        thread.join()
        return k, v

    before_looking_up_attention(monkeypatch, cache, run_them)
    assert torch.equal(model(**inputs, **{CACHE: cache}).logits, alone)
    assert results == [True, True]
    assert model.config._attn_implementation == name


def test_threads_with_a_cache_each():
    model, inputs = build("cpu", attn_implementation="eager"), prompts("cpu")
    caches = [HuggingFaceCache(model, 29, **EXACT) if i % 2 else None for i in range(8)]
    stock = generate(model, inputs)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda cache: generate(model, inputs, cache), caches):
            assert_same_generation(result, stock)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_an_interrupt_during_the_switch_does_no_harm(name, monkeypatch):
    model, inputs = build("cpu", attn_implementation=name), prompts("cpu")
    before, cache = model(**inputs).logits, HuggingFaceCache(model, 29)
    before_looking_up_attention(monkeypatch, cache, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        generate(model, inputs, cache)
    assert torch.equal(model(**inputs).logits, before)
    assert model.config._attn_implementation == name
    assert b"tileformer" not in pickle.dumps(model)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_model_that_changes_keys_after_caching_them_is_caught(layers, monkeypatch):
    model = build("cpu", num_hidden_layers=layers)
    cache = HuggingFaceCache(model, 40)
    before_looking_up_attention(monkeypatch, cache, lambda k, v: (2 * k, v))
    with pytest.raises(RuntimeError, match="bypassed"):
        generate(model, prompts("cpu"), cache)
    assert (model.config._attn_implementation, cache.get_seq_length()) == ("sdpa", 0)


def test_a_model_that_bypasses_the_cache_is_caught(monkeypatch):
    model, own = build("cpu"), transformers.AttentionInterface()
    cache = HuggingFaceCache(model, 40)
    own["tileformer_cache"] = own["sdpa"]
    monkeypatch.setattr(modeling_llama, "ALL_ATTENTION_FUNCTIONS", own)
    with pytest.raises(RuntimeError, match="bypassed"):
        generate(model, prompts("cpu"), cache)
    assert (model.config._attn_implementation, cache.get_seq_length()) == ("sdpa", 0)


def test_checkpointed_layers_get_their_own_mask():
    """They are not given the cache."""
    model, inputs = build("cpu", attn_implementation="eager").train(), prompts("cpu")
    model.gradient_checkpointing_enable()
    ours = model(**inputs, **{CACHE: HuggingFaceCache(model, 29)}).logits
    assert torch.equal(ours, model(**inputs).logits)


def test_a_model_that_the_first_release_left_switched(device):
    model, inputs = build(device), prompts(device)
    stock = generate(model, inputs)
    model.set_attn_implementation("tileformer_cache")
    model = pickle.loads(pickle.dumps(model))
    assert torch.equal(generate(model, inputs).logits[-1], stock.logits[-1])
    assert_same_generation(generate(model, inputs, HuggingFaceCache(model, 29, **EXACT)), stock)
    assert b"tileformer" not in pickle.dumps(tileformer.revert(model))


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_a_compiled_model(name):
    model, inputs = build("cpu", attn_implementation=name), prompts("cpu")
    stock = generate(model, inputs)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="eager")
    assert_same_generation(generate(model, inputs, HuggingFaceCache(model, 29, **EXACT)), stock)
    assert_same_generation(generate(model, inputs), stock)
    assert model.config._attn_implementation == name
