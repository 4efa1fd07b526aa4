"""A step of a whole model, as each contender runs it."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tileformer

from ..device import DEVICE, ON_GPU
from ..results import IN_A_GRAPH
from .cases import Case
from .stock import Batch, stock_model

PEERS = ("eager", "compiled-graph", "compiled-layers", "liger")
COMPILED = ("compiled-graph", "compiled-layers")
GRAPHED = (IN_A_GRAPH, "compiled-graph")  # these are timed as one CUDA graph

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Contender:
    def __init__(self, name: str, case: Case, batches: Sequence[Batch]) -> None:
        self.case, self.model = case, stock_model(case)
        self._call: Callable[[Batch], Tensor] = self.model
        self._patches: Context = contextlib.nullcontext
        self._own_gradient: Tensor | None = None  # for a backward that overwrites it
        if name in ("tileformer", "fp8"):
            packs = case.lengths is not None
            tileformer.convert(self.model.model, skip_padding=packs, fp8=name == "fp8")
        elif name == IN_A_GRAPH:  # a graph has one shape, so it cannot skip padding
            tileformer.convert(self.model.model)
        elif name == "compiled-graph":
            self._call = torch.compile(self.model, dynamic=False)
        elif name == "compiled-layers":
            _compile_layers(self.model)
        elif name == "torchao":
            _compile_layers(apply_torchao(self.model))
        elif name == "liger":
            self._patches = _apply_liger(case, self.model.model)
            self._own_gradient = torch.empty(0, dtype=case.dtype, device=DEVICE)
        if case.fine_tune and name in (*COMPILED, *GRAPHED):
            self._call = _at_one_length(self._call, case.seq, self.model.model)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        self._batches = itertools.cycle(batches)
        self._optimizer: torch.optim.Optimizer | None = None
        if case.fine_tune:  # fused, as transformers' Trainer has it
            in_a_graph = ON_GPU and name in GRAPHED
            self._optimizer = torch.optim.AdamW(
                self.trained, 2e-5, fused=True, capturable=in_a_graph
            )

    def passes(self, batch: Batch) -> Tensor:
        """Returns the output, and in training leaves the gradients in the parameters."""
        training = not self.case.infer
        if training:
            (self._optimizer or self.model).zero_grad()
        with self._patches(), self.case.autocast(), torch.set_grad_enabled(training):
            output = self._call(batch)
        if training:
            output.backward(self._gradient_for(output) if output.ndim else None)
        return output.detach()

    def _gradient_for(self, output: Tensor) -> Tensor:
        gradient = _output_gradient(output.shape, output.dtype)
        if self._own_gradient is None:
            return gradient
        return self._own_gradient.resize_as_(gradient).copy_(gradient)

    def why_not_fused(self, batch: Batch) -> list[str | None]:
        """For each layer, in the mode that is timed: None if it is fused."""
        with self.case.autocast(), torch.set_grad_enabled(not self.case.infer):
            rows = tileformer.explain(self.model, batch)
        reasons = {row.name: None if row.path == "fused" else row.reason for row in rows}
        return [reasons.get(path, "explain has no row for it") for path in layers_of(self.model)]

    def step(self) -> None:
        self.passes(next(self._batches))
        if self._optimizer:
            self._optimizer.step()


@functools.cache
def _output_gradient(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator(DEVICE).manual_seed(2)
    return torch.randn(shape, generator=generator, device=DEVICE).to(dtype)


def _at_one_length(
    call: Callable[[Batch], Tensor], length: int, model: Any
) -> Callable[[Batch], Tensor]:
    """Pads every batch to that length, so that it compiles once and can be one CUDA graph."""
    fills = {"input_ids": model.config.pad_token_id, "attention_mask": 0}

    def padded(batch: Batch) -> Tensor:
        more = 0, length - batch["input_ids"].size(1)
        return call(batch | {name: F.pad(batch[name], more, value=fills[name]) for name in fills})

    return padded


def applies(peer: str, case: Case, notes: list[str]) -> bool:
    """If not, a note says why."""
    if peer != "liger" or _liger_patcher(case) is not None:
        return True
    is_installed = importlib.util.find_spec("liger_kernel") is not None
    notes.append(f"Liger {'has no patches for the model' if is_installed else 'is not installed'}")
    return False


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """By their paths."""
    layers = {
        f"{path}.{name}": layer
        for path, module in model.named_modules()
        if path.rpartition(".")[2] in ("layers", "layer", "h", "blocks")
        and isinstance(module, nn.ModuleList | nn.Sequential)
        for name, layer in module.named_children()
    }
    if not layers:
        raise LookupError("found no layers")
    return layers


def _compile_layers(model: nn.Module) -> None:
    for path, layer in layers_of(model).items():
        stack, _, name = path.rpartition(".")
        setattr(model.get_submodule(stack), name, torch.compile(layer, dynamic=False))


def apply_torchao(model: nn.Module) -> nn.Module:
    """Every `nn.Linear` in FP8, with a scale for each tensor, which is its fastest recipe."""
    float8 = importlib.import_module("torchao.float8")
    recipe = float8.Float8LinearConfig.from_recipe_name("tensorwise")
    return float8.convert_to_float8_training(model, config=recipe)


def _liger_patcher(case: Case) -> Callable[..., None] | None:
    if importlib.util.find_spec("liger_kernel") is None:
        return None
    patchers = importlib.import_module("liger_kernel.transformers.monkey_patch")
    return getattr(patchers, f"apply_liger_kernel_to_{case.kind}", None)


def _apply_liger(case: Case, model: Any) -> Context:
    """Liger also patches the family's module, which all contenders share.

    Those patches are undone here. The context that is returned puts them back for a call.
    """
    patcher = _liger_patcher(case)
    if patcher is None:
        raise LookupError(f"Liger Kernel does not serve {case.kind}")
    base = model.get_base_model() if case.lora else model
    family = sys.modules[type(base).__module__]
    before = dict(vars(family))
    try:
        patcher(model=base, fused_linear_cross_entropy=False)  # there is no language-model head
        patches = {k: v for k, v in vars(family).items() if v is not before.get(k)}
    finally:
        vars(family).update(before)
    return functools.partial(mock.patch.multiple, family, **patches)
