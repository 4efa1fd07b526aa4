"""Whether layers run fused: one, or a whole stack in one call."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from .._blocks.call import Layers
from .._ops.masks import Masks
from .children import watched_everywhere
from .controls import settings
from .paths import AttentionCall, choose
from .reading import Reader, Reading, read
from .recomputation import settle_path


def fuse(
    layers: Iterable[nn.Module],
    reader: Reader,
    x: Tensor,
    arrange_masks: Callable[[Reading], Masks],
    why_called: Callable[[nn.Module], str | None] | None = None,
    owner: nn.Module | None = None,
) -> Layers | None:
    """Chooses each one's path. None unless all are fused, with the same heads and layout.

    `why_called` has the reasons that lie outside a layer, such as the call's arguments. The choice
    for a part of a layer is made in the name of its `owner`.
    """
    watcher = watched_everywhere()
    descriptions: list[str] = []
    tensors: list[Sequence[Tensor]] = []
    last: Reading | None = None
    for layer in layers:
        reading, own = (watcher, ()) if watcher else read(layer, reader)
        chooser = layer if owner is None else owner
        is_new = last is None or reading is not last
        if is_new and why_called is not None and not isinstance(reading, str):
            reading = why_called(layer) or reading
        if isinstance(reading, str):
            choose(x, module=chooser, unfused_because=reading)
            return None
        if last is None:
            heads, batch_first = reading.heads, reading.description.batch_first
            masks = arrange_masks(reading)
        elif (reading.heads, reading.description.batch_first) != (heads, batch_first):
            return None
        if is_new or settings.observer is not None:
            head_size = x.size(-1) // heads if heads else None
            call = AttentionCall(head_size, False, reading.drops)
            path, _, kind = choose(x, masks[:2], module=chooser, attention=call, path="fused")
        elif reading.drops:  # the choice is the last one's, unless this one has a past of its own
            path = settle_path(layer, x.get_device(), path, True)
        if path != "fused":
            return None
        descriptions.append(reading.text)
        tensors.append(own)
        last = reading
    if last is None:
        return None
    return Layers(descriptions, tensors, batch_first, masks, kind or "portable")  # any, if unused
