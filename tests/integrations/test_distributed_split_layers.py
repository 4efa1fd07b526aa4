"""Every family's feed-forward block, fused alone as under `context_parallel`, in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from support.huggingface import FAMILIES, LLAMAS, MORE_FAMILIES, build, fused_layers, inputs_for
from support.layers import randomised, run_module
from support.stand_in import reference_for_kernels
from support.whole_models import assert_close, kernel_calls, run
from tileformer._blocks.description import attentions, from_text

UNSPLIT = "MPNet", "T5", "Qwen3Moe", "Mixtral"


@pytest.fixture(autouse=True)
def _as_under_context_parallel(monkeypatch):
    """That is known by the module in which its attention was written."""
    names = {"__name__": "torch.distributed", "sdpa": F.scaled_dot_product_attention}
    attention = eval("lambda *args, **kwargs: sdpa(*args, **kwargs)", names)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention)
    with reference_for_kernels():
        yield


def count_feed_forward_blocks(calls):
    descriptions = [from_text(text) for layers, *_ in calls for text in layers.descriptions]
    assert not any(attentions(description) for description in descriptions)
    return len(descriptions)


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES, *LLAMAS, "ModernBert", "T5"])
def test_families(family):
    stock, inputs = build(family, "cpu"), inputs_for(family, "cpu")
    ours = tileformer.convert(copy.deepcopy(stock))
    with kernel_calls() as calls:
        results = run(ours, inputs)
    assert_close(results, run(stock, inputs))
    layers = 0 if family in UNSPLIT else len(fused_layers(ours))
    assert count_feed_forward_blocks(calls) == layers


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("cls", [nn.TransformerEncoderLayer, nn.TransformerDecoderLayer])
def test_torch_nn(cls, norm_first, batch_first, training):
    stock = randomised(cls(32, 4, 48, 0.0, batch_first=batch_first, norm_first=norm_first))
    ours = tileformer.convert(copy.deepcopy(stock.train(training)))
    inputs = torch.randn(1 + (cls is nn.TransformerDecoderLayer), 3, 5, 32).unbind()
    with kernel_calls() as calls:
        results = run_module(ours, *inputs)
    assert_close(results, run_module(stock, *inputs))
    assert count_feed_forward_blocks(calls) == 1
