"""Whether layers run fused: one, or a whole stack in one call."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import Tensor, nn

from .._blocks.call import Layers
from .._blocks.description import WIDEST_HEAD, attentions
from .._ops.masks import Masks, Memory, Rotation
from . import fp8
from .children import watched_everywhere
from .controls import settings
from .paths import AttentionCall, choose
from .placement import why_moved
from .reading import Reader, Reading, read
from .recomputation import settle_path


def fuse(
    layers: Iterable[nn.Module],
    reader: Reader,
    x: Tensor,
    arrange_masks: Callable[[Reading], Masks],
    why_called: Callable[[nn.Module], str | None] | None = None,
    owner: nn.Module | None = None,
    arrange_memory: Callable[[Reading], Memory] | None = None,
    rotation: Rotation | None = None,
    *,
    on_cache: bool = False,
) -> Layers | None:
    """Chooses each one's path. None unless all are fused, with the same heads and layout.

    `why_called` has the reasons that lie outside a layer, such as the call's arguments. The choice
    for a feed-forward block alone is made in the name of its `owner`. `arrange_memory` is for
    layers with cross-attention. `on_cache` is for the calls of `_blocks/cached.py`.
    """
    watcher = watched_everywhere(owner is None)
    descriptions: list[str] = []
    tensors: list[Sequence[Tensor]] = []
    last: Reading | None = None
    memory: Memory | None = None
    requests: tuple[fp8.Request, ...] = ()
    for layer in layers:
        reading, own = (watcher, ()) if watcher else read(layer, reader)
        chooser = layer if owner is None else owner
        is_new = last is None or reading is not last
        if is_new and why_called is not None and not isinstance(reading, str):
            reading = why_called(layer) or reading
        if is_new and not isinstance(reading, str):
            reading = _why_heads_are_too_wide(reading, x) or reading
        if on_cache and not isinstance(reading, str) and reading.drops:
            reading = "it goes on from its cache, with dropout"
        if isinstance(reading, str):
            choose(x, module=chooser, unfused_because=reading)
            return None
        if last is None:
            heads, batch_first = reading.heads, reading.description.batch_first
            masks = arrange_masks(reading)
            others: tuple[Tensor | None, ...] = (*masks[:2], *(rotation or ()))
            if arrange_memory is not None:
                memory = arrange_memory(reading)
                others += (*memory.masks[:2], memory.tokens)
        elif is_new and _layout(reading) != _layout(last):
            return None
        if reading.has_device_hooks and (moved := why_moved(x, (*own, *others))):
            choose(x, module=chooser, unfused_because=moved)
            return None
        if is_new or settings.observer is not None:
            head_size = (reading.head_size or x.size(-1) // heads) if heads else None
            feature = "a cache's cross-attention" if on_cache and memory else reading.only_for_tiles
            call = AttentionCall(head_size, False, reading.drops, feature)
            path, _, kind = choose(x, others, module=chooser, attention=call, path="fused")
        elif reading.drops:  # the choice is the last one's, unless this one has a past of its own
            path = settle_path(layer, x.get_device(), path, True)
        if reading.fp8_parts:
            if not requests:
                obstacle = fp8.why_unavailable(x)
            requests += (fp8.Request(len(descriptions), chooser, reading.fp8_parts),)
        if path != "fused":
            return None
        descriptions.append(reading.text)
        tensors.append(own)
        last = reading
    if last is None:
        return None
    kind = kind or "portable"  # any, if it is unused
    if not requests:
        return Layers(descriptions, tensors, batch_first, masks, kind, memory, rotation)
    precisions = partial(fp8.choose_precisions, requests, x.get_device(), obstacle)
    fused = Layers(descriptions, tensors, batch_first, masks, kind, memory, rotation, precisions)
    return fused.for_tokens(_count_tokens(x), _count_tokens(memory.tokens) if memory else 0)


def _count_tokens(x: Tensor) -> int:
    return x.size(0) * x.size(1) if x.dim() == 3 else x.size(0)


def _layout(reading: Reading) -> tuple[object, ...]:
    return reading.heads, reading.head_size, reading.description.batch_first


def _why_heads_are_too_wide(reading: Reading, x: Tensor) -> str | None:
    if not reading.heads or (reading.head_size or x.size(-1) // reading.heads) <= WIDEST_HEAD:
        return None
    if any(a.head_norms or a.rotates for a in attentions(reading.description)):
        return f"its heads have norms or a rotation, and over {WIDEST_HEAD} features"
    return None
