"""Keeping a layer's feed-forward block fused while `context_parallel` has its attention.

The layer's own `forward` runs as far as that block, so attention is called just as in stock.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._blocks.call import Layers
from .._ops.masks import Masks
from .fused import fuse
from .interception import context_parallel
from .reading import Reader, at_path, read

WhyCalled = Callable[[nn.Module], str | None]


class _Finished(Exception):
    """It leaves the layer's `forward`, with the layer's output."""


def fuse_feed_forward(
    layer: nn.Module, reader: Reader, x: Tensor, owner: str, why_called: WhyCalled | None = None
) -> Layers | None:
    """A path is recorded for a module, and the layer has its own. This one's is `owner`'s."""
    return fuse([layer], reader, x, lambda _: Masks(), why_called, at_path(layer, owner))


def splits_layers() -> bool:
    return context_parallel() is not None and not torch.compiler.is_compiling()


def run_split(
    layer: nn.Module,
    call_children: Callable[[Any], Tensor],
    entrance: str,
    reader: Reader,
    owner: str,
    why_called: WhyCalled | None = None,
) -> Tensor:
    """`call_children(layer)`, with its last block fused if that can be.

    `entrance` names the child or the method that is given that block's input. `reader` describes
    the block alone.
    """
    if isinstance(read(layer, reader)[0], str):
        return call_children(layer)

    def enter(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if fused := fuse_feed_forward(layer, reader, x, owner, why_called):
            raise _Finished(fused.run(x))
        return getattr(layer, entrance)(x, *args, **kwargs)

    twin = object.__new__(type(layer))  # so that the layer itself never changes
    vars(twin).update(vars(layer), **{entrance: enter})
    try:
        return call_children(twin)
    except _Finished as finished:
        return finished.args[0]
