"""The causal mask that transformers gets from us is right for any reader, and free otherwise."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.families import tiny_model, twin
from support.huggingface import build, transformers
from tileformer import convert
from tileformer._conversion.huggingface import attention, lazy_mask
from tileformer._conversion.huggingface.mask_structure import CAUSAL
from tileformer._dispatch import sdpa

LENGTH = 6


def new_mask(device, queries=LENGTH, keys=LENGTH, **arguments):
    sizes = {"batch_size": 2, "q_length": queries, "kv_length": keys}
    return attention.create_mask(**sizes, **arguments, device=device)


def triangle(device):
    return torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).tril()


def attend(x, mask):
    return attention.attend(nn.Module(), x[:, :, -mask.size(2) :], x, x, mask)[0]


def reference(x, mask):
    return F.scaled_dot_product_attention(x[:, :, -mask.size(2) :], x, x, mask).transpose(1, 2)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def never_built(monkeypatch):
    """Fails the test if a mask is built, or reaches the attention."""
    unwatched = sdpa.attend

    def without_a_mask(query, key, value, mask, *args, **kwargs):
        assert mask is None
        return unwatched(query, key, value, mask, *args, **kwargs)

    def refuse(mask):
        raise AssertionError("the mask was built")

    monkeypatch.setattr(sdpa, "attend", without_a_mask)
    monkeypatch.setattr(lazy_mask, "as_dense", refuse)


@pytest.mark.parametrize(
    ("queries", "keys", "offset"), [(6, 6, 0), (1, 6, 5), (3, 6, 0), (3, 6, 3)]
)
def test_it_holds_what_transformers_would_build(device, queries, keys, offset):
    expected = transformers.masking_utils.sdpa_mask(
        2, queries, keys, q_offset=offset, allow_is_causal_skip=False, device=device
    )
    assert torch.equal(new_mask(device, queries, keys, q_offset=offset), expected)


def write_to_it(mask):
    mask[0, :, 1] = True
    return mask


def write_to_a_view(mask):
    mask[..., :3].fill_(True)
    return mask


def write_to_an_alias(mask):
    mask.detach().logical_or_(mask.mT.clone())
    return mask


def write_to_a_copy(mask):
    mask.to(mask.device, copy=True).fill_(True)
    return mask


EDITS = {
    "none": lambda mask: mask,
    "the last rows": lambda mask: mask[:, :, -2:],
    "additive": lambda mask: torch.where(condition=mask, input=torch.zeros(()), other=-1e9),
    "cast": lambda mask: mask.to(torch.float32),
    "in a list": lambda mask: torch.cat([mask[:1], ~mask | mask])[:2],
    "transposed": lambda mask: mask.mT,
    **{f.__name__: f for f in (write_to_it, write_to_a_view, write_to_an_alias, write_to_a_copy)},
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", ["eager", "inference", "compiled"])
def test_a_model_may_read_or_change_it(device, edit, mode):
    def run(x):
        shape = (2, 1, LENGTH, LENGTH)
        return attend(x, EDITS[edit](lazy_mask.lazy_mask(CAUSAL, shape, x.device)))

    torch.compiler.reset()
    run = torch.compile(run, backend="aot_eager", fullgraph=True) if mode == "compiled" else run
    x = torch.randn(2, 2, LENGTH, 8, device=device)
    with torch.inference_mode(mode == "inference"):
        assert_close(run(x), reference(x, EDITS[edit](triangle(device))))


def test_copies_hold_its_values():
    for duplicate in (torch.clone, copy.deepcopy, lambda mask: pickle.loads(pickle.dumps(mask))):
        assert duplicate(new_mask("cpu")).tolist() == triangle("cpu").tolist()


def test_what_bypasses_its_class_gets_its_values_or_an_error(device):
    assert torch.equal(torch.as_tensor(new_mask(device), dtype=torch.int), triangle(device).int())
    with pytest.raises(RuntimeError, match="has not built this long mask"):
        torch.as_tensor(new_mask(device, 4096, 4096), dtype=torch.int)


def test_checkpointing_may_save_it_on_the_cpu(device):
    model = twin(tiny_model("causal", "gpt2")).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    with torch.autograd.graph.save_on_cpu():
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_converted_layer_does_not_take_it_for_padding(device):
    stock, x = build("Bert", device), torch.randn(2, LENGTH, 64, device=device)
    ours = convert(copy.deepcopy(stock), skip_padding=True)
    assert_close(ours.encoder(x, new_mask(device))[0], stock.encoder(x, triangle(device))[0])


def test_it_is_small_and_moves_unbuilt(device, never_built):
    mask = new_mask("cpu", 8192, 8192).to(device, non_blocking=True).detach().contiguous()
    assert mask.shape == (2, 1, 8192, 8192) and mask.device.type == device
    assert mask.untyped_storage().nbytes() <= 2 * 8192


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # GPT-2 hands it to its layers by position
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_plain_training_never_builds_it(device, family, reentrant, never_built):
    model = twin(tiny_model("causal", family)).to(device).train()
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    for mask in (None, torch.ones_like(tokens)):
        model(tokens, attention_mask=mask, labels=tokens).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_plain_generation_never_builds_it(device, never_built):
    eager = tiny_model("causal", "llama").to(device)
    tokens = torch.randint(3, 50, (2, LENGTH), device=device)
    results = [m.generate(tokens, max_new_tokens=4, do_sample=False) for m in (twin(eager), eager)]
    assert torch.equal(*results)


def test_a_later_read_does_not_change_a_checkpointed_layer(device):
    x, mask = torch.randn(2, 2, LENGTH, 8, device=device, requires_grad=True), new_mask(device)
    output = torch.utils.checkpoint.checkpoint(attend, x, mask, use_reentrant=False)
    assert torch.equal(mask, triangle(device))
    expected = reference(x, triangle(device))
    assert_close(*[torch.autograd.grad(y.square().sum(), x) for y in (output, expected)])


@pytest.mark.parametrize("case", ["unpadded", "padded", "left out"])
def test_a_whole_model_compiles(device, case, request, monkeypatch):
    if case == "left out":  # whether "sdpa" does so in a graph depends on both libraries' releases
        monkeypatch.setattr(transformers.masking_utils, "_ignore_causal_mask_sdpa", lambda *_: True)
        request.getfixturevalue("never_built")
    torch.compiler.reset()
    eager = tiny_model("causal", "llama", {"num_hidden_layers": 1}).to(device)
    compiled = torch.compile(twin(eager), backend="aot_eager", fullgraph=True)
    for length in (LENGTH, LENGTH + 3):
        tokens = torch.randint(3, 50, (2, length), device=device)
        mask = F.pad(torch.ones_like(tokens[:, 2:]), (2, 0)) if case == "padded" else None
        assert_close(compiled(tokens, mask).logits, eager(tokens, mask).logits)


def test_it_enters_a_compiled_layer_unbuilt(device, never_built):
    torch.compiler.reset()
    eager = tiny_model("causal", "llama", {"num_hidden_layers": 1}).to(device)
    ours = twin(eager)
    ours.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    for length in (LENGTH, LENGTH + 3, LENGTH + 5):
        tokens = torch.randint(3, 50, (2, length), device=device)
        assert_close(*[model(tokens, use_cache=False).logits for model in (ours, eager)])


def test_a_model_runs_on_fake_tensors():
    model = twin(tiny_model("causal", "llama"))
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        logits = model(torch.zeros(2, LENGTH, dtype=torch.long)).logits
    assert logits.shape == (2, LENGTH, model.config.vocab_size)


def test_a_model_exports(device):
    eager = tiny_model("causal", "llama", {"num_hidden_layers": 1}).to(device)
    example, tokens = (torch.randint(3, 50, (2, n), device=device) for n in (LENGTH, LENGTH + 3))
    shapes = {"input_ids": {1: torch.export.Dim.DYNAMIC}, "use_cache": None}
    program = torch.export.export(
        twin(eager), (example,), {"use_cache": False}, dynamic_shapes=shapes
    )
    assert_close(program.module()(tokens, use_cache=False).logits, eager(tokens).logits)
