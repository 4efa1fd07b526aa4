"""`skip_padding`: running layers on a batch's real tokens alone."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _C
from .._blocks.call import Layers
from .._ops.masks import Masks, Sequences, hidden_positions
from .._ops.packing import pack, unpack
from .._runtime.tracing import through_operators
from .masks import MaskNames, ScoreShape, arrange
from .readback import read_once


def can_pack() -> bool:
    """No graph can hold the host sync, nor a token count that later masks would change.

    The operators, which a mode must see, take no packed tokens either.
    """
    return not (through_operators() or torch.cuda.is_current_stream_capturing())


def plan_packing(asker: nn.Module, layers: Layers, src: Tensor, padding: Tensor) -> _C.PackingPlan:
    """`padding` is the mask as the caller gave it, by which other layers will know it."""
    arranged = layers.masks.padding
    assert arranged is not None
    if padding.device != src.device:
        raise RuntimeError(
            f"src_key_padding_mask is on {padding.device}, "
            f"but must be on the input's device, {src.device}"
        )
    return read_once(asker, padding, lambda: _C.plan_packing(arranged, layers.masks.true_keeps))


def run_packed(layers: Layers, src: Tensor, plan: _C.PackingPlan) -> Tensor:
    if plan.tokens == plan.ranks.numel():
        return layers.run(src)
    unbatched = src.dim() == 2
    batch_first, masks = layers.batch_first or unbatched, layers.masks
    tokens = pack(src[None] if unbatched else src, plan, batch_first, masks.padding)
    sequences = Sequences(plan.starts, plan.longest)
    for layer in layers.one_by_one(_among_real_tokens(masks, plan)):  # so that each input is let go
        tokens = layer.run(tokens, sequences)
    output = unpack(tokens, plan, batch_first)
    return output[0] if unbatched else output


def _among_real_tokens(masks: Masks, plan: _C.PackingPlan) -> Masks:
    """The masks in the plan's order of sequences, with each one's real tokens first."""
    assert masks.padding is not None
    padding = masks.padding if plan.biased or masks.padding.requires_grad else None
    general = masks.general
    if padding is None and general is None:
        return masks._replace(padding=None)
    order, longest = plan.order, plan.longest
    positions = None
    if plan.moved:
        positions = (plan.ranks[order] < 0).argsort(dim=1, stable=True)[:, None, :longest]

    def gather(mask: Tensor) -> Tensor:
        if positions is None:
            mask = mask[..., :longest, :longest]
            return mask if mask.size(0) == 1 else mask[order]
        batches = (order % mask.size(0)).view(-1, 1, 1, 1)
        heads = torch.arange(mask.size(1), device=mask.device).view(-1, 1, 1)
        queries = positions[..., None] if mask.size(2) > 1 else 0
        return mask[batches, heads, queries, positions[..., None, :]]

    padding, general = (None if mask is None else gather(mask) for mask in (padding, general))
    return masks._replace(padding=padding, general=general)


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
