"""What a host sync finds out serves the layers of one call of a model, and no later call."""

import gc
import weakref

import pytest
import torch
from torch import nn

import tileformer
from support.accuracy import stock_training_path
from support.layers import converted, our_layer, padding_mask, stock_layer
from tileformer._dispatch.readback import read_once


class Asker(nn.Module):
    def forward(self, tensor, found):
        found.append(read_once(self, tensor, tensor.clone))


class Model(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, *arguments):
        for layer in self.layers:
            layer(*arguments)


def reads(model, tensor):
    found = []
    model(tensor, found)
    return len({id(finding) for finding in found}), weakref.ref(found[0])


def test_a_finding_is_shared_within_a_call_and_goes_with_it():
    model, tensor = Model(Asker(), Model(Asker(), Asker())), torch.ones(3)
    gc.disable()
    try:
        count, finding = reads(model, tensor)
        assert count == 1 and finding() is None
    finally:
        gc.enable()


def test_an_edit_or_a_loop_within_a_call_reads_again():
    first, second, tensor = Asker(), Asker(), torch.ones(3)
    assert reads(Model(first, second, first, second), tensor)[0] == 2
    first.register_forward_hook(lambda *_: tensor.add_(1).size() and None)
    assert reads(Model(first, second), tensor)[0] == 2


def edit_unseen(tensor, values, way):
    if way == "data":
        tensor.data.copy_(values)
        return
    graph, view = torch.cuda.CUDAGraph(), tensor.data
    with torch.cuda.graph(graph):
        view.copy_(values)
    graph.replay()


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["data", "graph"])
@pytest.mark.parametrize("model", ["layer", "our stack", "stock's stack"])
@pytest.mark.parametrize("first_lengths", [[30, 4, 11], [30, 30, 30]])
def test_a_mask_that_changes_unseen_between_calls(model, way, first_lengths):
    layer = tileformer.convert(our_layer("cuda"), skip_padding=True)
    stacks = {"our stack": tileformer.TransformerEncoder, "stock's stack": nn.TransformerEncoder}
    module = stacks[model](layer, 2) if model in stacks else layer
    padding, later = (padding_mask(n, 30, "cuda") for n in (first_lengths, [2, 30, 19]))
    padding, later = (torch.where(mask, -torch.inf, 0.0) for mask in (padding, later))
    x = module(torch.randn(3, 30, 64, device="cuda"), src_key_padding_mask=padding)
    edit_unseen(padding, later, way)
    assert torch.equal(*(module(x, src_key_padding_mask=mask) for mask in (padding, later)))


@pytest.mark.gpu
def test_an_unseen_edit_between_the_layers_of_one_call_is_not_silent():
    layer = tileformer.convert(our_layer("cuda"), skip_padding=True)
    stack = nn.TransformerEncoder(layer, 2)
    padding = torch.where(padding_mask([30, 4, 11], 30, "cuda"), -torch.inf, 0.0)
    stack.layers[0].register_forward_hook(lambda *_: padding.data[2, :3].fill_(-torch.inf).grad)
    output = stack(torch.randn(3, 30, 64, device="cuda"), src_key_padding_mask=padding)
    assert output[2].isnan().all() and output[:2].isfinite().all()


@torch.no_grad()
def test_offsets_that_change_unseen(device):
    layer, values = our_layer(device), torch.randn(30, 64, device=device)
    offsets = torch.tensor([0, 10, 30], device=device)
    layer(torch.nested.nested_tensor_from_jagged(values, offsets))
    offsets.data[1] = 25
    output = layer(torch.nested.nested_tensor_from_jagged(values, offsets)).values()
    expected = torch.cat([layer(sequence) for sequence in values.split(25)])
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=1e-4)


class Tagger(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.embedding, self.encoder = nn.Embedding(9, 64, device="cuda"), encoder

    def forward(self, tokens):
        padding = tokens == 0
        hidden = self.encoder(self.embedding(tokens), src_key_padding_mask=padding)
        return hidden.masked_fill(padding[..., None], 0.0).sin().sum()


@pytest.mark.gpu
@pytest.mark.parametrize("is_stack", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_mask_that_a_replayed_graph_makes(is_stack, training):
    torch.compiler.reset()
    layer = stock_layer("cuda")
    stock = Tagger(nn.TransformerEncoder(layer, 2) if is_stack else layer)
    ours = tileformer.convert(converted(stock), skip_padding=True)
    compiled = torch.compile(ours, mode="reduce-overhead")
    for _ in range(7):
        padding = padding_mask(torch.randint(1, 31, (3,)).tolist(), 30, "cuda")
        tokens = torch.randint(1, 9, (3, 30), device="cuda").masked_fill(padding, 0)
        ours.zero_grad()
        with torch.set_grad_enabled(training):
            loss = compiled(tokens)
        with stock_training_path():
            torch.testing.assert_close(loss, stock(tokens), atol=1e-3, rtol=1e-4)
        if training:
            loss.backward()
