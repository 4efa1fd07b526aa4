"""A layer that is to run as the fused op."""

from typing import Any, NamedTuple

from torch import Tensor

from . import _C, _build
from ._autograd.support import masks_to_save
from ._fusion import Parts
from ._interception import through_operators
from ._masks import Masks, beyond_lengths
from ._nested import Sequences
from ._operators.layer import LOWERING, encoder_layer
from ._paths import AttentionCall, autocast_dtype, choose, needs_gradient
from ._reference import layer as reference

_NO_DROPOUT = (0.0,) * 4

if _build.RECORD:
    _C.set_reference_backward(reference.backward)


class FusedLayer(NamedTuple):
    parts: Parts
    masks: Masks
    attention: str  # the kind
    norm_first: bool
    save_memory: bool

    def run(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        """With `sequences`, the tokens are [1, count, width], and the masks count within each."""
        if sequences is None and through_operators():
            return self._record(tokens)
        parts, masks = self.parts, self.masks
        if sequences is not None and self.attention == "materialised" and masks.padding is None:
            masks = masks._replace(padding=beyond_lengths(*sequences))  # its scores are rectangles
        unbatched = tokens.dim() == 2
        options = _C.LayerOptions(
            parts.attention.num_heads,
            0 if sequences is None else sequences.longest,
            parts.attention.batch_first or unbatched or sequences is not None,
            self.norm_first,
            masks.causal,
            self.save_memory,
            parts.activation,
            self.attention,
            parts.eps,
            parts.dropout,
            autocast_dtype(),
        )
        differentiable = needs_gradient((tokens, *parts.parameters, masks.padding, masks.general))
        output = _C.encoder_layer(
            tokens[None] if unbatched else tokens,
            parts.parameters,
            masks_to_save(masks) if differentiable else masks[:2],
            None if sequences is None else sequences.starts,
            options,
            differentiable,
        )
        return output[0] if unbatched else output

    def _record(self, tokens: Tensor) -> Tensor:
        """The same call, as an operator."""
        parts, masks = self.parts, self.masks
        unbatched = tokens.dim() == 2
        output = encoder_layer(
            tokens[None] if unbatched else tokens,
            *parts.parameters,
            masks.padding,
            masks.general,
            parts.attention.num_heads,
            parts.attention.batch_first or unbatched,
            self.norm_first,
            masks.causal,
            self.save_memory,
            parts.activation,
            self.attention,
            parts.eps,
            parts.dropout,
            autocast_dtype(),
            LOWERING,
        )
        return output[0] if unbatched else output


def fuse(layer: Any, parts: Parts, x: Tensor, masks: Masks, norm_first: bool) -> FusedLayer | None:
    """Chooses the path of a layer with plain parts; None where its children are to be called."""
    head_size = parts.attention.embed_dim // parts.attention.num_heads
    call = AttentionCall(head_size, masks[:2], drops=parts.dropout != _NO_DROPOUT)
    choice = choose(x, masks[:2], module=layer, attention=call, path="fused")
    if choice.path != "fused":
        return None
    return FusedLayer(parts, masks, choice.attention, norm_first, layer.save_memory)
