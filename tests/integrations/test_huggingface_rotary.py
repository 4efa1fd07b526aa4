"""transformers' rotary embeddings, whose tables must have stock's very bits."""

import copy
import functools
import pickle
import types
from unittest import mock

import pytest
import torch

import tileformer
from support.huggingface import LLAMAS, build, inputs_for
from tileformer._conversion.huggingface import rotary

ROPES = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 4.0},  # which scales its tables
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "dynamic": {"factor": 2.0},
    "longrope": {"factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8},
}


@pytest.fixture
def own(device):
    """Counts the tables that ours makes. Off the GPU, it makes them only here."""
    ordinary = rotary.is_ordinary if device == "cuda" else lambda *_: True
    true, made = rotary.RotaryEmbedding._own_tables, []

    def counted(*args):
        tables = true(*args)
        made.extend([tables] if tables else [])
        return tables

    with (
        mock.patch.object(rotary, "is_ordinary", ordinary),
        mock.patch.object(rotary.RotaryEmbedding, "_own_tables", counted),
    ):
        yield made


def twins(device, family="Llama", kind=None):
    options = {}
    if kind is not None:
        rope = {"rope_type": kind, "rope_theta": 1e4, **ROPES[kind]}
        if kind not in ("linear", "dynamic"):
            rope["original_max_position_embeddings"] = 16
        options = {"rope_parameters": rope, "max_position_embeddings": 64}
    stock = build(family, "cpu", **options).rotary_emb.to(device)
    return stock, tileformer.convert(copy.deepcopy(stock))


def call_of(device, dtype=torch.float32):
    x = torch.ones(3, 7, 64, dtype=dtype, device=device)
    return x, torch.randint(200_000, (3, 7), device=device)


def assert_same(stock, ours, *args, **kwargs):
    for a, b in zip(ours(*args, **kwargs), stock(*args, **kwargs), strict=True):
        assert a.dtype is b.dtype and a.requires_grad == b.requires_grad and a.is_contiguous()
        assert torch.equal(a, b)


@pytest.mark.parametrize("family", [*LLAMAS, "ModernBert"])
def test_each_family_has_the_same_bits(device, own, family):
    stock, ours = twins(device, family)
    by_type = isinstance(stock.rope_type, dict)
    layer_types = [(name,) for name in stock.rope_type] if by_type else [()]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for layer_type in layer_types:
            assert_same(stock, ours, *call_of(device, dtype), *layer_type)
    assert len(own) == 3 * len(layer_types)


@pytest.mark.parametrize("kind", ROPES)
def test_each_kind_has_the_same_bits(device, own, kind):
    (stock, ours), (x, positions) = twins(device, kind=kind), call_of(device, torch.bfloat16)
    for each in (positions % 8, positions, positions % 8):
        assert_same(stock, ours, x, position_ids=each)
    assert len(own) == (0 if kind in ("dynamic", "longrope") else 3)


def test_any_layout_of_positions_and_autocast(device, own):
    (stock, ours), (x, positions) = twins(device), call_of(device)
    layouts = positions.T, positions[:, -1:], positions[:1].expand(3, -1), positions[:, :0]
    with torch.autocast(device, torch.bfloat16):
        for each in layouts:
            assert_same(stock, ours, x, each)
    assert len(own) == len(layouts)


def test_it_follows_every_change_of_its_state(device, own):
    modules, call = twins(device), call_of(device)
    changes = [
        lambda module: module.inv_freq.data.mul_(0.5),
        lambda module: setattr(module, "inv_freq", module.inv_freq[::2] / 3),
        lambda module: setattr(module, "attention_scaling", 0.7),
        lambda module: module.bfloat16(),
    ]
    for change in [lambda _: None, *changes]:
        for module in modules:
            change(module)
        assert_same(*modules, *call)
    assert len(own) == 1 + len(changes)


def test_the_unusual_is_left_to_stock(device, own):
    (stock, ours), (x, positions) = twins(device), call_of(device)
    assert_same(stock, ours, x, positions.double() / 3)
    with pytest.raises(TypeError, match="seq_len"):
        ours(x, positions, seq_len=3)
    with mock.patch.object(type(stock), "forward", lambda _, x, position_ids, more=1: (x * more,)):
        assert_same(stock, ours, x, positions)
        assert_same(stock, ours, x, positions, more=2)
    assert_same(stock, torch.compile(twins(device)[1], backend="eager"), x, positions)
    for module in (stock, ours):
        module.inv_freq = torch.nn.Parameter(module.inv_freq)
    assert_same(stock, ours, x, positions)
    assert not own


@pytest.mark.parametrize(
    "change",
    [lambda _, y: y + 1e-6, lambda _, y: y.double(), lambda module, y: y * bool(module.config)],
    ids=["value", "dtype", "state"],
)
def test_the_probe_notices_a_release_that_computes_otherwise(device, own, change, request):
    stock, ours = twins(device)
    true = type(stock).forward

    def forward(self, x, position_ids):
        return tuple(change(self, table) for table in true(self, x, position_ids))

    rotary._disagreement.cache_clear()
    request.addfinalizer(rotary._disagreement.cache_clear)
    with (
        mock.patch.object(type(stock), "forward", forward),
        mock.patch.object(type(ours), "_stock_forward", forward),
    ):
        assert_same(stock, ours, *call_of(device))
    assert not own


def test_it_pickles_and_reverts():
    stock, ours = twins("cpu")
    assert type(ours) is not type(stock) and type(ours).__name__ == type(stock).__name__
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)
    held = ours.forward
    assert b"tileformer" not in pickle.dumps(tileformer.revert(ours))
    assert_same(stock, held, *call_of("cpu"))


@pytest.mark.filterwarnings("error:tileformer.convert")
def test_a_forward_of_its_own_brings_no_warning_and_no_row():
    model = build("Llama", "cpu")
    model.rotary_emb.forward = functools.partial(model.rotary_emb.forward)
    report = tileformer.explain(tileformer.convert(model), **inputs_for("Llama", "cpu"))
    assert report and "rotary_emb" not in [row.name for row in report]


def test_a_class_that_a_function_has_replaced_is_passed_over():
    file = types.SimpleNamespace(Rotary=functools.partial(torch.nn.Identity))
    assert rotary.rotary_class(file, "Rotary", __name__) is None
