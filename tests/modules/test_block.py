"""`TransformerBlock`: against transformers' layers, and each of its paths against the others."""

import contextlib
import copy
import io
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tileformer
from support.accuracy import assert_accurate_over_draws, assert_identical, stock_training_path
from support.layers import PRECISIONS, padding_mask, randomised, run_module
from support.stand_in import assert_fused, reference_for_kernels, rows_of_layers
from tileformer import KVCache, TransformerBlock
from tileformer._blocks.description import to_text
from tileformer._diagnostics import flops
from tileformer._dispatch import controls
from tileformer._dispatch.reading import read
from tileformer._modules import block as block_module
from tileformer._modules import rotary
from tileformer._modules.block_reader import describe_rotating_block

gpu = pytest.mark.gpu
OPTIONS = {
    "plain": {},
    "grouped": {"kv_heads": 2},
    "qwen3": {"kv_heads": 1, "head_size": 32, "qk_norm": True, "rope_theta": 100.0},
    "window": {"kv_heads": 2, "window": 5},
    "both ways": {"causal": False, "window": 4, "activation": "gelu_tanh", "bias": True},
    "gpt": {
        "norm": "layer",
        "gated": False,
        "activation": "gelu",
        "bias": True,
        "rope_theta": None,
    },
    "layer norms": {"norm": "layer", "qk_norm": True, "causal": False, "eps": 0.1},
    "save_memory": {"kv_heads": 2, "qk_norm": True, "save_memory": True},
}
LENGTH = 19


def build(device="cpu", dtype=torch.float64, **options):
    return randomised(TransformerBlock(64, 4, 104, device=device, **options)).to(dtype)


def tokens(device="cpu", dtype=torch.float64, length=LENGTH):
    return torch.randn(3, length, 64, device=device, dtype=dtype)


def padding_for(x):
    """None, on the left, and on the right with a hole."""
    padding = padding_mask([x.size(1), x.size(1), 12], x.size(1), x.device)
    padding[1, :6] = padding[2, 3:5] = True
    return padding


def arguments_of(call, x):
    if call == "padding":
        return {"padding_mask": padding_for(x)}
    if call == "positions":
        return {"positions": torch.randint(40, x.shape[:2], device=x.device)}
    if call == "tables":  # which scale too, and turn a part of each head
        cos, sin = (torch.rand(2, 1, x.size(1), 8, device=x.device) + 0.2).bfloat16().to(x.dtype)
        return {"position_embeddings": (cos, sin), "padding_mask": padding_for(x)}
    return {}


CALLS = ["plain", "padding", "positions", "tables"]


@contextlib.contextmanager
def fused_on_the_cpu():
    with reference_for_kernels(), mock.patch.object(block_module, "can_pack", lambda: False):
        yield


@contextlib.contextmanager
def on_stock():
    with controls.changed("strict", False), stock_training_path():
        yield


class Stack(nn.ModuleList):
    def forward(self, x, cache=None, **arguments):
        for index, block in enumerate(self):
            x = block(x, cache=None if cache is None else cache[index], **arguments)
        return x


def stack(device="cpu", dtype=torch.float64, **options):
    return Stack(build(device, dtype, **options) for _ in range(2))


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("Llama", {}, {}),
        ("Llama", {"attention_bias": True, "mlp_bias": True}, {"bias": True}),
        ("Qwen3", {"head_dim": 32}, {"head_size": 32, "qk_norm": True}),
        ("Mistral", {"sliding_window": 5}, {"window": 5}),
    ],
)
@pytest.mark.parametrize("call", ["plain", "padding", "positions"])
def test_it_is_transformers_layer(family, config, options, call):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 104, "vocab_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **config)
    model = randomised(transformers.AutoModel.from_config(config)).double()
    model.norm, model.embed_tokens = nn.Identity(), None
    layer, block, x = model.layers[0], build(kv_heads=2, **options), tokens()
    assert list(block.state_dict()) == list(layer.state_dict())
    block.load_state_dict(layer.state_dict())
    arguments = arguments_of(call, x)
    real = ~arguments.get("padding_mask", torch.zeros(3, LENGTH, dtype=torch.bool))
    theirs = {"attention_mask": real.long(), "position_ids": arguments.get("positions")}

    def results(module, output):
        return output[real], torch.autograd.grad(
            output[real].sin().sum(), [x, *module.parameters()]
        )

    x.requires_grad_()
    expected = results(layer, model(inputs_embeds=x, use_cache=False, **theirs)[0])
    # Its norms and its angles are in float32.
    torch.testing.assert_close(
        results(block, block(x, **arguments)), expected, atol=2e-4, rtol=1e-4
    )


def assert_read_rightly(block, x, **arguments):
    expected = run_module(block, x, **arguments)
    with fused_on_the_cpu():
        assert_fused(block, x, **arguments)
        torch.testing.assert_close(run_module(block, x, **arguments), expected)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("call", CALLS)
def test_its_description_is_its_children(options, call):
    x = tokens()
    assert_read_rightly(build(**options), x, **arguments_of(call, x))


@pytest.mark.parametrize("site", ["self_attn", "resid_attn_dropout", "resid_mlp_dropout"])
def test_each_site_of_dropout_follows_its_own_module(site):
    block, x = build(dropout=1.0, bias=True).eval(), tokens()
    without = block(x)
    block.get_submodule(site).train()
    assert not torch.allclose(block(x), without)
    assert_read_rightly(block, x)


def test_settings_and_children_are_read_on_every_call():
    block, x = tileformer.revert(build(qk_norm=True)), tokens()
    assert_read_rightly(block, x)
    block.self_attn.is_causal, block.self_attn.sliding_window, block.rope_theta = False, 3, 50.0
    block.input_layernorm = nn.LayerNorm(64, 0.2, dtype=x.dtype)
    block.post_attention_layernorm = nn.RMSNorm(64, 0.3, elementwise_affine=False)
    block.self_attn.k_proj, block.self_attn.v_proj = (nn.Linear(64, 16).double() for _ in "kv")
    block.mlp.gate_proj, block.mlp.act_fn = None, nn.ReLU()
    assert_read_rightly(block, x)


def halve(name):
    def change(block):
        block.get_submodule(name).register_forward_hook(lambda _, __, output: 0.5 * output)

    return change


CHANGES = {
    **{
        f"{name} has a hook": halve(name)
        for name in (
            *("self_attn", "self_attn.v_proj", "self_attn.o_proj", "self_attn.q_norm", "mlp"),
            *("mlp.gate_proj", "mlp.down_proj", "input_layernorm", "resid_mlp_dropout"),
        )
    },
    "not recognised": lambda block: setattr(block.mlp, "act_fn", nn.Tanh()),
    "k_norm is a NoneType": lambda block: setattr(block.self_attn, "k_norm", None),
    "mlp is a Identity": lambda block: setattr(block, "mlp", nn.Identity()),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_changed_child_is_called(device, reason):
    block, x = build(device, torch.float32, qk_norm=True), tokens(device, torch.float32)
    before = block(x)
    CHANGES[reason](block)
    with on_stock():
        expected = block(x)
    with fused_on_the_cpu() if device == "cpu" else contextlib.nullcontext():
        (row,) = rows_of_layers(block, x)
        assert row.path == "composed" and reason in row.reason
        torch.testing.assert_close(block(x), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(expected, before, atol=1e-3)


def test_tables_that_need_a_gradient_get_one(device):
    block, x = build(device, torch.float32), tokens(device, torch.float32)
    tables = [torch.rand(LENGTH, 16, device=device, requires_grad=True) for _ in range(2)]

    def gradients():
        return torch.autograd.grad(block(x, position_embeddings=tables).sum(), tables)

    with on_stock():
        expected = gradients()
    with fused_on_the_cpu() if device == "cpu" else contextlib.nullcontext():
        assert "need a gradient" in rows_of_layers(block, x, position_embeddings=tables)[0].reason
        torch.testing.assert_close(gradients(), expected, atol=1e-3, rtol=1e-3)


def with_lora(block):
    peft = pytest.importorskip("peft")
    targets = [f"{name}_proj" for name in ("q", "v", "o", "gate", "up", "down")]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, block)


def test_lora_is_read():
    assert_read_rightly(with_lora(build(kv_heads=2, qk_norm=True)), tokens())


def test_skip_padding_gives_real_tokens_and_zeros():
    block, x = build(window=5), tokens()
    padding = padding_for(x)
    expected = block(x, padding_mask=padding).masked_fill(padding[..., None], 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tileformer.convert(block, skip_padding=True, save_memory=True)
    assert block.skip_padding and block.save_memory
    x[padding] = torch.nan
    torch.testing.assert_close(block(x, padding_mask=padding), expected)
    assert_read_rightly(block, x, padding_mask=padding)


def check_accuracy(make, precision, call, path="fused"):
    dtype, autocast = PRECISIONS[precision]

    def sides():
        model, x = make(dtype), tokens("cuda", dtype, 70)
        arguments = arguments_of(call, x)
        assert {row.path for row in rows_of_layers(model, x, autocast=autocast, **arguments)} == {
            path
        }
        ours = run_module(model, x, autocast=autocast, **arguments)
        with on_stock():
            peer = run_module(model, x, autocast=autocast, **arguments)
            exact = run_module(copy.deepcopy(model).double(), x, cast=torch.float64, **arguments)
        for side in (ours, peer, exact):  # a bias on the keys may have no gradient but rounding
            for name in [name for name in side if name.endswith("k_proj.bias")]:
                other = name.replace("k_proj", "v_proj")
                side[other] = torch.cat([side.pop(name), side[other]])
        return ours, peer, exact, exact

    assert_accurate_over_draws(sides(), sides, autocast or dtype)


@gpu
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-fp16"])
@pytest.mark.parametrize("call", CALLS)
def test_fused_it_is_accurate(options, precision, call):
    check_accuracy(lambda dtype: build("cuda", dtype, **options), precision, call)


@gpu
@pytest.mark.parametrize("name", ["qwen3", "window", "both ways"])
@pytest.mark.parametrize("precision", ["fp32", "amp-bf16"])
@pytest.mark.parametrize("call", ["padding", "tables"])
def test_packed_it_is_accurate(name, precision, call):
    check_accuracy(lambda t: stack("cuda", t, skip_padding=True, **OPTIONS[name]), precision, call)


@gpu
@pytest.mark.parametrize("name", ["qwen3", "window", "layer norms"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_composed_it_is_accurate(name, precision):
    def hooked(dtype):
        block = build("cuda", dtype, **OPTIONS[name])
        halve("mlp")(block)
        return block

    check_accuracy(hooked, precision, "padding", "composed")


@gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_with_lora_it_is_accurate(precision):
    check_accuracy(lambda t: with_lora(build("cuda", t, **OPTIONS["qwen3"])), precision, "padding")


@gpu
def test_checkpointing_replays_dropout(deterministic):
    block, x = build("cuda", torch.bfloat16, dropout=0.2), tokens("cuda", torch.bfloat16)
    assert_fused(block, x)
    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(x).square().sum(), [*block.parameters()]))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_unbatched_and_empty_input(device):
    block = build(device, torch.float32, skip_padding=True, **OPTIONS["qwen3"])
    x = tokens(device, torch.float32)
    padding, positions = padding_for(x), 2 * torch.arange(LENGTH, device=device)
    batched = block(x, padding_mask=padding, positions=positions)
    alone = block(x[2], padding_mask=padding[2], positions=positions)
    torch.testing.assert_close(alone, batched[2], atol=1e-4, rtol=1e-4)
    for empty in (x[:0], x[:, :0]):
        results = run_module(block, empty)
        assert results.pop("output 0").shape == empty.shape
        assert not any(gradient.any() for gradient in results.values())


@pytest.mark.parametrize("precision", ["bf16", "amp-bf16"])
def test_dtypes_follow_the_stream_without_a_warning(device, precision):
    dtype, autocast = PRECISIONS[precision]
    block, x = build(device, dtype, qk_norm=True), tokens(device, dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert run_module(block, x, autocast=autocast)["output 0"].dtype is dtype


@pytest.mark.parametrize("name", ["qwen3", "gpt"])
def test_a_cache_continues_what_one_call_gives(device, name):
    model, x = stack(device, torch.float32, **OPTIONS[name]).eval(), tokens(device, torch.float32)
    padding = padding_for(x)
    cache = KVCache.for_model(model, 3, 32, bits=16, dtype=torch.float16)
    with torch.no_grad():
        parts = [
            model(x[:, a:b], cache, padding_mask=padding[:, a:b])
            for a, b in ((0, 8), (8, 9), (9, LENGTH))
        ]
        assert cache.lengths.tolist() == (~padding).sum(1).tolist()
        for found, own, real in zip(torch.cat(parts, 1), x, ~padding, strict=True):
            torch.testing.assert_close(found[real], model(own[real]), atol=1e-2, rtol=1e-2)
        more = tokens(device, torch.float32, 3)
        expected = model(torch.cat([x[0], more[0]]))[LENGTH:]
        torch.testing.assert_close(model(more, cache)[0], expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"causal": False}, "not causal"),
        ({"window": 31}, "its window is 31 and the cache's is None"),
        ({"dropout": 0.1}, "eval"),
    ],
)
def test_a_cache_that_would_be_wrong_is_refused(options, cause):
    block = build(dtype=torch.float32, **options)
    cache = KVCache.for_model(block, 3, 32, window=None)
    with pytest.raises(RuntimeError, match=cause):
        block(tokens(dtype=torch.float32), cache=cache)
    assert not cache.lengths.any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nhead": 5}, "must divide d_model"),
        ({"kv_heads": 3}, "must divide nhead"),
        ({"head_size": 7}, "must be even"),
        ({"window": 0}, "window is 0"),
        ({"window": (3, 0)}, "positive integer"),
        ({"norm": "batch"}, "norm is 'batch'"),
        ({"activation": "swish"}, "activation is 'swish'"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"dropout": 2}, "dropout"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        TransformerBlock(**{"d_model": 64, "nhead": 4, "dim_feedforward": 8, **options})


TABLE, COUNT = torch.ones(LENGTH, 16), torch.arange(LENGTH)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"x": torch.ones(3, LENGTH, 32)}, AssertionError, "x has shape"),
        ({"padding_mask": torch.ones(3, LENGTH)}, TypeError, "True is padding"),
        ({"padding_mask": torch.ones(1, LENGTH).bool()}, AssertionError, "padding_mask has shape"),
        ({"positions": COUNT.float()}, TypeError, "positions is torch.float32"),
        ({"positions": COUNT[:1]}, ValueError, "positions has shape"),
        ({"positions": COUNT.to("meta")}, RuntimeError, "positions is on meta"),
        ({"positions": COUNT, "position_embeddings": (TABLE, TABLE)}, ValueError, "not both"),
        ({"position_embeddings": TABLE}, TypeError, "cos, sin"),
        ({"position_embeddings": (TABLE[:1], TABLE[:1])}, ValueError, "have shapes"),
        ({"position_embeddings": (TABLE.repeat(1, 2),) * 2}, ValueError, "at most 16"),
        ({"cache": KVCache(2, 3, 32, 4, 16)}, ValueError, "cache has 2 layers"),
        ({"cache": KVCache(1, 1, 32, 4, 16)}, ValueError, "cache has 1 sequences"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        build()(**{"x": tokens(), **arguments})


def test_it_holds_no_table_for_meta_or_a_cast_to_spoil():
    block, x = build(dtype=torch.float32, qk_norm=True), tokens(dtype=torch.float32)
    expected = block(x)
    with torch.device("meta"):
        twin = TransformerBlock(64, 4, 104, qk_norm=True).bfloat16().float()
        assert twin(x.to("meta")).shape == x.shape
    twin.to_empty(device="cpu").load_state_dict(block.state_dict())
    file = io.BytesIO()
    torch.save(twin, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), expected)
    assert b"tileformer._" not in pickle.dumps(twin)


def test_tables_are_made_once_in_any_mode_and_grow(device):
    model, x = stack(device, torch.float32, rope_theta=123.0), tokens(device, torch.float32, 300)
    with mock.patch.object(rotary, "_rotation", wraps=rotary._rotation) as made:
        with torch.inference_mode():
            model(x[:, :9]), model(x)
        default = run_module(model, x)["output 0"]
        model(x[:, :200])
        assert made.call_count == 2
        given = model(x, positions=torch.arange(300, device=device))
        assert made.call_count == 3  # for both layers
    torch.testing.assert_close(given, default)


def test_torch_func_leaves_no_table_behind():
    block, x = build(rope_theta=321.0), tokens()
    with stock_training_path():
        found = torch.func.vmap(torch.func.grad(lambda x: block(x).sin().sum()))(x)
    assert not any(spectrum.theta == 321.0 for spectrum in rotary._longest)
    torch.testing.assert_close(
        found, torch.autograd.grad(block(x.requires_grad_()).sin().sum(), x)[0]
    )


@gpu
def test_a_cuda_graph_outlasts_the_growth_of_its_table():
    block, x = build("cuda", torch.bfloat16, rope_theta=77.0), tokens("cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = block(x)
        with torch.cuda.graph(graph):
            output = block(x)
        block(tokens("cuda", x.dtype, 600))
        graph.replay()
    torch.testing.assert_close(output, expected)


def test_it_compiles_whole_for_any_length(device):
    torch.compiler.reset()
    block, graphs = build(device, torch.float32, window=5, **OPTIONS["qwen3"]), []
    twin = copy.deepcopy(block)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    twin.compile(backend=backend, fullgraph=True, dynamic=True)
    for length, stance in ((LENGTH, "default"), (23, "fail_on_recompile")):
        x = tokens(device, torch.float32, length)
        with torch.compiler.set_stance(stance):
            results = [run_module(side, x, padding_mask=padding_for(x)) for side in (twin, block)]
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert ("tileformer.layer" in graphs[0]) == (device == "cuda")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_another_length():
    block, x = build(window=5), tokens()
    torch.testing.assert_close(torch.jit.trace(block, x)(x[:, :7]), block(x[:, :7]))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 64], ids=["row kernels", "epilogues"])
def test_save_memory_changes_no_bit(batch, deterministic):
    place = {"device": "cuda", "dtype": torch.bfloat16}
    block = tileformer.TransformerBlock(1024, 8, 512, kv_heads=4, qk_norm=True, **place)
    for norm in (block.self_attn.q_norm, block.self_attn.k_norm):
        torch.nn.init.normal_(norm.weight, 1.0, 0.3)
    x = torch.randn(batch, 256, 1024, **place)
    assert_fused(block, x)
    expected = run_module(block, x)
    block.save_memory = True
    assert_identical(run_module(block, x), expected)


def flops_of(module, x):
    with FlopCounterMode(display=False) as counter:
        module(x.requires_grad_()).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", ["qwen3", "window", "gpt"])
def test_the_fused_layers_flops_are_its_childrens(name):
    block, x = build(**OPTIONS[name]), tokens()
    reading, tensors = read(block, describe_rotating_block)
    settings = to_text(reading.description), "materialised", True, False, False, None, False
    arguments = [tensor.shape for tensor in tensors], *[None] * 8, *settings
    wanted = [*[True] * (1 + len(tensors)), *[False] * 7]
    backward = flops._layer_backward([x.shape], None, None, *arguments, x.dtype, wanted)
    with stock_training_path():
        assert flops._layer_forward(x.shape, *arguments) + backward == flops_of(block, x)


@gpu
def test_exported_it_is_fused_and_counts_as_composed(deterministic):
    block = build("cuda", torch.bfloat16, **OPTIONS["qwen3"])
    x = tokens("cuda", torch.bfloat16)
    program = torch.export.export(block, (x,))
    assert "tileformer.layer" in str(program.graph)
    assert_identical({"output": program.module()(x)}, {"output": block(x)})
    assert flops_of(program.module(), x) == flops_of(block, x) > 0


def test_compare_leaves_out_padding_and_dropout(device):
    model = stack(device, torch.float32, dropout=0.3, skip_padding=True)
    x = tokens(device, torch.float32)
    result = tileformer.compare(model, x, padding_mask=padding_for(x))
    assert result.output_difference < 1e-4 and result.gradient_difference < 1e-4
    assert "with dropout off" in str(result) and "skip_padding is on" in str(result)
    assert model[0].skip_padding and model[0].self_attn.attention_dropout == 0.3
    assert type(model[0].input_layernorm) is tileformer.RMSNorm
