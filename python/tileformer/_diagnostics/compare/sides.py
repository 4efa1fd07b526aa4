"""A model as stock PyTorch runs it, and as tileformer does, each for the length of a block."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from ..._conversion.convert import REPLACEMENTS, convert_quietly, revert
from ..._dispatch.controls import changed
from ..._modules.block import TransformerBlock
from ..._modules.block_parts import BlockAttention
from ..._runtime import internals
from ..explain import layers_with_fp8
from .snapshot import attributes_restored, tensors_aliased

Side = Callable[[nn.Module], AbstractContextManager[None]]


@contextlib.contextmanager
def ours(model: nn.Module) -> Iterator[None]:
    with attributes_restored(model), tensors_aliased(model):
        convert_quietly(model)
        yield


@contextlib.contextmanager
def without_fp8(model: nn.Module) -> Iterator[None]:
    with ours(model):
        for layer in layers_with_fp8(model):
            layer.fp8 = False
        yield


@contextlib.contextmanager
def stock(model: nn.Module) -> Iterator[None]:
    with attributes_restored(model), tensors_aliased(model), contextlib.ExitStack() as stack:
        revert(model)
        for block in model.modules():
            if isinstance(block, TransformerBlock):  # which has no stock class to become
                block.skip_padding = block.fp8 = False
        for theirs, own in REPLACEMENTS.items():  # for subclasses, which `revert` leaves
            stack.enter_context(changed("forward", theirs.forward, own))
        stack.enter_context(no_kernels())
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                "compare ran out of memory on the stock side. Use a smaller batch, or free the "
                "model's gradients first."
            ) from error


@contextlib.contextmanager
def no_kernels() -> Iterator[None]:
    """Whatever still calls tileformer, such as `functional`, gets PyTorch's operators."""
    with changed("strict", False), changed("stock_only", True):
        yield


@contextlib.contextmanager
def fast_path_off() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def uncompiled() -> AbstractContextManager[Any]:
    """Compiling both sides would take minutes, and use up the model's recompilations."""
    if not internals.is_compiler_imported():
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def is_compiled(model: nn.Module) -> bool:
    return any(map(internals.is_compiled, model.modules()))


def turn_off_dropout(model: nn.Module, *, by_eval: bool) -> bool:
    """Within a side. Returns whether there was any.

    `by_eval` also reaches dropout that is called as a function. Some modules go on training even
    so: cuDNN's RNNs have no backward otherwise, and checkpointing may be what makes the model fit.
    """
    found = False
    for module in model.modules():
        state = vars(module)
        if not state.get("training"):
            continue
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            found |= module.dropout > 0
            module.dropout = 0.0
        elif isinstance(module, BlockAttention):
            found |= module.attention_dropout > 0
            module.attention_dropout = 0.0
        elif isinstance(module, internals.AnyDropout):
            found |= module.p > 0
            module.training = False
        elif by_eval and not isinstance(module, internals.AnyRunningNorm):
            state["training"] = bool(state.get("gradient_checkpointing"))
    return found
