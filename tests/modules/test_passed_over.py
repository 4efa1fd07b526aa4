"""`convert` and `explain` say what they cannot do, and wrappers on an instance hide nothing."""

import copy
import warnings

import pytest
import torch
from torch import nn

import tileformer
from support.huggingface import build, inputs_for, transformers
from support.layers import stock_layer

accelerate = pytest.importorskip("accelerate")


def warnings_of(model, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tileformer.convert(model, **options)
    assert all(warning.filename == __file__ for warning in caught)
    return [str(warning.message).removeprefix("tileformer.convert ") for warning in caught]


def tiny(family, **sizes):
    config = transformers.AutoConfig.for_model(family, vocab_size=50, **sizes)
    return transformers.AutoModel.from_config(config)


def olmo():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    return tiny("olmo", num_hidden_layers=2, **sizes)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(64, 4), nn.LayerNorm(64)
        self.mlp = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 64))

    def forward(self, x):
        return self.mlp(self.norm(x + self.attention(x, x, x)[0]))


class Custom(nn.TransformerEncoderLayer):
    pass


class Decoding(nn.TransformerDecoderLayer):
    pass


def test_a_model_with_nothing_to_convert():
    unknown = "OlmoDecoderLayer (2), because tileformer does not know its class"
    assert warnings_of(model := olmo(), skip_padding=True) == [
        "found nothing to convert in OlmoModel",
        f"leaves {unknown}",
        f"cannot honour skip_padding in {unknown}",
    ]
    assert [*tileformer.explain(model, torch.ones(1, 3, dtype=torch.long))] == [
        (f"layers.{i}", "OlmoDecoderLayer", "stock", "", "tileformer does not know its class")
        for i in range(2)
    ]
    assert warnings_of(nn.Linear(2, 2), save_memory=True) == [
        "found nothing to convert in Linear",
        "found no layer for save_memory in Linear",
    ]


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (Block, "Block (1), because tileformer does not know"),
        (lambda: Custom(64, 4), "Custom (1), because it is a subclass of TransformerEncoderLayer"),
        (lambda: Decoding(64, 4), "Decoding (1), because it is a subclass of TransformerDecoderL"),
        (lambda: build("Bert", "cpu", is_decoder=True), "BertLayer (2), because it is a decoder"),
        (lambda: tiny("openai-gpt", n_embd=32, n_layer=2, n_head=2), "Block (2)"),
        (lambda: tiny("umt5", d_model=32, d_kv=8, d_ff=48, num_layers=1), "UMT5Block (2)"),
    ],
)
def test_layers_that_are_passed_over_are_named(make, left):
    (message,) = (m for m in warnings_of(make()) if not m.startswith("found nothing"))
    assert message.startswith(f"leaves {left}")


def test_explain_gives_such_a_layer_the_path_of_its_children(device):
    model = nn.Sequential(Block(), Custom(64, 4)).to(device)
    warnings_of(model)
    rows = {
        row.name: row for row in tileformer.explain(model, torch.randn(5, 2, 64, device=device))
    }
    assert {rows[name].path for name in "01"} == {"composed" if device == "cuda" else "stock"}
    assert rows["1"].reason == "it is a subclass of TransformerEncoderLayer"


@pytest.mark.parametrize("family", ["Bert", "Roberta", "DistilBert", "ViT", "torch"])
def test_what_converts_whole_gives_no_warning(family):
    stack = nn.TransformerEncoder(stock_layer("cpu"), 2)
    model = nn.Sequential(nn.Embedding(9, 64), stack) if family == "torch" else build(family, "cpu")
    for _ in range(2):
        assert warnings_of(model, skip_padding=True, save_memory=True) == []


def test_an_option_that_gains_nothing():
    layer = stock_layer("cpu", activation=torch.tanh)
    assert warnings_of(layer) == []
    assert warnings_of(layer, save_memory=True) == [
        "cannot honour save_memory in TransformerEncoderLayer (1), "
        "because the activation is hooked or not recognised"
    ]
    bert = build("Bert", "cpu", attn_implementation="eager", output_attentions=True)
    (message,) = warnings_of(bert, skip_padding=True)
    assert message.startswith("cannot honour skip_padding in BertLayer (2), because output_atten")


def test_a_mask_that_cannot_be_skipped(device):
    model = tileformer.convert(build("Bert", device), skip_padding=True)
    inputs = inputs_for("Bert", device)
    inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None].repeat(1, 1, 17, 1)
    with pytest.warns(UserWarning, match="not skipping padding"):
        model(**inputs)


def call(model, device):
    torch.manual_seed(1)
    if isinstance(model, nn.TransformerEncoder):
        return (torch.randn(2, 9, 64, device=device),), {}
    return (), inputs_for("Bert", device)


def first_output(model, device):
    args, kwargs = call(model, device)
    output = model(*args, **kwargs)
    return output if torch.is_tensor(output) else output[0]


def stock_model(library, device):
    if library == "torch":
        return nn.TransformerEncoder(stock_layer(device), 2)
    return build("Bert", device)


def layers_of(model):
    return [m for m in model.modules() if type(m).__name__.endswith(("EncoderLayer", "BertLayer"))]


each_library = pytest.mark.parametrize("library", ["torch", "transformers"])


@each_library
def test_accelerates_hooks_do_not_hide_the_conversion(device, library):
    model = stock_model(library, device)
    expected = first_output(model, device)
    for layer in layers_of(model):
        accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook(device))
    assert warnings_of(model) == []
    args, kwargs = call(model, device)
    rows = [row for row in tileformer.explain(model, *args, **kwargs) if "Layer" in row.module[-5:]]
    reason = "the kernels serve this call" if device == "cuda" else "the input is on cpu"
    assert [row.reason[: len(reason)] for row in rows] == [reason] * 2
    torch.testing.assert_close(first_output(model, device), expected, atol=1e-4, rtol=1e-4)


def wrap(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs)


@each_library
def test_a_wrapper_that_does_hide_it_is_reported(library):
    model = stock_model(library, "cpu")
    wrap(layers_of(model)[0])
    (message,) = warnings_of(model)
    assert message.endswith("Layer (1), because the instance has a forward of its own")
    args, kwargs = call(model, "cpu")
    rows = [row for row in tileformer.explain(model, *args, **kwargs) if "Layer" in row.module[-5:]]
    assert "forward of its own" in rows[0].reason and "forward of its own" not in rows[1].reason


@each_library
@pytest.mark.parametrize("wrapper", ["cpu_offload", "closures"])
def test_revert_under_wrappers(device, library, wrapper):
    stock = stock_model(library, device)
    model = tileformer.convert(copy.deepcopy(stock))
    if wrapper == "cpu_offload":
        preloaded = ["MultiheadAttention"]  # which reads its out_proj, and never calls it
        accelerate.cpu_offload(model, torch.device(device), preload_module_classes=preloaded)
    else:
        for module in model.modules():
            wrap(module)
    outputs = (first_output(twin, device) for twin in (tileformer.revert(model), stock))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
