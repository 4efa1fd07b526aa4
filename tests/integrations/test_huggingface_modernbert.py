"""Whole ModernBERTs, fused. Off the GPU, the reference stands in for the kernels."""

import copy
from unittest import mock

import pytest
import torch

from support.huggingface import WINDOW, fusing, inputs_for
from support.whole_models import (
    assert_close,
    check,
    check_saving,
    choices_of,
    fused,
    gradients_without_and_with_checkpointing,
    kernel_calls,
    noting_backend,
    run,
    twins,
)
from tileformer import _C
from tileformer._blocks.call import Layers
from tileformer._blocks.description import attentions, from_text
from tileformer._conversion.huggingface import attention, lazy_mask, mask_structure
from tileformer._runtime.tracing import untraced

FAMILY = "ModernBert"
NO_WINDOW, LOCAL = (-1, -1), (WINDOW // 2, WINDOW // 2)


@pytest.fixture(autouse=True)
def _fusing(device):
    with fusing(device, packs=True):
        yield


def padded(device, where="right"):
    """Some of the padding is further than a window from any real token."""
    inputs = inputs_for(FAMILY, device)
    if where == "nowhere":
        del inputs["attention_mask"]
    elif where != "right":
        inputs["attention_mask"] = inputs["attention_mask"].flip(1)
    if where == "holes":
        inputs["attention_mask"][0, 4:6] = inputs["attention_mask"][0, 10] = 0
    return inputs


def window_of(text):
    return attentions(from_text(text))[0].window


@pytest.mark.parametrize(
    ("where", "lean"),
    [("nowhere", False), ("right", False), ("right", True), ("left", True), ("holes", True)],
)
@pytest.mark.filterwarnings("error:tileformer")
def test_results_and_gradients(device, where, lean):
    check(*twins(FAMILY, device, lean=lean), padded(device, where))


def test_biases(device):
    biases = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias"), True)
    check(*twins(FAMILY, device, **biases), padded(device))


@pytest.mark.parametrize("former", ["sdpa", "eager"])
@pytest.mark.parametrize("lean", [False, True])
def test_windows_and_padding_reach_the_kernels_apart(device, former, lean, monkeypatch):
    for file in (attention, lazy_mask):
        monkeypatch.setattr(file, "as_dense", lambda _: pytest.fail("the mask was built"))
    lengths = (17, 15, 16) if former == "eager" and not lean else (17, 5, 11)
    ours = twins(FAMILY, device, lean=lean, attn_implementation=former)[1]
    with kernel_calls() as calls:
        ours(**inputs_for(FAMILY, device, lengths))
    assert [window_of(call[0].descriptions[0]) for call in calls] == [NO_WINDOW, LOCAL, LOCAL]
    for layers, tokens, _ in calls:
        assert layers.masks.general is None and not layers.masks.causal
        assert tokens.shape[:2] == ((1, sum(lengths)) if lean else (3, 17))


@pytest.mark.parametrize("former", ["sdpa", "eager"])
@pytest.mark.parametrize("dense", [False, True])
def test_padding_that_sees_no_key_is_stocks(device, former, dense, monkeypatch):
    if dense:  # as in a graph
        monkeypatch.setattr(mask_structure, "_recall_or_evaluate", lambda _: None)
    (stock, ours), inputs = twins(FAMILY, device, attn_implementation=former), padded(device)
    assert_close(fused(ours, lambda: ours(**inputs)[0]), stock(**inputs)[0])


@pytest.mark.parametrize("local_attention", [WINDOW, 128])
def test_each_kind_of_layer_plans_its_packing_once(device, local_attention):
    options = {"layer_types": ["full_attention", "sliding_attention"] * 2, "num_hidden_layers": 4}
    ours = twins(FAMILY, device, lean=True, local_attention=local_attention, **options)[1]
    with mock.patch.object(_C, "plan_packing", wraps=_C.plan_packing) as plan_packing:
        ours(**padded(device))
    assert plan_packing.call_count == 2


@pytest.mark.parametrize("where", ["nowhere", "right"])
def test_a_later_call_reads_nothing_back(device, where):
    ours, inputs = twins(FAMILY, device)[1], padded(device, where)
    ours(**inputs)
    shorter = {name: x[:, :12] for name, x in inputs.items()}
    reads = dict.fromkeys(("cpu", "tolist", "item", "__bool__"), mock.Mock(side_effect=SystemError))
    with mock.patch.multiple(torch.Tensor, **reads), kernel_calls() as calls:
        ours(**shorter)
    assert window_of(calls[1][0].descriptions[0]) == LOCAL


@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("ForMaskedLM", {}),
        ("ForSequenceClassification", {}),
        ("ForSequenceClassification", {"classifier_pooling": "mean"}),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:tileformer is computing the padding")
def test_heads_with_skip_padding(device, task, options):
    stock, ours = twins(FAMILY, device, task, lean=True, **options)
    for where in ("right", "left"):
        inputs = padded(device, where)
        real = inputs["attention_mask"].bool() if task == "ForMaskedLM" else ...
        found = fused(ours, lambda inputs=inputs: ours(**inputs).logits)
        assert_close(found[real], stock(**inputs).logits[real])


def test_lora(device):
    peft, models = pytest.importorskip("peft"), []
    for model in twins(FAMILY, device, lean=True):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
        models.append(peft.inject_adapter_in_model(config, model))
    check(*models, padded(device))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    ours = twins(FAMILY, device, lean=True, dropout=0.1 * (device == "cuda"))[1]
    inputs = padded(device)
    assert_close(*gradients_without_and_with_checkpointing(ours, inputs, reentrant))


def test_hidden_states_and_attentions(device, lenient):
    (stock, ours), inputs = twins(FAMILY, device, attn_implementation="eager"), padded(device)
    found = ours(**inputs, output_attentions=True).attentions
    assert_close(found, stock(**inputs, output_attentions=True).attentions)
    found = fused(ours, lambda: ours(**inputs, output_hidden_states=True).hidden_states)
    assert_close(found, stock(**inputs, output_hidden_states=True).hidden_states)


def test_a_patched_rotation_is_called(device):
    (stock, ours), inputs = twins(FAMILY, device), padded(device)
    with mock.patch(f"{type(stock).__module__}.rotate_half", torch.neg):
        found, choices = choices_of(ours, lambda: ours(**inputs)[0])
        assert_close(found, stock(**inputs)[0])
    assert {choice.reason for choice in choices} == {"rotate_half is patched"}


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("whole", [False, True])
def test_a_graph_holds_the_fused_call(device, whole):
    """Without a GPU, this only traces what leads up to the operator."""
    torch.compiler.reset()
    ours, windows = twins(FAMILY, device, num_hidden_layers=2)[1], []

    @untraced
    def note(text):
        windows.append(window_of(text))

    def results(layers, tokens, sequences, returns_keys):
        note(layers.descriptions[0])
        return [tokens + layers.rotation.cos[..., :1]]

    for module in [ours] if whole else ours.layers:
        module.compile(backend="eager", fullgraph=True, dynamic=True)
    with mock.patch.object(Layers, "results", results):
        ours(**padded(device))
    assert windows == [NO_WINDOW, NO_WINDOW if whole else LOCAL]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_compiles(device):
    torch.compiler.reset()
    ours, inputs, graphs = twins(FAMILY, device, num_hidden_layers=2)[1], padded(device), []
    compiled = copy.deepcopy(ours)
    compiled.compile(backend=noting_backend(graphs), fullgraph=True)
    assert_close(run(compiled, inputs), run(ours, inputs))
    assert "tileformer.layer" in graphs[0]


@pytest.mark.parametrize("device", ["cpu"])
def test_saving_pickling_and_reverting(device, tmp_path):
    check_saving(*twins(FAMILY, device, "ForMaskedLM", lean=True), tmp_path)
