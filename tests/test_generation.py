"""Hugging Face's `generate` on a `HuggingFaceCache`, with small random models."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
import transformers

from tileformer.generation import HuggingFaceCache

SIZES = {
    "vocab_size": 99,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXACT = {"bits": 16, "dtype": torch.float16}
ARGUMENTS = inspect.signature(transformers.LlamaForCausalLM.forward).parameters
CACHE = "cache" if "cache" in ARGUMENTS else "past_key_values"  # renamed within transformers 5


def build(device, family="Llama", **changes):
    sizes = {**SIZES, "num_attention_heads": 8} if family in ("Llama", "Gemma2") else SIZES
    config = getattr(transformers, f"{family}Config")(**sizes, **changes)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def prompts(device, padding=(0, 7, 22)):
    mask = (torch.arange(24) >= torch.tensor(padding)[:, None]).long()
    tokens = torch.randint(1, 99, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def generate(model, inputs, cache=None, **options):
    options = {"max_new_tokens": 6, "output_logits": True, CACHE: cache, **options}
    return model.generate(**inputs, return_dict_in_generate=True, **options)


def assert_same_generation(ours, stock):
    assert torch.equal(ours.sequences, stock.sequences)
    torch.testing.assert_close(ours.logits, stock.logits, atol=5e-3, rtol=0)


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Mistral"])
@pytest.mark.parametrize("padding", [(0, 0), (0, 7, 22)])
def test_equals_stock_with_a_16_bit_cache(device, family, padding):
    model, inputs = build(device, family), prompts(device, padding)
    stock = generate(model, inputs)
    assert_same_generation(generate(model, inputs, HuggingFaceCache(model, 29, **EXACT)), stock)
    assert torch.equal(generate(model, inputs).logits[-1], stock.logits[-1])


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ((0, 7), {"num_beams": 3}),
        ((0, 7), {"prefill_chunk_size": 10}),
        ((0,), {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["beams", "chunked prompt", "drafts"],
)
def test_other_ways_to_generate(device, padding, options):
    model, inputs = build(device), prompts(device, padding)
    inputs["input_ids"][0, -8:] = inputs["input_ids"][0, :8]  # something to look up
    stock = generate(model, inputs, **options)
    ours = generate(model, inputs, HuggingFaceCache(model, 40, **EXACT), **options)
    assert_same_generation(ours, stock)


def test_a_second_turn_on_a_copy_of_the_cache(device):
    model, inputs, more = build(device), prompts(device), prompts(device, (5, 0, 12))
    cache = HuggingFaceCache(model, 60, **EXACT)
    first = generate(model, inputs, cache).sequences
    masks = inputs["attention_mask"], torch.ones_like(first[:, 24:]), more["attention_mask"]
    turn = {
        "input_ids": torch.cat([first, more["input_ids"]], 1),
        "attention_mask": torch.cat(masks, 1),
    }
    assert_same_generation(generate(model, turn, copy.deepcopy(cache)), generate(model, turn))
    cache.reset()
    assert torch.equal(generate(model, inputs, cache).sequences, first)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_int4_default_stays_close(device, dtype):
    model, inputs = build(device).to(dtype), prompts(device)
    cache = HuggingFaceCache(model, 29)
    ours = generate(model, inputs, cache)
    assert cache.layers[0].cache.lengths.tolist() == [29, 22, 7]
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(ours.sequences[:, 24:])], 1)
    whole = model(ours.sequences, mask, position_ids=mask.cumsum(1) - 1).logits[:, 23:-1].float()
    assert 0.01 < (torch.stack(ours.logits, 1) - whole).norm() / whole.norm() < 0.2


@pytest.mark.parametrize(
    ("family", "changes", "capacity", "cause"),
    [
        ("Llama", {}, 26, "capacity of 26"),
        ("Mistral", {"sliding_window": 26}, 40, "sliding window of 26"),
        ("Gemma2", {}, 40, "softcap"),
    ],
)
def test_what_it_cannot_serve_is_refused(family, changes, capacity, cause):
    model = build("cpu", family, **changes)
    with pytest.raises((RuntimeError, ValueError), match=cause):
        generate(model, prompts("cpu"), HuggingFaceCache(model, capacity))


def test_a_mask_of_the_users_own_is_refused():
    model, mask = build("cpu"), torch.ones(1, 1, 5, 5, dtype=torch.bool)
    with pytest.raises(ValueError, match="no mask but causality"):
        model(torch.ones(1, 5).long(), mask, **{CACHE: HuggingFaceCache(model, 9)})


def test_a_model_that_bypasses_the_cache_is_caught():
    model = build("cpu")
    cache = HuggingFaceCache(model, 40)
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="bypassed"):
        generate(model, prompts("cpu"), cache)


def test_importing_the_package_leaves_transformers_out():
    check = "import sys, tileformer; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
