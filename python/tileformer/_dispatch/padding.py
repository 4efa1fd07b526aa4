"""`skip_padding`: running layers on a batch's real tokens alone."""

import functools
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _C
from .._blocks.call import Layers
from .._blocks.description import attentions, from_text
from .._ops.masks import Masks, Memory, Rotation, Sequences, additive, hidden_positions
from .._ops.packing import pack, unpack
from .._ops.variant import UNBOUNDED
from .._runtime.tracing import through_operators
from .masks import MaskNames, ScoreShape, arrange
from .readback import read_once

_NO_WINDOW = UNBOUNDED, UNBOUNDED
# The layers of one call of a model share a plan, and so what follows from it.
_holes: WeakKeyDictionary[_C.PackingPlan, bool] = WeakKeyDictionary()
_rotations: WeakKeyDictionary[_C.PackingPlan, tuple[Rotation, list[int], Rotation]] = (
    WeakKeyDictionary()
)


def can_pack() -> bool:
    """No graph can hold the host sync, nor a token count that later masks would change.

    The operators, which a mode must see, take no packed tokens either.
    """
    return not (through_operators() or torch.cuda.is_current_stream_capturing())


def plan_packing(
    asker: nn.Module, layers: Layers, src: Tensor, padding: Tensor, kind: str = ""
) -> _C.PackingPlan:
    """`padding` is the mask as the caller gave it, by which other layers of that `kind` know it."""
    _check_device(padding, src, "src_key_padding_mask")
    return _plan(asker, padding, layers.masks, f"tokens {kind}", sorts=True)


def run_packed(layers: Layers, src: Tensor, plan: _C.PackingPlan) -> Tensor:
    return _results(layers, src, plan, None, returns_keys=False)[0]


def run_decoders_packed(
    asker: nn.Module,
    layers: Layers,
    tgt: Tensor,
    padding: Tensor,
    memory_padding: Tensor | None,
    *,
    kind: str = "",
    predicts: bool = False,
    returns_keys: bool = False,
) -> Sequence[Tensor]:
    """`Layers.results`, with any memory packed too. The masks are as for `plan_packing`.

    `predicts` is for a model whose loss reads the position before each real token.
    """
    _check_device(padding, tgt, "tgt_key_padding_mask")
    memory, sorts = layers.memory, layers.memory is None  # two plans must have one order
    question = f"tokens {kind}" if sorts else f"targets {kind}"
    plan = _plan(asker, padding, layers.masks, question, sorts=sorts)
    if predicts and plan.moved:
        layers = layers._replace(masks=with_predicting_positions(layers.masks))
        plan = _plan(asker, padding, layers.masks, f"predicting {question}", sorts=sorts)
    if memory is None:
        return _results(layers, tgt, plan, None, returns_keys=returns_keys)
    masks = memory.masks
    if memory_padding is None:
        length = memory.tokens.size(-2 if layers.batch_first else 0)
        sizes, dtype = (plan.ranks.size(0), 1, 1, length), torch.bool
        nothing = torch.full(sizes, masks.true_keeps, dtype=dtype, device=tgt.device)
        masks = masks._replace(padding=nothing)
    else:
        _check_device(memory_padding, tgt, "memory_key_padding_mask")
    known_by = memory.tokens if memory_padding is None else memory_padding
    memory_plan = _plan(asker, known_by, masks, "memory", sorts=False)
    layers = layers._replace(memory=memory._replace(masks=masks))
    return _results(layers, tgt, plan, memory_plan, returns_keys=returns_keys)


def with_predicting_positions(masks: Masks) -> Masks:
    """A padded position just before a real token becomes a query, and stays hidden as a key."""
    hides, general = masks.hiding().padding, masks.padding
    assert hides is not None
    if (bias := masks.general) is not None:
        assert bias.is_floating_point()
        general = bias + additive(hides, bias.dtype)  # type: ignore[operator]
    real = ~hidden_positions(hides)
    computed = real | F.pad(real[..., 1:], (0, 1))
    return masks._replace(padding=computed if masks.true_keeps else ~computed, general=general)


def _check_device(padding: Tensor, tokens: Tensor, name: str) -> None:
    if padding.device != tokens.device:
        raise RuntimeError(
            f"{name} is on {padding.device}, but must be on the input's device, {tokens.device}"
        )


@functools.lru_cache
def _window(text: str) -> tuple[int, int]:
    return next((a.window for a in attentions(from_text(text)) if not a.cross), _NO_WINDOW)


def _plan(
    asker: nn.Module, known_by: Tensor, masks: Masks, question: str, *, sorts: bool
) -> _C.PackingPlan:
    padding = masks.padding
    assert padding is not None
    read = functools.partial(_C.plan_packing, padding, masks.true_keeps, sorts)
    return read_once(asker, known_by, read, question)


def _results(
    layers: Layers,
    src: Tensor,
    plan: _C.PackingPlan,
    memory_plan: _C.PackingPlan | None,
    *,
    returns_keys: bool,
) -> Sequence[Tensor]:
    plans = (plan,) if memory_plan is None else (plan, memory_plan)
    if all(own.tokens == own.ranks.numel() for own in plans):
        return layers.results(src, None, returns_keys)
    layers, unbatched = layers.for_tokens(plan.tokens, plans[-1].tokens), src.dim() == 2
    batch_first, masks, memory = layers.batch_first or unbatched, layers.masks, layers.memory

    def packed(x: Tensor, plan: _C.PackingPlan, masks: Masks) -> Tensor:
        return pack(x[None] if unbatched else x, plan, batch_first, masks.padding)

    if memory is not None and memory_plan is not None:
        memory = Memory(
            packed(memory.tokens, memory_plan, memory.masks),
            _among_real_tokens(memory.masks, plan, memory_plan),
            Sequences(memory_plan.starts, memory_plan.longest),
        )
    rotation = layers.rotation and _packed_rotation(layers.rotation, plan)
    own_masks = _among_real_tokens(masks, plan, plan)
    layers = layers._replace(masks=own_masks, memory=memory, rotation=rotation)
    results: Sequence[Tensor] = [packed(src, plan, masks)]
    sequences = Sequences(plan.starts, plan.longest)
    for layer in layers.one_by_one():  # so that each input is let go
        window, exact = _window(layer.descriptions[0]), layer
        if window != _NO_WINDOW and _has_holes(plan):
            banded = _with_band(masks, window, plan.ranks)
            exact = layer._replace(masks=_among_real_tokens(banded, plan, plan))
        results = exact.results(results[0], sequences, returns_keys)
    sides = attentions(from_text(layers.descriptions[0])) if returns_keys else ()
    owners = plan, *(plans[attention.cross] for attention in sides)
    padded = [unpack(x, own, batch_first) for x, own in zip(results, owners, strict=True)]
    return [x[0] for x in padded] if unbatched else padded


def _packed_rotation(rotation: Rotation, plan: _C.PackingPlan) -> Rotation:
    counts_edits = not any(table.is_inference() for table in rotation)
    versions = [table._version for table in rotation] if counts_edits else []
    if counts_edits and plan in _rotations:
        (cos, sin), known_versions, packed = _rotations[plan]
        if cos is rotation.cos and sin is rotation.sin and versions == known_versions:
            return packed
    by_sequence = (table.detach().expand(plan.ranks.size(0), -1, -1) for table in rotation)
    packed = Rotation(*(_C.pack_tokens(table, plan, True, None) for table in by_sequence))
    _rotations[plan] = rotation, versions, packed
    return packed


def _has_holes(plan: _C.PackingPlan) -> bool:
    """Whether padding lies between two real tokens of a sequence. That may take a host sync."""
    if plan.moved and plan not in _holes:
        _holes[plan] = bool(((plan.ranks[:, 1:] > 0) & (plan.ranks[:, :-1] < 0)).any())
    return plan.moved and _holes[plan]


def _with_band(masks: Masks, window: tuple[int, int], ranks: Tensor) -> Masks:
    """A window counts padded positions too, so among packed tokens it would reach too far."""
    length, general = ranks.size(1), masks.general
    left, right = (length if reach == UNBOUNDED else reach for reach in window)
    seen = torch.ones(1, 1, length, length, dtype=torch.bool, device=ranks.device)
    seen = seen.triu(-left).tril(right)
    if general is None:
        return masks._replace(general=seen if masks.true_keeps else ~seen)
    hidden = not masks.true_keeps if general.dtype is torch.bool else float("-inf")
    return masks._replace(general=torch.where(seen, general, hidden))


def _among_real_tokens(masks: Masks, queries: _C.PackingPlan, keys: _C.PackingPlan) -> Masks:
    """The masks in the plans' order of sequences, with each one's real tokens first."""
    assert masks.padding is not None
    padding = masks.padding if keys.biased or masks.padding.requires_grad else None
    general, causal, moved = masks.general, masks.causal, queries.moved or keys.moved
    if causal and moved and keys is not queries:  # two sequences' tokens do not move alike
        sizes = 1, 1, queries.ranks.size(1), keys.ranks.size(1)
        seen = torch.ones(sizes, dtype=torch.bool, device=masks.padding.device).tril()
        general, causal = seen if masks.true_keeps else ~seen, False
    if padding is None and general is None:
        return masks._replace(padding=None)
    order = keys.order

    def positions(plan: _C.PackingPlan) -> Tensor:
        return (plan.ranks[order] < 0).argsort(dim=1, stable=True)[:, None, : plan.longest]

    columns = positions(keys) if moved else None
    rows = positions(queries) if moved and queries is not keys else columns

    def gather(mask: Tensor) -> Tensor:
        if rows is None or columns is None:
            mask = mask[..., : queries.longest, : keys.longest]
            return mask if mask.size(0) == 1 else mask[order]
        batches = (order % mask.size(0)).view(-1, 1, 1, 1)
        heads = torch.arange(mask.size(1), device=mask.device).view(-1, 1, 1)
        own_rows = rows[..., None] if mask.size(2) > 1 else 0
        return mask[batches, heads, own_rows, columns[..., None, :]]

    padding, general = (None if mask is None else gather(mask) for mask in (padding, general))
    return Masks(padding, general, causal, masks.true_keeps)


def run_zeroed(
    function: Callable[[Tensor], Tensor],
    src: Tensor,
    padding: Tensor,
    batch_first: bool,
    names: MaskNames,
) -> Tensor:
    """The same results without packing: the padding goes in, and comes out, as zeros."""
    if src.dim() not in (2, 3):
        return function(src)  # which refuses it
    by_batch = src if batch_first or src.dim() == 2 else src.transpose(0, 1)
    batch, length = by_batch.size(0) if src.dim() == 3 else None, by_batch.size(-2)
    arrange(ScoreShape(batch, 1, length, length), padding, None, names, is_causal=False)
    hidden = hidden_positions(padding)
    hidden = (hidden if by_batch is src else hidden.T)[..., None]
    return function(src.masked_fill(hidden, 0.0)).masked_fill(hidden, 0.0)
