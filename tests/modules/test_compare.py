"""`compare`: what it reports, and that it leaves no trace."""

import collections
import contextlib
import copy
import dataclasses
import math
import random
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import tileformer
from support.accuracy import assert_identical
from support.layers import padding_mask, stock_layer
from support.profiling import kernels_of
from tileformer._diagnostics.compare import cost, sides
from tileformer._dispatch import paths

CLOSE = 1e-4  # in float32


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(cost, "_BUDGET_SECONDS", 0.0)
    monkeypatch.setattr(cost, "_MOST_STEPS_A_TURN", 2)


class Model(nn.Module):
    """A stack, further children, and `function(model, ...)` for a forward."""

    def __init__(self, device, function=None, *, options=None, **children):
        super().__init__()
        layer = stock_layer(device, **options or {})
        self.stack = nn.TransformerEncoder(
            layer, 2, enable_nested_tensor=layer.self_attn.batch_first
        )
        self.function = function or (lambda model, *args, **kwargs: model.stack(*args, **kwargs))
        for name, child in children.items():
            setattr(self, name, child.to(device))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def tokens(device, **options):
    return torch.randn(3, 9, 64, device=device, **options)


def text(result):
    return " ".join(str(result).split())


def assert_close(result, bound=CLOSE):
    assert result.output_difference < bound, result
    assert result.gradient_difference < bound, result


def state_of(model):
    """What must stay: objects by their identity, and tensors by value."""
    objects = [
        (type(module), name, id(value), len(value) if isinstance(value, dict | list) else 0)
        for module in model.modules()
        for name, value in vars(module).items()
    ]
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    tensors |= {f"{n}.grad": p.grad for n, p in model.named_parameters() if p.grad is not None}
    objects += [(name, id(t), t.data_ptr(), t._version) for name, t in tensors.items()]
    objects += [random.getstate(), torch.backends.mha.get_fastpath_enabled(), paths._obstacle]
    objects += [tileformer.TransformerEncoderLayer.forward, copy.copy(paths.settings)]
    tensors["generator"] = torch.get_rng_state()
    if torch.cuda.is_available():
        tensors["CUDA generator"] = torch.cuda.get_rng_state()
    return objects, {name: tensor.detach().clone() for name, tensor in tensors.items()}


@contextlib.contextmanager
def unchanged(model):
    objects, tensors = state_of(model)
    yield
    assert state_of(model)[0] == objects
    assert_identical(state_of(model)[1], tensors)


def compared(model, *args, **kwargs):
    with unchanged(model):
        return tileformer.compare(model, *args, **kwargs)


@pytest.fixture
def plant(monkeypatch):
    """Passes the output of tileformer's layers through a function."""

    def plant(fault):
        forward = tileformer.TransformerEncoderLayer.forward
        monkeypatch.setattr(
            tileformer.TransformerEncoderLayer, "forward", lambda *a, **k: fault(forward(*a, **k))
        )

    return plant


class Subclass(tileformer.TransformerEncoderLayer):
    def forward(self, x, padding=None):
        return super().forward(x, src_key_padding_mask=padding) + 1


def subclass(device, **options):
    return Subclass(64, 4, 96, activation="gelu", batch_first=True, device=device, **options)


FORMS = {
    "stock": Model,
    "converted": lambda device: tileformer.convert(Model(device), save_memory=True),
    "subclass": subclass,
}
each_form = pytest.mark.parametrize("form", FORMS)


@each_form
def test_the_sides_agree_and_the_table_says_what_ran(device, form):
    result = compared(FORMS[form](device), tokens(device))
    assert_close(result)
    assert min(result.seconds) > 0 and "forward and backward, ms" in text(result)
    if device == "cuda":
        assert result.output_difference > 0 and min(result.peak_bytes) > 0
        assert "fused" in text(result) and "peak memory" in text(result)
    else:
        assert result.peak_bytes is None
        assert "Both sides ran on stock operators, because the input is on cpu" in text(result)
    public = {name for name in dir(result) if not name.startswith("_")}
    assert public == {"output_difference", "gradient_difference", "seconds", "peak_bytes"}


@each_form
def test_a_wrong_output_shows(device, form, plant):
    one_element = torch.zeros(3, 9, 64, device=device)
    one_element[1, 2, 3] = 0.5
    plant(lambda y: y + one_element)
    assert compared(FORMS[form](device), tokens(device)).output_difference > 0.03


@each_form
def test_a_wrong_gradient_shows(device, form, plant):
    plant(lambda y: 1.1 * y - 0.1 * y.detach())
    result = compared(FORMS[form](device), tokens(device))
    assert result.output_difference < CLOSE and result.gradient_difference > 0.09


def test_a_wrong_gradient_shows_before_a_fresh_layer_norm(device, plant):
    """The sum of that norm's outputs has no gradient."""
    model = Model(device, lambda m, x: F.layer_norm(m.stack(x), [64]))
    assert_close(compared(model, tokens(device)))
    plant(lambda y: 1.1 * y - 0.1 * y.detach())
    assert compared(model, tokens(device)).gradient_difference == pytest.approx(0.21, abs=0.01)


def test_nan_shows_with_its_side(device, plant):
    model, x = Model(device, lambda m, x: (x + 1, m.stack(x))), tokens(device)
    both = compared(model, x * math.nan)
    assert math.isnan(both.output_difference) and "Stock's outputs have NaN" in text(both)
    plant(lambda y: y * math.nan)
    ours = compared(model, x)
    assert math.isnan(ours.output_difference) and math.isnan(ours.gradient_difference)
    assert "tileformer's outputs have NaN or inf, in output[1]" in text(ours)
    assert "Stock's" not in text(ours)


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_masked_logits_hide_nothing(device, fill, plant):
    hidden = torch.arange(64, device=device) > 50
    model = Model(device, lambda m, x: m.stack(x).masked_fill(hidden, fill))
    assert_close(compared(model, tokens(device)))
    plant(lambda y: 1.1 * y)
    assert compared(model, tokens(device)).output_difference > 0.03


@dataclasses.dataclass(slots=True)
class Box:
    value: object


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda y: (None, [3, y], "text"), "output[1][1]"),
        (lambda y: {"count": torch.tensor(3), "y": y}, "output['y']"),
        (lambda y: Box(collections.UserDict(y=y)), "output.value['y']"),
        (lambda y: {"best": y.argmax(-1), "none": y[:0]}, "output['best']"),
        (lambda y: y[y > 0.5], "output"),
    ],
)
def test_forms_of_output(wrap, name, plant):
    model, x = Model("cpu", lambda m, x: wrap(m.stack(x))), tokens("cpu")
    assert compared(model, x).output_difference < CLOSE
    plant(lambda y: -y)
    result = compared(model, x)
    assert result.output_difference > 0.1
    assert f"{result.output_difference:.1e} {name}" in text(result)


def test_nested_tensors(device):
    model = Model(device, lambda m, x: x * m.stack(x.to_padded_tensor(0.0))[0, 0])
    pieces = [torch.randn(length, 64, device=device) for length in (3, 5)]
    assert_close(compared(model, torch.nested.nested_tensor(pieces, layout=torch.jagged)))


def test_the_stock_side_runs_none_of_our_code(device, monkeypatch):
    model = Model(device, lambda m, x: m.mine(m.stack(x)), mine=subclass(device))
    tileformer.convert(model, skip_padding=True)
    with sides.stock(model):
        monkeypatch.setattr(paths, "_obstacle", None)  # which each of our forwards would call
        model(tokens(device))
        monkeypatch.undo()
        assert type(model.stack.layers[0]) is nn.TransformerEncoderLayer


@pytest.mark.gpu
def test_the_stock_side_launches_none_of_our_kernels():
    def function(model, x):
        return tileformer.functional.softmax(model.mine(model.stack(x)), -1)

    model = tileformer.convert(Model("cuda", function, mine=subclass("cuda")))
    for side in (sides.stock, sides.ours):
        with side(model), kernels_of() as names:
            model(tokens("cuda")).square().sum().backward()
        assert names and any("tileformer" in name for name in names) == (side is sides.ours)


def test_a_forward_wrapped_on_the_instance(device):
    layer = tileformer.convert(stock_layer(device))
    bound = layer.forward
    layer.forward = lambda x: 2 * bound(x)
    assert_close(compared(layer, tokens(device)))


def test_dropout_is_off_for_the_differences_and_on_for_the_time(device):
    model, modes = Model(device, options={"dropout": 0.5}), []
    model.register_forward_pre_hook(lambda m, _: modes.append(m.stack.layers[0].dropout.training))
    result = compared(model, tokens(device))
    assert_close(result)
    assert "with dropout off" in text(result) and not modes[0] and all(modes[-8:])


def test_dropout_as_a_function(device):
    def function(model, x):
        return F.dropout(model.rnn(model.stack(x))[0], 0.5, model.training)

    model = Model(device, function, options={"dropout": 0.5}, rnn=nn.GRU(64, 8, 2, dropout=0.5))
    result = compared(model, tokens(device))
    assert_close(result, 1e-2)  # cuDNN uses TF32
    assert "measured in eval mode" in text(result) and "even in eval" not in text(result)


def test_other_randomness_has_one_seed(device):
    model = Model(device, lambda m, x: m.stack(x * random.random() + torch.randn_like(x)))
    result = compared(model, tokens(device))
    assert_close(result)
    assert "even in eval mode" in text(result)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("skip_padding", [False, True])
def test_inference(device, mode, skip_padding):
    model = tileformer.convert(Model(device).eval(), skip_padding=skip_padding)
    x, padding = tokens(device, requires_grad=True), padding_mask([9, 4, 6], 9, device)
    with unchanged(model), mode():
        result = tileformer.compare(model, x, src_key_padding_mask=padding)
    assert result.output_difference < CLOSE and result.gradient_difference is None
    assert "forward, ms" in text(result) and "gradients" not in text(result)


def test_a_model_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = Model(device).eval(), tokens(device)
        assert tileformer.compare(model, x).output_difference < CLOSE


def test_a_fast_path_that_disagrees_is_reported():
    layer, x = stock_layer("cpu").eval(), tokens("cpu")
    with torch.no_grad():
        assert "fast path" not in text(compared(layer, x))
        layer.activation = F.silu  # which the fast path does not notice
        result = compared(layer, x)
    assert result.output_difference < CLOSE and "eval fast path" in text(result)


def test_autocast_casts_the_weights_in_every_run(device):
    casts, modes = [], []

    def function(model, x):
        y = model.head(model.stack(x).flatten(0, 1))
        casts.append(y.grad_fn.next_functions[0][0])
        y.register_hook(lambda _: modes.append(torch.is_autocast_enabled(device)))
        return y

    model, x = Model(device, function, head=nn.Linear(64, 8)), tokens(device)
    with torch.autocast(device, torch.bfloat16):
        assert_close(compared(model, x), 0.1)
        assert len(set(casts)) == len(casts) and modes and not any(modes)
        model(x).float().square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_strict_holds_for_our_side():
    model, x = Model("cpu"), tokens("cpu")
    with tileformer.strict(), unchanged(model), pytest.raises(RuntimeError, match="on cpu"):
        tileformer.compare(model, x)


HEADS = {
    "tokens": lambda y, _: y,
    "transposed": lambda y, _: y.permute(2, 1, 0),
    "flattened": lambda y, _: y.flatten(0, 1),
    "pooled": lambda y, padding: (y * ~padding[..., None]).sum(1),
}


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("lengths", [(9, 4, 6), (3, 1, 2)], ids=["oblong", "square"])
def test_skip_padding_is_judged_on_real_tokens(device, head, lengths, plant):
    def function(model, x, padding):
        return HEADS[head](model.head(model.stack(x, src_key_padding_mask=padding)), padding)

    model = tileformer.convert(Model(device, function, head=nn.Linear(64, 9)), skip_padding=True)
    inputs = tokens(device)[:, : lengths[0]], padding_mask(lengths, lengths[0], device)
    result = compared(model, *inputs)
    assert_close(result)
    assert "padded positions were left out" in text(result)
    plant(lambda y: y * (torch.arange(3, device=device) != 1)[:, None, None])
    assert compared(model, *inputs).output_difference > 0.1


def test_skip_padding_in_a_subclass_and_sequence_first(device):
    x, padding = tokens(device), padding_mask([9, 4, 6], 9, device)
    assert_close(compared(subclass(device, skip_padding=True), x, padding))
    model = tileformer.convert(Model(device, options={"batch_first": False}), skip_padding=True)
    assert_close(compared(model, x.transpose(0, 1), src_key_padding_mask=padding))


def test_a_model_that_reads_skipped_padding_shows(device):
    model = Model(device, lambda m, x, padding: m.stack(x, src_key_padding_mask=padding).mean(1))
    inputs = tokens(device), padding_mask([9, 4, 6], 9, device)
    assert_close(compared(model, *inputs))
    assert compared(tileformer.convert(model, skip_padding=True), *inputs).output_difference > 0.1


def test_state_that_a_forward_changes(device):
    def function(model, ids):
        model.calls += 1
        model.history.append(ids)
        model.total.add_(1)
        x = model.stack(model.embedding(ids) * model.calls * model.total)
        return model.head(model.norm(model.spectral(x).flatten(0, 1)))

    model = Model(
        device,
        function,
        embedding=nn.Embedding(20, 64, max_norm=1.0),
        spectral=parametrizations.spectral_norm(nn.Linear(64, 64)),
        norm=nn.BatchNorm1d(64),
        head=nn.Linear(64, 20),
    )
    model.calls, model.history, model.total = 0, [], torch.zeros((), device=device)
    model.spectral.bias = model.stack.layers[1].norm2.bias = None  # the batch norm cancels them
    model.head.weight = model.embedding.weight
    model.stack.layers[0].linear1.requires_grad_(False)
    prune.l1_unstructured(model.stack.layers[1].linear1, "weight", 0.5)
    assert_close(compared(model, torch.randint(20, (3, 9), device=device)), 1e-3)
    assert (model.calls, model.history, model.total.item()) == (0, [], 0)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_their_hooks_and_a_pending_backward_are_spared(device, reentrant, plant):
    def function(model, x):
        if reentrant is None:
            return model.stack(x)
        return checkpoint(model.stack, x, use_reentrant=reentrant)

    model, x, fired = Model(device, function), tokens(device, requires_grad=True), []
    model(x).square().sum().backward()
    pending = model(x).square().sum()
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(fired.append)
    assert_close(compared(model, x))
    assert not fired
    pending.backward()
    assert fired
    plant(lambda y: 1.1 * y - 0.1 * y.detach())
    assert compared(model, x).gradient_difference > 0.09


def test_inputs_are_spared(device):
    outside = torch.ones(64, device=device, requires_grad=True)
    scale = outside.exp()

    def function(model, box, same, mask):
        assert box.value[0] is same and mask.stride(0) == 0
        return model.stack(box.value.pop().mul_(2) * scale, mask=mask)

    leaf = tokens(device, requires_grad=True)
    x, mask = leaf.exp(), torch.randn(9, device=device).expand(9, 9)
    box, before = Box([x]), x.detach().clone()
    assert_close(compared(Model(device, function), box, x, mask=mask))
    assert len(box.value) == 1 and torch.equal(x, before)
    assert leaf.grad is None and outside.grad is None
    (x * scale).sum().backward()


def test_an_inputs_gradient_is_compared(device, plant):
    model = Model(device).requires_grad_(False)
    assert compared(model, tokens(device)).gradient_difference is None
    plant(lambda y: 1.1 * y - 0.1 * y.detach())
    result = compared(model, tokens(device, requires_grad=True))
    assert "gradients 2.1e-01 args[0] gradients as one 2.1e-01" in text(result)


@pytest.mark.parametrize("failing_call", range(1, 10))
def test_an_exception_leaves_no_trace(device, failing_call):
    calls = []

    def function(model, x):
        calls.append(None)
        y = model.norm(model.stack(x))
        if len(calls) == failing_call:
            raise KeyboardInterrupt
        return y

    model = Model(device, function, options={"dropout": 0.1}, norm=nn.BatchNorm1d(9))
    x = tokens(device)
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        tileformer.compare(model, x)


def test_nothing_to_convert(device):
    result = compared(nn.Linear(64, 8, device=device), tokens(device))
    assert_close(result)
    assert "Nothing that this model ran could be converted" in text(result)


def test_scripted_and_compiled_models(device):
    def refuse(*_):
        raise AssertionError("it was compiled")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and gone from later releases
        head = getattr(torch.jit, "script", lambda module: module)(nn.Linear(64, 8))
    model = Model(device, lambda m, x: m.head(m.stack(x)), head=head)
    weight = model.head.weight
    result = tileformer.compare(torch.compile(model, backend=refuse), tokens(device))
    assert_close(result)
    assert "without torch.compile" in text(result)
    assert model.head.weight is weight and weight.grad is None


def test_each_side_has_its_own_time(device, plant):
    plant(lambda y: time.sleep(0.1) or y)
    stock, ours = compared(stock_layer(device), tokens(device)).seconds
    assert stock < 0.1 < ours


def test_what_is_refused():
    model, x = Model("cpu"), tokens("cpu")
    with pytest.raises(TypeError, match=r"nn\.Module"):
        tileformer.compare(model.forward, x)
    with pytest.raises(ValueError, match="no KVCache"):
        tileformer.compare(model, x, cache=tileformer.KVCache.for_model(model, 3, 9))
    with pytest.raises(ValueError, match="lazy"):
        tileformer.compare(nn.LazyLinear(3), x)
    with pytest.raises(ValueError, match="no tensor"):
        tileformer.compare(Model("cpu", lambda m, x: None), x)
    with pytest.raises(TypeError, match="copy the arguments"):
        tileformer.compare(model, x, threading.Lock())


def test_ddp_is_refused():
    model = Model("cpu")
    model.__class__ = nn.parallel.DistributedDataParallel  # a real one needs a process group
    with pytest.raises(ValueError, match="before DDP"):
        tileformer.compare(model, tokens("cpu"))


def test_a_model_that_fits_on_our_side_alone():
    def function(model, x):
        if type(model.stack) is nn.TransformerEncoder:
            raise torch.OutOfMemoryError
        return model.stack(x)

    model, x = tileformer.convert(Model("cpu", function)), tokens("cpu")
    with unchanged(model), pytest.raises(torch.OutOfMemoryError, match="on the stock side"):
        tileformer.compare(model, x)


@pytest.mark.gpu
def test_the_options_count_in_the_peak_memory():
    x, padding = torch.randn(16, 256, 256, device="cuda"), padding_mask([64] * 16, 256, "cuda")
    results = []
    for options in ({}, {"save_memory": True}, {"skip_padding": True}):
        layer = stock_layer("cuda", width=256, hidden=1024)
        model = tileformer.convert(nn.TransformerEncoder(layer, 6), **options)
        results.append(compared(model, x, src_key_padding_mask=padding).peak_bytes)
    stock, (plain, saving, skipping) = zip(*results, strict=True)
    assert max(stock) < 1.1 * min(stock) and saving < 0.95 * plain and skipping < 0.6 * plain


@pytest.mark.gpu
def test_the_gpu_holds_one_model_and_one_set_of_gradients(one_thread):
    model = stock_layer("cuda", width=2048, heads=16, hidden=16384)
    x, weights = (
        torch.randn(2, 8, 2048, device="cuda"),
        4 * sum(map(torch.numel, model.parameters())),
    )
    tileformer.compare(model, x)  # the libraries take their workspaces
    start, held = torch.cuda.memory_allocated(), []
    model.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated() - start))
    result = tileformer.compare(model, x)
    assert max(held) < 0.1 * weights and min(result.peak_bytes) >= weights


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ViT"])
@pytest.mark.parametrize("converted", [False, True])
def test_hugging_face(device, family, converted, monkeypatch):
    from support.huggingface import build, inputs_for
    from tileformer._conversion.huggingface.layer import Layer

    model, inputs, seen = build(family, device, dropout=0.1), inputs_for(family, device), set()
    model.gradient_checkpointing_enable()
    if converted:
        tileformer.convert(model, skip_padding=True)
    config = dict(vars(model.config))
    model.register_forward_pre_hook(lambda m, _: seen.add(m.config._attn_implementation))
    # ViT's convolution rounds its gradient to TF32.
    assert_close(compared(model, **inputs, output_hidden_states=True), 2e-3)
    assert vars(model.config) == config and seen == {"sdpa", "tileformer"}
    run = Layer._run
    monkeypatch.setattr(Layer, "_run", lambda *args: [run(*args)[0].roll(1, -1)])
    assert compared(model, **inputs).output_difference > 0.1


def test_a_hugging_face_loss_is_all_that_is_differentiated(device):
    from support.huggingface import build, inputs_for

    model, reached = build("Bert", device, "ForSequenceClassification"), []

    def watch(_, __, output):
        output.logits.register_hook(lambda gradient: reached.append(gradient.sum(-1)))

    model.register_forward_hook(watch)
    labels = torch.tensor([0, 1, 1], device=device)
    assert_close(compared(model, **inputs_for("Bert", device), labels=labels), 1e-3)
    assert torch.cat(reached).abs().max() < 1e-6  # as cross-entropy's gradients sum to zero
