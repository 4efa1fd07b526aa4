"""A forward that checkpointing runs again has the first one's dropout masks."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import tileformer
from support.layers import our_layer, padding_mask
from support.subjects import SUBJECTS, tokens, twins
from tileformer._dispatch.controls import changed

each_form = pytest.mark.parametrize("reentrant", [False, True])


def step(module, function, x, around_forward=contextlib.nullcontext):
    torch.manual_seed(1)
    module.zero_grad()
    x = x.detach().requires_grad_()
    with around_forward():
        output = function(x)
    output.sin().sum().backward()
    return output.detach(), x.grad, *(parameter.grad for parameter in module.parameters())


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


class LearnedMasks(nn.Module):
    """Inside a reentrant checkpoint's first run, nothing that this computes needs a gradient."""

    def __init__(self, device, form):
        super().__init__()
        self.layer = tileformer.convert(our_layer(device, dropout=0.3), skip_padding=True)
        self.bias, self.form = nn.Parameter(torch.randn(40, 40, device=device)), form

    def forward(self, x):
        hidden = padding_mask([40, 9, 0, 23], 40, x.device).roll(3, 1)
        padding = torch.where(hidden, -torch.inf, 0.0)
        if self.form == "padding of zeros":
            return self.layer(x, None, padding + (self.bias - self.bias.detach())[:4])
        if self.form == "false hint":
            return self.layer(x, 2 * self.bias, is_causal=True) + self.bias[0, 0]
        return self.layer(x, self.bias if self.form == "parameter" else 2 * self.bias, padding)


@each_form
@pytest.mark.parametrize("form", ["parameter", "computed", "padding of zeros", "false hint"])
def test_masks_that_need_a_gradient(device, form, reentrant):
    model, x = LearnedMasks(device, form), torch.randn(4, 40, 64, device=device)
    if device == "cpu" and form != "false hint":
        pytest.skip("PyTorch's own attention changes its kernel")
    checkpointed = functools.partial(checkpoint, model, use_reentrant=reentrant)
    assert_close(step(model, checkpointed, x), step(model, model, x))


POLICIES = {
    "seeded": lambda operator: torch.Tag.nondeterministic_seeded in operator.tags,
    "products": lambda operator: "mm" in operator.__name__ or operator.namespace == "tileformer",
    "all": lambda operator: not (operator._schema.is_mutable or "empty" in operator.__name__),
    "none": lambda operator: False,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("policy", POLICIES)
def test_selective_checkpointing(name, policy):
    ours, x, seen = twins(name, "cuda", dropout=0.3)[1], tokens("cuda"), set()

    def checkpointed(x):
        def decide(_, operator, *args, **kwargs):
            seen.add(operator.namespace)
            return POLICIES[policy](operator)

        contexts = functools.partial(create_selective_checkpoint_contexts, decide, True)
        return checkpoint(ours, x, use_reentrant=False, context_fn=contexts)

    # Under a mode, skip_padding computes the padding, and so has the masks of a layer without it.
    plain = ours
    if name in ("skip_padding", "packed decoder"):
        plain = tileformer.convert(tileformer.revert(copy.deepcopy(ours)))
    assert_close(step(ours, checkpointed, x), step(plain, plain, x))
    assert "tileformer" in seen


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


@contextlib.contextmanager
def watching():
    with changed("strict", False), Watching():
        yield


def hook_on(layer):
    return layer.linear1.register_forward_hook(lambda *_: None)


@pytest.mark.gpu
@each_form
def test_a_hook_that_lasts_for_the_forward_alone(reentrant):
    layer, x = our_layer("cuda", dropout=0.3), torch.randn(4, 40, 64, device="cuda")
    checkpointed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    ours, expected = (step(layer, f, x, lambda: hook_on(layer)) for f in (checkpointed, layer))
    assert_close(ours, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:tileformer is using stock")
def test_a_mode_that_lasts_for_the_forward_alone():
    layer, x = our_layer("cuda", dropout=0.3), torch.randn(4, 40, 64, device="cuda")
    checkpointed = functools.partial(checkpoint, layer, use_reentrant=True)
    assert_close(*(step(layer, f, x, watching) for f in (checkpointed, layer)))


@pytest.mark.gpu
def test_a_hook_that_comes_after_the_forward_is_an_error():
    layer = our_layer("cuda", dropout=0.3)
    x = torch.randn(4, 40, 64, device="cuda", requires_grad=True)
    output = checkpoint(layer, x, use_reentrant=True)
    with hook_on(layer), pytest.raises(RuntimeError, match="'fused' and is now 'composed'"):
        output.sum().backward()
