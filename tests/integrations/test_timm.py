"""timm's `vision_transformer.Block` is fused, or else its children are called."""

import copy
import functools
import io
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import tileformer
from support.accuracy import assert_identical
from support.layers import (
    PRECISIONS,
    check_module,
    converted,
    randomised,
    run_module,
    with_unlike_tokens,
)
from support.stand_in import assert_fused, reference_for_kernels, rows_of_layers
from tileformer._blocks.call import Layers

timm = pytest.importorskip("timm")
gpu = pytest.mark.gpu

from timm import layers  # noqa: E402
from timm.models.vision_transformer import Block, VisionTransformer  # noqa: E402

from tileformer._conversion.timm import block as our_block  # noqa: E402
from tileformer._conversion.timm import probe  # noqa: E402

BATCH, LENGTH, WIDTH, HEADS = 3, 19, 64, 2
EVERYTHING = {"qkv_bias": True, "qk_norm": True, "init_values": 0.5}
VARIANTS = {
    "plain": {},
    "everything": EVERYTHING,
    "no-biases": {"proj_bias": False, "act_layer": layers.GELUTanh, "norm_layer": nn.LayerNorm},
    "clip": {"qkv_bias": True, "act_layer": layers.activations.QuickGELU},
    "no-affine": {
        "qk_norm": True,
        "act_layer": layers.GELU,
        "norm_layer": functools.partial(layers.LayerNorm, affine=False),
    },
}


def block_of(device="cpu", dtype=torch.float64, fused_attn=True, **options):
    block = randomised(Block(WIDTH, HEADS, 1.5, **options))
    block.attn.fused_attn, block.attn.scale = fused_attn, 0.3
    return block.to(device, dtype)


def model_of(device="cpu", dtype=torch.float64, **options):
    sizes = {"embed_dim": WIDTH, "num_heads": HEADS, "depth": 2, "num_classes": 24}
    model = randomised(VisionTransformer(16, 4, **sizes, **EVERYTHING | options))
    return with_unlike_tokens(model).to(device, dtype)


def tokens(device="cpu", dtype=torch.float64):
    return torch.randn(BATCH, LENGTH, WIDTH, device=device, dtype=dtype)


def images(device="cpu", dtype=torch.float64):
    return torch.randn(BATCH, 3, 16, 16, device=device, dtype=dtype)


def calls(device="cpu", dtype=torch.float64):
    """The arguments of each kind of call."""
    bias = torch.randn(BATCH, HEADS, LENGTH, LENGTH, device=device, dtype=dtype)
    kept = bias > 0
    kept[..., 0] = True
    padding = kept[:, :1, :1]
    masks = kept[0, 0], kept[0], padding, padding.expand(-1, -1, LENGTH, -1), bias[:, :1, :1]
    learned = bias[:1].clone().requires_grad_()
    return [{}, {"is_causal": True}, *({"attn_mask": mask} for mask in (*masks, learned))]


def assert_same(ours, stock, x, **arguments):
    results = (run_module(module, x, **arguments) for module in (ours, stock))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.fixture
def on_reference():
    with reference_for_kernels():
        yield


@pytest.fixture
def fresh_probe():
    probe._probe.cache_clear()
    yield
    probe._probe.cache_clear()


@pytest.mark.parametrize("fused_attn", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_equals_timms(variant, fused_attn, on_reference):
    stock, x = block_of(fused_attn=fused_attn, **VARIANTS[variant]), tokens()
    ours = converted(stock)
    for arguments in calls() if variant == "everything" else [{}]:
        assert_fused(ours, x, **arguments)
        assert_same(ours, stock, x, **arguments)


@pytest.mark.parametrize("fused_attn", [True, False])
def test_each_rate_acts_in_its_place_by_the_flag_that_timm_reads(fused_attn, on_reference):
    stock, x = block_of(fused_attn=fused_attn, drop_path=0.5, **EVERYTHING), tokens()
    ours = converted(stock)
    dropouts = "attn.attn_drop", "attn.proj_drop", "mlp.drop1", "mlp.drop2"
    for path in *dropouts, "drop_path1", "drop_path2":
        for trains in path, "attn":
            for block in ours, stock:
                block.eval().get_submodule(trains).training = True
                for name in *dropouts, "drop_path1", "drop_path2":
                    rate = "p" if name in dropouts else "drop_prob"
                    setattr(block.get_submodule(name), rate, float(name == path))
            assert_fused(ours, x)
            assert_same(ours, stock, x)


def test_fast_norms_are_fused(on_reference, monkeypatch):
    monkeypatch.setattr(layers.fast_norm, "_USE_FAST_NORM", True)
    stock, x = block_of(**EVERYTHING), tokens()
    assert stock.norm1._fast_norm
    assert_fused(converted(stock), x)
    assert_same(converted(stock), stock, x)


def setter(path, value):
    owner, _, name = path.rpartition(".")
    return lambda block: setattr(block.get_submodule(owner), name, copy.deepcopy(value))


def unscaled_drop_path(block):
    block.drop_path2 = layers.DropPath(0.5, scale_by_keep=False)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (setter("attn.norm", nn.LayerNorm(WIDTH).double()), "attn.norm is a LayerNorm"),
        (setter("mlp.norm", nn.Tanh()), "mlp.norm is a Tanh"),
        (setter("attn.gate", nn.Linear(WIDTH, WIDTH).double()), "attn.gate"),
        (setter("attn.sinks", nn.Parameter(torch.ones(HEADS))), "attn.sinks"),
        (setter("attn.k_norm", nn.Identity()), "only one of the queries and the keys"),
        (setter("norm2", layers.RmsNorm(WIDTH).double()), "norm2 is a RmsNorm"),
        (setter("mlp", layers.SwiGLU(WIDTH).double()), "mlp is a SwiGLU"),
        (setter("mlp.act", nn.Mish()), "activation"),
        (setter("attn", layers.Attention(WIDTH, HEADS, 8).double()), "heads do not add up"),
        (setter("ls1.inplace", True), "ls1 works in place"),
        (unscaled_drop_path, "scale_by_keep=False"),
        (lambda b: b.attn.qkv.register_forward_hook(lambda _, __, y: -y), "attn.qkv has a hook"),
    ],
)
def test_otherwise_the_children_are_called(change, reason, on_reference):
    stock, x, outputs = block_of(**EVERYTHING), tokens(), []
    ours = converted(stock)
    assert_fused(ours, x)
    for block in ours, stock:
        change(block)
        torch.manual_seed(0)
        outputs.append(block(x))
    (row,) = rows_of_layers(ours, x)
    assert row.path == "composed" and reason in row.reason
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Block, "forward"), (layers.Mlp, "forward"), (layers.drop, "drop_path")],
)
def test_a_patch_is_called(owner, name, on_reference, monkeypatch):
    stock, x = block_of(drop_path=0.1).eval(), tokens()
    ours, original = converted(stock), getattr(owner, name)
    assert_fused(ours, x)
    monkeypatch.setattr(owner, name, lambda *arguments: 2 * original(*arguments))
    assert rows_of_layers(ours, x)[0].path == "composed"
    assert_same(ours, stock, x)


def test_bad_arguments_raise_as_in_timm(on_reference):
    ours, x = converted(block_of()), tokens()
    with pytest.raises(RuntimeError, match="size"):
        ours(x, torch.zeros(LENGTH + 1, LENGTH, dtype=x.dtype))
    with pytest.raises(TypeError, match="rope"):
        ours(x, rope=x)
    with pytest.raises(ValueError, match="unpack"):
        ours(x[0])


def test_the_probe_leaves_no_trace(fresh_probe):
    block, state = block_of(), torch.get_rng_state()
    with warnings.catch_warnings(), torch.autocast("cpu"), torch.inference_mode():
        warnings.simplefilter("error")
        assert not isinstance(probe.describe_if_proved(block), str)
    assert probe._probe.cache_info().misses == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_the_probe_passes_whichever_attention_the_caller_has_chosen(fresh_probe):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        assert not isinstance(probe.describe_if_proved(block_of()), str)
        assert not torch.backends.cuda.math_sdp_enabled()


def test_the_probe_notices_another_timm(fresh_probe, monkeypatch):
    monkeypatch.setattr(layers.activations, "quick_gelu", lambda x: x * torch.sigmoid(1.7 * x))
    reason = probe.describe_if_proved(block_of(**VARIANTS["clip"]))
    assert reason == "this timm's Block differs from ours on a probe"


def test_a_model_with_checkpointing_intermediates_and_lora(on_reference):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["qkv", "fc2"], init_lora_weights=False)
    stock, x = peft.inject_adapter_in_model(config, model_of(qk_norm=False)), images()
    stock.set_grad_checkpointing()
    ours = converted(stock)
    assert_fused(ours, x)
    assert_same(ours, stock, x)
    torch.testing.assert_close(*(model.forward_intermediates(x) for model in (ours, stock)))

    with_head_norms = peft.inject_adapter_in_model(config, model_of())
    assert_fused(converted(with_head_norms), x)
    assert_same(converted(with_head_norms), with_head_norms, x)


def test_a_block_is_read_in_one_graph_that_guards_its_modules(on_reference, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(Layers, "results", lambda _, x, *__: [x + 1])
    block, x = converted(block_of(drop_path=0.5, **EVERYTHING)), tokens()
    compiled = torch.compile(block, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x, x[:, None, None, :, 0] > 0), x + 1)
    block.eval().ls1.inplace = True
    torch.testing.assert_close(compiled(x), Block.forward(block, x))


def test_convert_pickle_and_revert():
    stock, x = model_of(), images()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = tileformer.convert(copy.deepcopy(stock), save_memory=True)
    ours = pickle.loads(pickle.dumps(ours))
    assert all(type(block) is our_block.Block and block.save_memory for block in ours.blocks)
    assert_identical(ours.state_dict(), stock.state_dict())
    assert_same(ours, stock, x)
    with pytest.warns(UserWarning, match="cannot honour skip_padding in Block"):
        tileformer.convert(ours, skip_padding=True)
    assert b"tileformer" not in pickle.dumps(tileformer.revert(ours))
    assert vars(ours.blocks[0]).keys() == vars(stock.blocks[0]).keys()


def test_an_old_timm_is_left_alone(monkeypatch):
    monkeypatch.setattr(timm, "__version__", "1.0.9")
    with pytest.warns(UserWarning) as caught:
        assert type(tileformer.convert(model_of()).blocks[0]) is Block
    assert any("serves the layers of timm 1.0.26" in str(w.message) for w in caught)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_and_fx(device):
    stock, x, file = block_of(device, **EVERYTHING), tokens(device), io.BytesIO()
    torch.jit.save(torch.jit.script(converted(stock)), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(scripted(x, is_causal=True), stock(x, is_causal=True))
    traced = torch.fx.symbolic_trace(nn.Sequential(converted(stock)))
    torch.testing.assert_close(traced(x), stock(x))


@gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_block_is_accurate(variant, precision):
    dtype, autocast = PRECISIONS[precision]
    stock = block_of("cuda", dtype, variant != "clip", **VARIANTS[variant])
    check_block(stock, tokens("cuda", dtype), autocast)


def check_block(stock, x, autocast, ours=None, **arguments):
    ours = ours or converted(stock)
    # The keys' norm's bias moves a whole row of scores, so its gradient is rounding alone.
    for name, parameter in (*stock.named_parameters(), *ours.named_parameters()):
        parameter.requires_grad &= not name.endswith("k_norm.bias")
    assert_fused(ours, x, autocast=autocast, **arguments)
    check_module(stock, x, autocast=autocast, ours=ours, **arguments)


@gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_masks_are_accurate(precision):
    dtype, autocast = PRECISIONS[precision]
    for arguments in calls("cuda", dtype):
        check_block(
            block_of("cuda", dtype, **EVERYTHING), tokens("cuda", dtype), autocast, **arguments
        )


@gpu
@pytest.mark.parametrize("variant", ["plain", "everything"])
def test_a_16_bit_stream_under_autocast_has_timms_dtype(variant):
    stock = block_of("cuda", torch.float32, **VARIANTS[variant])
    check_block(stock, tokens("cuda", torch.bfloat16), torch.bfloat16)


@gpu
@pytest.mark.parametrize("way", ["plain", "save_memory", "checkpointing", "lora", "fast-norm"])
def test_a_model_is_accurate(way, monkeypatch):
    monkeypatch.setattr(layers.fast_norm, "_USE_FAST_NORM", way == "fast-norm")
    stock = model_of("cuda", torch.float32, qk_norm=way != "lora")
    stock.set_grad_checkpointing(way == "checkpointing")
    if way == "lora":
        peft = pytest.importorskip("peft")
        targets = ["qkv", "attn.proj", "fc1", "fc2"]
        config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
        peft.inject_adapter_in_model(config, stock)
    ours = tileformer.convert(copy.deepcopy(stock), save_memory=way == "save_memory")
    check_block(stock, images("cuda", torch.float32), torch.bfloat16, ours)


@gpu
def test_a_compiled_model_is_fused_and_accurate():
    torch.compiler.reset()
    stock, counter = model_of("cuda", torch.float32), CompileCounterWithBackend("aot_eager")
    for block in stock.blocks:
        block.attn.k_norm.bias.requires_grad = False
    ours = converted(stock)
    ours.compile(backend=counter, fullgraph=True)
    check_module(stock, images("cuda", torch.float32), autocast=torch.bfloat16, ours=ours)
    targets = [str(node.target) for node in counter.graphs[-1].graph.nodes]
    assert sum(target.startswith("tileformer.") for target in targets) == len(ours.blocks)


@gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_drop_path_has_its_rate_and_drops_whole_samples_independently(autocast):
    batch, rates = 16384, torch.tensor([0.25, 0.4], device="cuda")
    block = block_of("cuda", torch.float32, init_values=1.0, drop_path=0.5)
    block.drop_path1.drop_prob, block.drop_path2.drop_prob = rates.tolist()
    with torch.no_grad():  # each branch adds 1, to a feature of its own
        for index, linear in enumerate((block.attn.proj, block.mlp.fc2)):
            linear.weight.zero_()
            linear.bias.zero_()[index] = 1
        block.ls1.gamma.fill_(1), block.ls2.gamma.fill_(1)
    ours, x = converted(block), torch.randn(batch, 3, WIDTH, device="cuda")
    assert_fused(ours, x, autocast=autocast)
    with torch.autocast("cuda", autocast, enabled=autocast is not None):
        factors = torch.cat([(ours(x) - x)[..., :2] for _ in range(2)], -1)  # of two calls

    kept, keeps = factors[:, 0] > 0.5, 1 - rates.repeat(2)
    expected = (kept / keeps)[:, None].expand_as(factors)
    torch.testing.assert_close(factors, expected, rtol=0.01, atol=1e-5)
    limit = 5 * batch**-0.5  # five standard errors
    assert (kept.float().mean(0) - keeps).abs().max() < limit / 2
    neighbours = torch.cat([kept, kept.roll(1, 0), kept.roll(32, 0)], 1).float()
    assert (neighbours.T.corrcoef() - torch.eye(12, device="cuda")).abs().max() < limit


@gpu
@pytest.mark.parametrize("way", ["save_memory", "checkpointing"])
def test_recomputation_replays_drop_path_and_dropout(way):
    rates = {"drop_path_rate": 0.5, "proj_drop_rate": 0.2, "attn_drop_rate": 0.2}
    plain = converted(model_of("cuda", torch.float32, **rates))
    other = tileformer.convert(copy.deepcopy(plain), save_memory=way == "save_memory")
    other.set_grad_checkpointing(way == "checkpointing")
    x, results = images("cuda", torch.float32).repeat(4, 1, 1, 1), []
    for model in plain, other:
        assert_fused(model, x)
        torch.manual_seed(1)
        results.append(run_module(model, x))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
