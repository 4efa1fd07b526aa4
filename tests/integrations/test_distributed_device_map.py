"""accelerate's `device_map`, which wraps the `forward` of every module that has a parameter."""

import copy

import pytest
import torch

import tileformer
from sharded.models import layers_of, padded_batch, stock_model, with_lora
from sharded.run import first_of, weighted_sum
from support.huggingface import fusing, with_key_biases_joined
from tileformer._diagnostics.explain import recorded_choices

accelerate = pytest.importorskip("accelerate")


def dispatch(model, device, away, folder, **options):
    """Puts the module `away` on the disk, and all else on the device."""

    def places(module, path):
        if module is away or not any(inner is away for inner in module.modules()):
            yield path, "disk" if module is away else 0 if device == "cuda" else "cpu"
            return
        for name, child in module.named_children():
            yield from places(child, f"{path}.{name}".lstrip("."))

    device_map = dict(places(model, ""))
    return accelerate.dispatch_model(model, device_map, offload_dir=folder, **options)


def results(model, name, device):
    """With the layers' choices. An offloaded parameter has no gradient."""
    torch.manual_seed(1)
    inputs, real = padded_batch(name, device)
    with fusing(device), recorded_choices() as choices:
        output = first_of(model(**inputs)) * real[..., None]
        weighted_sum(output).backward()
    found = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    layers = [choices.get(id(layer)) for layer in layers_of(model)]
    return with_key_biases_joined(found | {"output": output.detach()}), layers


def assert_same(ours, stock):
    assert len(ours) > 2
    for name, x in ours.items():
        assert (x - stock[name]).abs().max() <= 1e-4 * stock[name].abs().max(), name


@pytest.mark.parametrize("is_late", [False, True], ids=["early", "late"])
@pytest.mark.parametrize("name", ["Llama", "Llama lora", "Qwen3", "Bert", "GPT2", "timm", "Block"])
def test_placed_layers_are_fused_and_offloaded_ones_right(device, name, is_late, tmp_path):
    name, _, lora = name.partition(" ")
    stock = with_lora(stock_model(name, device)) if lora else stock_model(name, device)
    model = copy.deepcopy(stock) if is_late else tileformer.convert(copy.deepcopy(stock))
    dispatch(model, device, layers_of(model)[1], tmp_path)
    assert all("forward" in vars(m) for m in layers_of(model)[0].modules() if m.state_dict())
    found, (placed, offloaded) = results(tileformer.convert(model), name, device)
    assert_same(found, results(stock, name, device)[0])
    assert (placed.path, offloaded.path) == ("fused", "composed")
    assert offloaded.reason.endswith("is offloaded")
    assert all(p.is_meta for p in layers_of(model)[1].parameters())


def test_a_layer_that_is_loaded_whole_is_fused(device, tmp_path):
    stock = stock_model("Transformer", device)
    model = tileformer.convert(copy.deepcopy(stock))
    layer = layers_of(model)[1]
    dispatch(model, device, layer, tmp_path, preload_module_classes=[type(layer).__name__])
    found, layers = results(model, "Transformer", device)
    assert_same(found, results(stock, "Transformer", device)[0])
    assert [choice.path for choice in layers] == ["fused", "fused"]


def test_a_hook_that_starts_to_offload_is_noticed(device, tmp_path):
    stock = stock_model("Llama", device)
    model = tileformer.convert(copy.deepcopy(stock))
    dispatch(model, device, layers_of(model)[1], tmp_path)
    assert results(model, "Llama", device)[1][0].path == "fused"
    linear = layers_of(model)[0].mlp.up_proj
    linear._hf_hook.offload = True
    linear._hf_hook.init_hook(linear)
    found, layers = results(model, "Llama", device)
    assert_same(found, results(stock, "Llama", device)[0])
    assert layers[0].path == "composed"


@pytest.mark.parametrize("change", ["subclass", "wrapped before", "wrapped after"])
def test_any_other_wrapper_is_called(device, change):
    class Doubling(accelerate.hooks.AlignDevicesHook):
        def post_forward(self, module, output):
            return 2 * output

    def double(module):
        forward = module.forward
        module.forward = lambda x: 2 * forward(x)

    stock = stock_model("Llama", device)
    model = tileformer.convert(copy.deepcopy(stock))
    double(layers_of(stock)[0].mlp.up_proj)
    linear = layers_of(model)[0].mlp.up_proj
    if change == "wrapped before":
        double(linear)
    hook = Doubling if change == "subclass" else accelerate.hooks.AlignDevicesHook
    accelerate.hooks.add_hook_to_module(linear, hook(device))
    if change == "wrapped after":
        double(linear)
    found, layers = results(model, "Llama", device)
    assert_same(found, results(stock, "Llama", device)[0])
    assert layers[0].reason == "mlp.up_proj has a patched forward"


def test_generate_on_a_device_map(device, tmp_path):
    stock = stock_model("Llama", device).eval()
    stock.save_pretrained(tmp_path / "model")
    placed = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(placed, 0 if device == "cuda" else "cpu")
    places["model.layers.1"] = "cpu" if device == "cuda" else "disk"
    model = type(stock).from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offloaded"
    )
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(4, 50, (2, 7), device=device)
    with fusing(device), recorded_choices() as choices:
        found = tileformer.convert(model).generate(prompt, **options)
    expected = stock.generate(prompt, **options)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert [choices[id(layer)].path for layer in layers_of(model)] == ["fused", "composed"]
