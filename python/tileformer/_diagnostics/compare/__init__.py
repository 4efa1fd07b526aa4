"""`compare`: the user's own model on stock PyTorch and on tileformer."""

import sys
from typing import Any

from torch import nn

from ..._conversion.convert import check_model
from ..._decoding.cache import KVCache
from ..explain import layers_with_fp8
from . import cost, sides
from .agreement import Agreement
from .result import Comparison, Figures
from .snapshot import Generators, Values
from .step import Step


def compare(model: nn.Module, /, *args: Any, **kwargs: Any) -> Comparison:
    """Runs `model(*args, **kwargs)` on stock PyTorch and on tileformer, with the backward if any.

    The result prints as a table, and has `output_difference`, `gradient_difference`, `seconds` and
    `peak_bytes`. The model, its gradients, the arguments and the generators are left as they were.
    If the model has `fp8`, the table also has every figure without it.
    """
    _check(model, (*args, *kwargs.values()))
    step, values, generators = Step(model, args, kwargs), Values(model), Generators()
    own = [sides.ours, sides.without_fp8] if layers_with_fp8(model) else [sides.ours]
    agreement, raced = Agreement(step, values, generators), [sides.stock, *own]
    try:
        with sides.uncompiled():
            differences = agreement.measure(own)
            seconds, peaks = cost.seconds(step, raced), cost.peak_bytes(step, raced)
    finally:
        generators.restore()
        values.restore()
    notes = agreement.notes
    if sides.is_compiled(model):
        notes.append("Both sides ran without torch.compile.")
    ours, *others = (
        Figures(*worst, (seconds[0], seconds[i]), None if peaks is None else (peaks[0], peaks[i]))
        for i, worst in enumerate(differences, 1)
    )
    return Comparison(*ours, tuple(notes), *others)


def _check(model: nn.Module, arguments: tuple[Any, ...]) -> None:
    check_model(model)
    if any(isinstance(argument, KVCache) for argument in arguments):
        raise ValueError("stock PyTorch has no KVCache, so compare cannot take one")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("the model has lazy modules; call it once before compare")
    # These keep state about the backward, and hold the parameters, outside of the modules.
    wrappers: tuple[type, ...] = (nn.parallel.DistributedDataParallel,)
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        wrappers += fsdp.FSDPModule, fsdp.FullyShardedDataParallel
    if any(isinstance(module, wrappers) for module in model.modules()):
        raise ValueError("compare takes a model from before DDP or FSDP, such as DDP's .module")
