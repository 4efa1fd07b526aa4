"""Running described layers on the kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .. import _C
from .._ops.masks import Masks, Sequences
from .._runtime import extension
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import through_operators
from . import operators, reference

if extension.RECORD:
    _C.set_layer_reference(reference.backward)


class Layers(NamedTuple):
    """One after the other, with one layout and the same masks."""

    descriptions: Sequence[str]
    tensors: Sequence[Sequence[Tensor]]
    batch_first: bool
    masks: Masks
    attention: str  # the kind

    def one_by_one(self, masks: Masks) -> list["Layers"]:
        return [
            Layers([text], [own], self.batch_first, masks, self.attention)
            for text, own in zip(self.descriptions, self.tensors, strict=True)
        ]

    def run(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        """With `sequences`, the masks count within each."""
        descriptions, tensors, batch_first, masks, attention = self
        if tokens.dim() == 2:
            batch_axis = 0 if batch_first else 1
            return self.run(tokens.unsqueeze(batch_axis)).squeeze(batch_axis)
        settings = attention, masks.causal, masks.true_keeps, autocast_dtype()
        if sequences is not None:
            if attention == "materialised":
                masks = sequences.with_their_ends(masks)
            options = _C.LayerOptions(*settings, sequences.longest)
            return _C.run_layers(tokens, descriptions, tensors, masks[:2], sequences[0], options)
        if through_operators():
            (text,), (own,) = descriptions, tensors
            return operators.layer(tokens, own, *masks[:2], text, *settings, operators.LOWERING)
        options = _C.LayerOptions(*settings, 0)
        return _C.run_layers(tokens, descriptions, tensors, masks[:2], None, options)
