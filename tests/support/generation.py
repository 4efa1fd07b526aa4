"""Small random decoders from transformers, and their prompts."""

import inspect

import torch
import transformers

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
    config = getattr(transformers, f"{family}Config")(**{**sizes, **changes})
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
