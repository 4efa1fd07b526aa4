"""Checking that another library's layer, as installed, computes what its reader says it does."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._blocks.description import attentions
from .._blocks.reference import Reference
from .._dispatch.probing import Draw, run_probe
from .._dispatch.reading import Reader
from .._ops.masks import Masks, Memory, Rotation

BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 2, 5, 8, 2, 12
_TOLERANCE = 1e-5


class Call(NamedTuple):
    """One way to call the layer, and what the reference is given for it."""

    # From [BATCH, LENGTH, WIDTH] to the output, or to that and then each attention's keys and
    # values, side by side in [BATCH, keys, any].
    run: Callable[[Tensor], Tensor | Sequence[Tensor]]
    masks: Masks = Masks()
    memory: Memory | None = None
    rotation: Rotation | None = None
    then: Callable[[Tensor], Tensor] | None = None  # the part of the layer that is not described


class StaysFloat64(TorchFunctionMode):
    """A norm that widens its input to float32 would round a float64 one, and blur a comparison."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, args), **{k: widened(v) for k, v in (kwargs or {}).items()})


def disagreement(
    name: str,
    build: Callable[[], nn.Module],
    reader: Reader,
    calls: Callable[[Any, Draw], Iterable[Call]],
    rates: Collection[str] = (),
) -> str | None:
    """The reason not to fuse, which speaks of `name`. The caller keeps it.

    `build` makes a layer of the sizes above, which then gets random weights. `rates` names the
    float attributes of its modules that are rates of dropout. These and each `nn.Dropout`'s are set
    to 1 in turn, which shows where one acts and draws nothing.
    """
    return run_probe(name, functools.partial(_agrees, build, reader, calls, rates))


def _agrees(
    build: Callable[[], nn.Module],
    reader: Reader,
    calls: Callable[[Any, Draw], Iterable[Call]],
    rates: Collection[str],
    draw: Draw,
) -> bool:
    with torch.device("meta"):  # where initialising draws nothing
        layer = build()
    weights = {name: draw(*tensor.shape) for name, tensor in layer.named_parameters()}
    layer.load_state_dict(weights, assign=True)
    x, ways = draw(BATCH, LENGTH, WIDTH), list(calls(layer, draw))
    sites = [
        (module, name)
        for module in layer.modules()
        for name in (("p",) if isinstance(module, nn.Dropout) else rates)
        if isinstance(vars(module).get(name), float)
    ]
    for dropping in (None, *sites):
        for site in sites:
            setattr(*site, float(site is dropping))
        description = reader(layer)
        if isinstance(description, str):
            raise TypeError(description)
        for run, masks, memory, rotation, then in ways if dropping is None else ways[:1]:
            reference = Reference(description, weights, masks, memory=memory, rotation=rotation)
            output = reference(x)
            with StaysFloat64():
                found, output = run(x), output if then is None else then(output)
            found = [found] if isinstance(found, Tensor) else found
            pairs = zip(attentions(description), reference.keys, strict=True)
            expected = [output, *(keys[..., -sum(a.widths(WIDTH)[1:]) :] for a, keys in pairs)]
            for theirs, ours in zip(found, expected[: len(found)], strict=True):
                if not torch.allclose(theirs, ours, _TOLERANCE, _TOLERANCE):
                    return False
    return True
