"""What a release stored still opens, and what it made public is still there.

Each folder here was written by the release that it is named after. Never write one again: a file
that stops opening needs a migration.
"""

import importlib
import inspect
import json
import types
import zipfile
from pathlib import Path

import pytest
import torch

import tileformer
from support.accuracy import assert_identical

FOLDER = Path(__file__).with_name("525a209")
SIGNATURES = json.loads((FOLDER / "signatures.json").read_bytes())
MODULES = {
    "LayerNorm": lambda: tileformer.LayerNorm(16),
    "MultiheadAttention": lambda: tileformer.MultiheadAttention(
        16, 2, add_bias_kv=True, kdim=8, vdim=8, batch_first=True
    ),
    "TransformerEncoderLayer": lambda: layer(
        activation="gelu", norm_first=True, skip_padding=True, save_memory=True
    ),
    "TransformerEncoder": lambda: tileformer.TransformerEncoder(
        layer(), 2, tileformer.LayerNorm(16)
    ),
    "BertModel": lambda: bert(),
}
CACHES = {
    "int4": {},
    "int4-plain": {"groups": 1, "rotate": False, "centre": False},
    "half": {"bits": 16},
}
PROGRAMS = ["layers", "layers-decomposed", "kernels", "kernels-decomposed", "decoding"]


def layer(**options):
    return tileformer.TransformerEncoderLayer(16, 2, 24, batch_first=True, **options)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 8}
    config = transformers.BertConfig(
        vocab_size=20, num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    return tileformer.convert(transformers.BertModel(config), skip_padding=True)


def load(name, device="cpu"):
    return torch.load(FOLDER / name, map_location=device, weights_only=name.endswith(".pt"))


@torch.no_grad()
def assert_as_released(function, name, device, tolerance):
    call = load("calls.pt", device)[name]
    output = function(**call["arguments"])
    output = output if torch.is_tensor(output) else output[0]
    torch.testing.assert_close(output, call["output"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", MODULES)
def test_state_dicts(device, name):
    module, state = MODULES[name]().eval(), load("state_dicts.pt")[name]
    module.load_state_dict(state)
    assert list(module.state_dict()) == list(state)
    assert_as_released(module.to(device), name, device, 2e-5)


@pytest.mark.parametrize("name", MODULES)
def test_pickled_modules(device, name):
    module = load(f"{name}.pickle", device)
    assert [type(m) for m in module.modules()] == [type(m) for m in MODULES[name]().modules()]
    assert_as_released(module, name, device, 2e-5)
    assert not any("tileformer" in type(m).__module__ for m in tileformer.revert(module).modules())


def tensors_of(state):
    return {name: value.cpu() for name, value in state.items() if torch.is_tensor(value)}


@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_caches(device, name, form):
    state = load("cache_states.pt")[name]
    if form == "pickle":
        cache = load(f"KVCache-{name}.pickle", device)
    else:
        cache = tileformer.KVCache(2, 2, 24, 1, 48, device=device, **CACHES[name])
        cache.load_state_dict(state)
    assert_identical(tensors_of(cache.state_dict()), tensors_of(state))
    assert_as_released(cache.attend, f"KVCache-{name}", device, 0.03)  # two steps of bfloat16
    assert cache[1].lengths.tolist() == [22, 11]


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_exported_programs(name):
    call = load("program_calls.pt", "cuda")[name]
    module = torch.export.load(FOLDER / f"{name}.pt2").module()
    with torch.set_grad_enabled(bool(call["gradients"])):
        outputs = module(*call["inputs"])
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    tolerance = 2e-3 if name == "decoding" else 1e-4
    torch.testing.assert_close(outputs, call["outputs"], atol=tolerance, rtol=tolerance)
    if call["gradients"]:
        sum(output.sin().sum() for output in outputs).backward()
        gradients = {name: parameter.grad for name, parameter in module.named_parameters()}
        torch.testing.assert_close(gradients, call["gradients"], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_programs_operators_take_their_arguments(name):
    """What can be told of a program without the GPU that its weights load to."""
    with zipfile.ZipFile(FOLDER / f"{name}.pt2") as archive:
        (member,) = (path for path in archive.namelist() if path.endswith("models/model.json"))
        nodes = json.loads(archive.read(member))["graph_module"]["graph"]["nodes"]
    ours = [node for node in nodes if node["target"].startswith("torch.ops.tileformer.")]
    assert ours
    for node in ours:
        schema = getattr(torch.ops.tileformer, node["target"].split(".")[3]).default._schema
        assert [a["name"] for a in node["inputs"]] == [a.name for a in schema.arguments]


@pytest.mark.parametrize(
    "schema", (FOLDER / "schemas.txt").read_text().splitlines(), ids=lambda s: s.split("(")[0]
)
def test_schemas(schema):
    name = schema.split("(")[0].removeprefix("tileformer::")
    assert str(getattr(torch.ops.tileformer, name).default._schema) == schema


def parameters_of(function):
    """Name, kind and default, from the code: `__signature__` leaves out some keywords."""
    function = getattr(function, "__func__", function)
    function = inspect.unwrap(function, stop=lambda f: "__signature__" in vars(f))
    bare = types.FunctionType(function.__code__, {}, None, None, function.__closure__)
    bare.__defaults__, bare.__kwdefaults__ = function.__defaults__, function.__kwdefaults__

    def shown(default):
        return default.__name__ if inspect.isfunction(default) else repr(default)

    return [
        [p.name, p.kind.name, None if p.default is p.empty else shown(p.default)]
        for p in inspect.signature(bare).parameters.values()
    ]


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    """A signature may gain defaults, and keyword-only parameters that have them. Nothing else."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    released = SIGNATURES[path]
    if released is None:  # an attribute or a property
        assert not callable(found)
        return
    now = [[*p[:2], None] if [*p[:2], None] in released else p for p in parameters_of(found)]
    kept = [p for p in now if p in released or p[1] != "KEYWORD_ONLY" or not p[2]]
    assert kept == released
