"""PEFT's LoRA is fused into its projections, or else the children are called."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tileformer
from support import replay
from support.accuracy import assert_accurate, assert_accurate_over_draws, stock_training_path
from support.huggingface import transformers
from support.layers import padding_mask, randomised, run_module, stock_layer, with_unlike_tokens
from support.stand_in import assert_fused, reference_for_kernels, rows_of_layers
from tileformer._blocks.call import Layers
from tileformer._blocks.description import adapter_site, adapters, seed_count
from tileformer._blocks.reference import Reference
from tileformer._dispatch import lora
from tileformer._dispatch.projections import read_linears
from tileformer._modules.reader import describe

peft = pytest.importorskip("peft")
gpu = pytest.mark.gpu

WIDTH, LENGTHS = 64, [37, 5, 22]
EVERY_LINEAR = {
    "torch": ["linear1", "linear2"],
    "bert": ["query", "key", "value", "dense"],
    "gpt2": ["c_attn", "c_proj", "c_fc"],
}
# The parameters' dtype, and autocast's. PEFT keeps the adapters in float32.
PRECISIONS = {
    "amp": (torch.float32, torch.bfloat16),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "fp32": (torch.float32, None),
}


def base_model(family, device, dtype):
    if family == "torch":
        return stock_layer(device, dtype, WIDTH)
    sizes = {"vocab_size": 8, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"hidden_size": WIDTH, "initializer_range": 0.1}
    if family == "bert":
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        config = transformers.BertConfig(**sizes, **rates, intermediate_size=96)
        model = transformers.BertModel(config, add_pooling_layer=False)
    else:
        rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2Model(transformers.GPT2Config(**sizes, **rates, **tokens))
    return with_unlike_tokens(randomised(model)).to(device, dtype).train()


def config_for(family, targets=None, **options):
    options = {"r": 8, "lora_alpha": 12, "init_lora_weights": False, **options}
    targets = targets or EVERY_LINEAR[family]
    return peft.LoraConfig(target_modules=targets, fan_in_fan_out=family == "gpt2", **options)


class Adapted(nn.Module):
    """From embeddings to the real tokens' last states."""

    def __init__(self, family, device="cpu", dtype=torch.float64, converts=False, **options):
        super().__init__()
        torch.manual_seed(0)
        base = base_model(family, device, dtype)
        self.family = family
        self.model = peft.get_peft_model(
            tileformer.convert(base) if converts else base, config_for(family, **options)
        )

    def forward(self, x, padding=None, **arguments):
        if self.family == "torch":
            output = self.model(x, src_key_padding_mask=padding, **arguments)
        else:
            mask = None if padding is None else (~padding).long()
            output = self.model(inputs_embeds=x, attention_mask=mask, **arguments)[0]
        return output if padding is None else output.masked_fill(padding[..., None], 0.0)

    def linears(self):
        return [module for module in self.modules() if isinstance(module, peft.tuners.lora.Linear)]

    def add_second(self, targets=None, **options):
        """Leaves both active."""
        torch.manual_seed(1)
        self.model.add_adapter("second", config_for(self.family, targets, r=3, **options))
        self.model.base_model.set_adapter(["default", "second"])
        return self


def inputs_for(device="cpu", dtype=torch.float64):
    x = torch.randn(len(LENGTHS), max(LENGTHS), WIDTH, device=device, dtype=dtype)
    return x, padding_mask(LENGTHS, max(LENGTHS), device)


def twins(family, **options):
    stock = Adapted(family, **options)
    return tileformer.convert(copy.deepcopy(stock)), stock


def assert_same(ours, stock, x, padding):
    results = (run_module(model, x, padding=padding) for model in (ours, stock))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.fixture
def on_reference():
    with reference_for_kernels():
        yield


@pytest.fixture
def fresh_probe():
    lora._probe.cache_clear()
    yield
    lora._probe.cache_clear()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("torch", {}),
        ("bert", {"targets": ["query", "value"], "r": 1}),
        ("bert", {"use_rslora": True, "rank_pattern": {"key": 5}, "bias": "lora_only"}),
        ("gpt2", {}),
    ],
)
def test_adapters_added_after_convert_equal_pefts(family, options, on_reference):
    ours, stock = Adapted(family, converts=True, **options), Adapted(family, **options)
    inputs = inputs_for()
    assert_fused(ours, *inputs)
    assert_same(ours, stock, *inputs)


def drop_everything(model, training):
    model.train(not training)
    for linear in model.linears():
        linear.lora_dropout["default"].train(training).p = float(training) or 0.5


CHANGES = [
    lambda m: m.add_second(EVERY_LINEAR[m.family][-1:], use_rslora=True),
    lambda m: m.linears()[-1].set_scale("second", 0.25),
    lambda m: m.model.set_adapter("second"),
    lambda m: m.model.base_model.disable_adapter_layers(),
    lambda m: m.model.base_model.enable_adapter_layers(),
    lambda m: m.model.base_model.set_adapter(["second", "default"]),
    functools.partial(drop_everything, training=True),
    functools.partial(drop_everything, training=False),
    lambda m: m.eval().requires_grad_(False).model.merge_adapter(["default"]),
    lambda m: m.model.unmerge_adapter(),
    lambda m: m.model.base_model.set_adapter(["default", "second"]),
    lambda m: m.linears()[0].base_layer.requires_grad_(),
    lambda m: m.model.delete_adapter("second"),
]


def follow_changes(ours, stock, check):
    check()
    for change in CHANGES:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the linears that lack an adapter
            change(ours), change(stock)
        check()


@pytest.mark.parametrize("family", ["torch", "gpt2"])
def test_each_change_of_state_shows_on_the_next_call(family, on_reference):
    ours, stock = (model.eval() for model in twins(family, lora_dropout=0.5))
    inputs = inputs_for()

    def check():
        assert_same(ours, stock, *inputs)
        assert_fused(ours, *inputs)

    follow_changes(ours, stock, check)


def test_disabling_merged_adapters_unmerges_them(on_reference):
    models, inputs = twins("torch"), inputs_for()
    for model in models:
        model.model.merge_adapter()
        model.model.base_model.disable_adapter_layers()
    assert_same(*models, *inputs)
    assert not any(linear.merged for linear in models[0].linears())
    assert_fused(models[0], *inputs)


def test_a_compiled_reading_follows_the_state():
    model, linear = (model := Adapted("torch")).model.get_base_model(), model.linears()[0]

    @torch.compile(backend="eager", fullgraph=True)
    def scaled(x):
        projection = read_linears(model, "linear1")
        return (
            x - 1 if isinstance(projection, str) else x * sum(a.scale for a in projection.adapters)
        )

    torch.compiler.reset()
    one = torch.ones(())
    assert scaled(one) == 1.5
    linear.set_scale("default", 2.0)
    assert scaled(one) == 3
    with mock.patch.object(type(linear), "forward", lambda self, x: x):
        assert scaled(one + 5) == 5
    linear.enable_adapters(False)
    assert scaled(one) == 0


class Quantised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (8 * self.weight).round() / 8, self.bias)


def doubling(module):
    module.register_forward_hook(lambda _, __, output: 2 * output)


def tensor_scale(linear):
    linear.scaling["default"] = torch.tensor(3.0)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        ({"use_dora": True}, None, "linear1 has a variant of LoRA, Dora"),
        ({"lora_bias": True}, None, "lora_bias"),
        ({"targets": ["linear1"], "modules_to_save": ["linear2"]}, None, "ModulesToSaveWrapper"),
        ({}, doubling, "linear1 has a hook"),
        ({}, lambda m: doubling(m.base_layer), "linear1.base_layer has a hook"),
        ({}, lambda m: doubling(m.lora_A.default), "linear1.lora_A.default has a hook"),
        ({}, lambda m: doubling(m.lora_dropout.default), "lora_dropout.default has a hook"),
        ({}, lambda m: setattr(m.base_layer, "__class__", Quantised), "base_layer is a Quantised"),
        ({}, lambda m: setattr(m.lora_B.default, "__class__", Quantised), "default is a Quantised"),
        (
            {},
            lambda m: setattr(m, "forward", m.base_layer.forward),
            "linear1 has a patched forward",
        ),
        ({}, lambda m: m.set_adapter(["default", "default"]), "distinct names"),
        ({}, tensor_scale, "a scaling that is not a float"),
    ],
)
def test_otherwise_the_children_are_called(options, change, reason, on_reference):
    models, inputs = twins("torch", **options), inputs_for()
    if change:
        assert_fused(models[0], *inputs)
        for model in models:
            change(model.linears()[0])
    (row,) = rows_of_layers(models[0], *inputs)
    assert row.path == "composed" and reason in row.reason
    with torch.no_grad():
        torch.testing.assert_close(*(model(*inputs) for model in models))


def test_a_mixed_batch_calls_the_children(on_reference):
    ours, stock = (model.add_second().eval() for model in twins("bert"))
    inputs, names = inputs_for(), {"adapter_names": ["second", "__base__", "default"]}
    assert_fused(ours, *inputs)
    assert all("has a hook" in row.reason for row in rows_of_layers(ours, *inputs, **names))
    torch.testing.assert_close(ours(*inputs, **names), stock(*inputs, **names))
    assert_fused(ours, *inputs)


def test_the_probe_leaves_no_trace(fresh_probe):
    layer, state = Adapted("torch").model.get_base_model(), torch.get_rng_state()
    with warnings.catch_warnings(), torch.autocast("cpu"), torch.inference_mode():
        warnings.simplefilter("error")
        assert len(read_linears(layer, "linear1").adapters) == 1
    assert lora._probe.cache_info().misses == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_the_probe_notices_another_peft(fresh_probe, monkeypatch):
    layer = Adapted("torch").model.get_base_model()
    monkeypatch.setattr(type(layer.linear1), "_cast_input_dtype", lambda _, x, __: 1.01 * x)
    assert "differs from ours on a probe" in read_linears(layer, "linear1")


def check_accuracy(ours, stock, x, padding, autocast):
    def draw():
        own = torch.randn_like(x)
        results = run_module(ours, own, padding=padding, autocast=autocast)
        with stock_training_path():
            peer = run_module(stock, own, padding=padding, autocast=autocast)
            exact = run_module(wide, own, padding=padding, cast=torch.float64)
        return results, peer, exact, exact

    wide = copy.deepcopy(stock).double()
    assert_accurate_over_draws(draw(), draw, autocast or x.dtype)


@gpu
@pytest.mark.parametrize("skip_padding", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", EVERY_LINEAR)
def test_adapters_on_every_linear_are_accurate(family, precision, skip_padding):
    dtype, autocast = PRECISIONS[precision]
    stock, inputs = Adapted(family, "cuda", dtype), inputs_for("cuda", dtype)
    ours = tileformer.convert(copy.deepcopy(stock), skip_padding=skip_padding)
    assert ours.linears()[0].lora_A.default.weight.dtype is torch.float32
    if family == "gpt2" and skip_padding:  # a cache wants the padding's keys too
        ours.model.config.use_cache = False
    with mock.patch.object(Layers, "results", autospec=True, side_effect=Layers.results) as run:
        assert_fused(ours, *inputs, autocast=autocast)
    tokens = run.call_args.args[1]
    assert (tokens.shape[:2].numel() < inputs[1].numel()) == skip_padding
    check_accuracy(ours, stock, *inputs, autocast)


@gpu
@pytest.mark.parametrize("factor", [1e-4, 0.0])
@pytest.mark.parametrize("precision", ["amp", "bf16", "fp16"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_small_adapters_have_accurate_gradients(family, precision, factor):
    """As early in training. In float16, such a `lora_B` would be subnormal."""
    dtype, autocast = PRECISIONS[precision]
    targets = ["query", "value"] if family == "bert" else None
    stock, inputs = Adapted(family, "cuda", dtype, targets=targets), inputs_for("cuda", dtype)
    for linear in stock.linears():
        linear.lora_B.default.weight.data *= factor
    ours = tileformer.convert(copy.deepcopy(stock))
    assert_fused(ours, *inputs, autocast=autocast)
    check_accuracy(ours, stock, *inputs, autocast)


@gpu
@pytest.mark.parametrize("family", EVERY_LINEAR)
def test_the_kernels_follow_each_change_of_state(family):
    ours, stock = (
        m.eval() for m in twins(family, device="cuda", dtype=torch.float32, lora_dropout=0.5)
    )
    inputs = inputs_for("cuda", torch.float32)

    def check():
        check_accuracy(ours, stock, *inputs, torch.bfloat16)
        assert_fused(ours, *inputs, autocast=torch.bfloat16)

    follow_changes(ours, stock, check)


@gpu
@pytest.mark.parametrize("precision", ["amp", "bf16", "fp16"])
def test_dropout_is_accurate_with_its_masks_replayed(precision):
    dtype, autocast = PRECISIONS[precision]
    stock = Adapted("torch", "cuda", dtype, lora_dropout=0.25).add_second(lora_dropout=0.05)
    ours, (x, _), saved = tileformer.convert(copy.deepcopy(stock)), inputs_for("cuda", dtype), []
    assert_fused(ours, x, autocast=autocast)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = run_module(ours, x, autocast=autocast)

    description, layer = describe(ours.model.get_base_model()), stock.model.get_base_model()
    (seed,) = (tensor for tensor in saved if tensor.dtype is torch.int64)
    assert seed.numel() == seed_count(description)
    assert [adapter.dropout for adapter in adapters(description)] == [0.25, 0.05] * 2
    for adapter in adapters(description):
        owner, _, name, _ = adapter.down.split(".")
        linear, site = layer.get_submodule(owner), adapter_site(description, adapter)
        ones = torch.ones(*x.shape[:2], linear.in_features, device="cuda")
        factors = Reference(description, {}, seed=seed)._drop(ones, site, adapter.dropout)
        linear.lora_dropout[name] = replay.Replayed(factors)
    with stock_training_path():
        peer = run_module(stock, x, autocast=autocast)
        exact = run_module(stock.double(), x, cast=torch.float64)
    assert_accurate(results, peer, exact, autocast or dtype)


def trained_gradients(call, model, x, padding):
    """From one seed. Frozen weights must get none."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        output = call(x.clone().requires_grad_(), padding)
    output.backward(x.to(output.dtype))
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == ("lora_" in name), name
    return [output.detach(), *(p.grad for p in model.parameters() if p.requires_grad)]


@gpu
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", EVERY_LINEAR)
def test_checkpointing_replays_the_adapters_dropout(family, reentrant, deterministic):
    model = Adapted(family, "cuda", torch.float32, converts=True, lora_dropout=0.25)
    inputs, call = inputs_for("cuda", torch.float32), model
    plain = trained_gradients(model, model, *inputs)
    if family == "torch":
        call = functools.partial(checkpoint, model, use_reentrant=reentrant)
    else:
        model.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_fused(model, *inputs, autocast=torch.bfloat16)
    for found, expected in zip(trained_gradients(call, model, *inputs), plain, strict=True):
        assert (found - expected).norm() <= 0.02 * expected.norm()  # other masks would give 0.5


@gpu
@pytest.mark.parametrize("family", EVERY_LINEAR)
def test_compiled_adapters_are_fused_and_accurate(family):
    torch.compiler.reset()
    ours, stock = twins(family, device="cuda", dtype=torch.float32)
    counter, (x, _) = CompileCounterWithBackend("aot_eager"), inputs_for("cuda", torch.float32)
    ours.compile(backend=counter, fullgraph=True)
    for scale in 1.0, 3.0:
        for model in ours, stock:
            model.linears()[0].set_scale("default", scale)
        check_accuracy(ours, stock, x, None, torch.bfloat16)
    nodes = counter.graphs[-1].graph.nodes
    targets = [str(node.target) for node in nodes if node.op == "call_function"]
    assert sum(t.startswith("tileformer.") and "norm" not in t for t in targets) == (
        1 if family == "torch" else 2
    )
    assert not any("linear" in target or "addmm" in target for target in targets)
