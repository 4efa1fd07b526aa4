"""Windows, documents, caps and sinks under `attn_implementation="tileformer"`."""

import functools

import pytest
import torch
from torch import nn

from support.families import tiny_model, twin
from support.huggingface import transformers
from tileformer._conversion.huggingface import attention, lazy_mask, mask_structure

masking = transformers.masking_utils
assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)
LENGTH = 23


def documents(device):
    owners = torch.tensor([[0] * 9 + [1] * 1 + [2] * 13, [0] * LENGTH], device=device)
    return masking.packed_sequence_mask_function(owners)


def functions(device):
    """By name: a mask function, and the left, right and offsets that it amounts to."""
    causal, window = masking.causal_mask_function, masking.sliding_window_causal_mask_function
    chunks = masking.chunked_causal_mask_function(10, torch.zeros(2, dtype=int, device=device))
    starts = [0, 9, 10, 23, 46]
    return {
        "causal": (causal, (-1, 0, None)),
        "window": (window(5), (4, 0, None)),
        "long window": (window(LENGTH), (-1, 0, None)),
        "both sides": (masking.sliding_window_bidirectional_mask_function(3), (3, 3, None)),
        "documents": (masking.and_masks(causal, documents(device)), (-1, 0, starts)),
        "both": (masking.and_masks(window(5), documents(device)), (4, 0, starts)),
        "blocks": (documents(device), (-1, -1, starts)),
        "chunks": (chunks, (-1, 0, [0, 10, 20, 23, 33, 43, 46])),
        "first key": (masking.or_masks(window(5), lambda b, h, q, k: k == 0), None),
        "one hole": (masking.and_masks(causal, lambda b, h, q, k: (q != 20) | (k != 7)), None),
        "one short row": (masking.and_masks(causal, lambda b, h, q, k: (q != 20) | (k > 0)), None),
        "prefix": (masking.or_masks(causal, lambda b, h, q, k: k < 6), None),
        "strict": (lambda b, h, q, k: k < q, None),
    }


def arguments_for(function, device, padding=None):
    sizes = {"batch_size": 2, "q_length": LENGTH, "kv_length": LENGTH, "device": device}
    return sizes | {
        "mask_function": function,
        "attention_mask": padding,
        "allow_is_causal_skip": False,
    }


def left_and_right_padding(device):
    position = torch.arange(LENGTH, device=device)
    return torch.stack([position >= 7, position < 11])


@pytest.mark.parametrize("name", functions("cpu"))
@pytest.mark.parametrize("rows_at_once", [4, LENGTH])
def test_a_structure_is_found_only_if_it_is_the_mask(device, name, rows_at_once, monkeypatch):
    monkeypatch.setattr(mask_structure, "_SCORES_AT_ONCE", 2 * LENGTH * rows_at_once)
    function, expected = functions(device)[name]
    found = mask_structure.find_structure(arguments_for(function, device))
    assert expected == (found and (*found[:2], found.documents and found.documents[0].tolist()))
    for padding in (None, left_and_right_padding(device)):
        arguments = arguments_for(function, device, padding)
        dense, found = masking.sdpa_mask(**arguments), mask_structure.find_structure(arguments)
        if found is not None:
            assert torch.equal(found.dense(dense.shape, device).expand_as(dense), dense)
            sees_any = dense.any(3, keepdim=True)
            assert (
                sees_any.all() if found.sees_any is None else torch.equal(found.sees_any, sees_any)
            )


@pytest.mark.parametrize("name", functions("cpu"))
@pytest.mark.parametrize("padded", [False, True])
def test_attention_by_structure_is_attention_by_mask(device, name, padded):
    padding = left_and_right_padding(device) if padded else None
    arguments = arguments_for(functions(device)[name][0], device, padding)
    dense, found = masking.sdpa_mask(**arguments), mask_structure.find_structure(arguments)
    lazy = (
        attention.create_mask(**arguments)
        if found is None
        else lazy_mask.lazy_mask(found, dense.shape, device)
    )
    heads = [torch.randn(2, h, LENGTH, 8, device=device, requires_grad=True) for h in (4, 2, 2)]
    results = (attention.attend(nn.Module(), *heads, mask)[0] for mask in (lazy, dense))
    assert_close(*[(y, torch.autograd.grad(y.square().sum(), heads)) for y in results])
    assert found is None or lazy._dense is None


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("form", ["whole", "padded", "documents"])
def test_models_train_as_under_eager(device, family, form, monkeypatch):
    eager = tiny_model("causal", family, {"sliding_window": 6}).to(device)
    for module in eager.modules():
        if hasattr(module, "attn_logit_softcapping"):
            eager.tiny_config.attn_logit_softcapping = module.attn_logit_softcapping = 0.5
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    real = left_and_right_padding(device) if form == "padded" else torch.ones_like(tokens).bool()
    inputs = {"attention_mask": real.long()}
    if form == "documents":
        inputs = {"position_ids": torch.arange(2 * LENGTH, device=device).view(2, -1) % 10}
    if device == "cuda":
        monkeypatch.setattr(attention, "as_dense", lambda mask: pytest.fail("the mask was built"))
    results = []
    for model in (twin(eager), eager):
        logits = model(tokens, **inputs, use_cache=False).logits[real]
        logits.logsumexp(-1).mean().backward()
        results.append((logits, {name: p.grad for name, p in model.named_parameters()}))
    assert_close(*results)


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_their_attention_weights(device, family, lenient):
    eager = tiny_model("causal", family).to(device)
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    with torch.no_grad():
        outputs = [model(tokens, output_attentions=True) for model in (twin(eager), eager)]
    assert_close(*[(output.logits, output.attentions) for output in outputs])
