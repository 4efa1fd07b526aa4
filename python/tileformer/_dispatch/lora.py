"""Reading PEFT's `lora.Linear`. PEFT is never imported: whoever has such a module has done that."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._blocks.description import Adapter
from .._runtime.internals import member
from .._runtime.tracing import as_constant, untraced
from .children import DROPOUTS, IDENTITIES, LINEARS, PlainClasses, difference
from .patches import unpatched
from .probing import Draw, run_probe
from .reading import at_path, rate

BASE = "base_layer"  # the child that has the weight
_HOME = "peft.tuners.lora.layer"
_DROPOUTS = DROPOUTS | IDENTITIES
_PROBED_WIDTH = 4


@untraced
def is_lora(cls: type) -> bool:
    return cls is getattr(sys.modules.get(_HOME), "Linear", False)


def read_lora(
    layer: nn.Module, path: str, part: int, classes: PlainClasses, transposed: bool
) -> tuple[Adapter, ...] | str:
    """The adapters that its next call would add; or the reason why it must be called."""
    module = at_path(layer, path)
    cls, base = type(module), member(module, BASE)
    if change := difference(module, {cls: cls.forward if _is_pefts(cls.forward) else None}):
        return f"{path} {change}"
    if change := difference(base, classes):
        return f"{path}.{BASE} {change}"
    return _disagreement(type(base), transposed) or _adapters(module, path, part, transposed)


@untraced
def _is_pefts(forward: Any) -> bool:
    return unpatched(forward) is not None


def _adapters(module: Any, path: str, part: int, transposed: bool) -> tuple[Adapter, ...] | str:
    if module.merged_adapters and module.disable_adapters:
        return f"{path} is disabled and merged, so PEFT is about to unmerge it"
    if module.merged_adapters or module.disable_adapters:
        return ()
    names = module.active_adapters
    if not isinstance(names, (list, tuple)) or len(set(names)) < len(names):
        return f"{path}'s active adapters are not a list of distinct names"
    adapters = []
    for name in names:
        if name in module.lora_A:
            adapter = _adapter(module, name, path, part, transposed)
            if isinstance(adapter, str):
                return adapter
            adapters.append(adapter)
    return tuple(adapters)


def _adapter(module: Any, name: str, path: str, part: int, transposed: bool) -> Adapter | str:
    if name in module.lora_variant:
        kind = type(module.lora_variant[name]).__name__
        return f"{path} has a variant of LoRA, {kind}"
    if not module.cast_input_dtype_enabled:
        return f"{path} does not cast its input to its adapters' dtype"
    for owner, classes in ("lora_A", LINEARS), ("lora_B", LINEARS), ("lora_dropout", _DROPOUTS):
        if change := difference(at_path(module, f"{owner}.{name}"), classes):
            return f"{path}.{owner}.{name} {change}"
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if down.bias is not None or up.bias is not None:
        return f"{path} has an adapter with a bias (lora_bias)"
    rank, shape = down.weight.size(0), tuple(member(module, BASE).weight.shape)
    outputs, inputs = shape[::-1] if transposed else shape
    if not rank or (down.weight.shape, up.weight.shape) != ((rank, inputs), (outputs, rank)):
        return f"{path} has an adapter whose shapes do not match its weight's"
    scale = module.scaling[name]
    if not isinstance(scale, (int, float)):
        return f"{path} has a scaling that is not a float"
    if getattr(dropout, "inplace", False):
        return f"{path} has a dropout that works in place"
    weights = f"{path}.lora_A.{name}.weight", f"{path}.lora_B.{name}.weight"
    dropping = rate(dropout) if isinstance(dropout, nn.Dropout) else 0.0
    return Adapter(part, *weights, int(rank), as_constant(scale), dropping)


@untraced
def _disagreement(base: Any, transposed: bool) -> str | None:
    return _probe(base, transposed)


@functools.cache
def _probe(base: type[nn.Module], transposed: bool) -> str | None:
    """Whether the installed PEFT computes what is read here, around a tiny new `base`."""
    return run_probe("this PEFT's lora.Linear", functools.partial(_agrees, base, transposed))


def _agrees(base: type[nn.Module], transposed: bool, draw: Draw) -> bool:
    layer: Any = _on_meta(base, transposed)
    layer.load_state_dict({n: draw(*t.shape) for n, t in layer.named_parameters()}, assign=True)
    module, x, factors = layer.linear, draw(3, _PROBED_WIDTH), draw(3, _PROBED_WIDTH)
    dropout = module.lora_dropout["b"]
    for _ in _states(module):
        dropout.train()
        adapters = _adapters(module, "linear", 0, transposed)
        if isinstance(adapters, str):
            raise TypeError(adapters)
        expected = member(module, BASE)(x)
        for adapter in adapters:
            down, up = at_path(layer, adapter.down), at_path(layer, adapter.up)
            expected += adapter.scale * (x * factors if adapter.dropout else x) @ down.T @ up.T
        # Known factors show where the dropout acts, and draw nothing.
        with dropout.eval().register_forward_hook(lambda _, __, y: y * factors):
            if not torch.allclose(module(x), expected):
                return False
    return True


def _on_meta(base: type[nn.Module], transposed: bool) -> nn.Module:
    """A holder of `linear`, with adapters "a" and "b". There, initialising draws nothing."""
    peft, layer = sys.modules["peft"], nn.Module()
    options = {"target_modules": ["linear"], "lora_alpha": 5, "fan_in_fan_out": transposed}
    with torch.device("meta"):
        layer.linear = base(_PROBED_WIDTH, _PROBED_WIDTH)
        for name, rank, dropout in ("a", 2, 0.0), ("b", 3, 0.5):
            config = peft.LoraConfig(r=rank, lora_dropout=dropout, use_rslora=rank == 3, **options)
            peft.inject_adapter_in_model(config, layer, name)
            vars(layer).pop("peft_config", None)  # or PEFT warns of the second adapter
    return layer


def _states(module: Any) -> Iterator[None]:
    """Pauses in each state that the reader tells apart."""
    module.set_adapter("b")
    yield
    module.set_adapter(["a", "b"])
    module.set_scale("a", 0.5)
    yield
    module.enable_adapters(False)
    yield
    module.enable_adapters(True)
    module.merge(adapter_names=["a"])
    yield
