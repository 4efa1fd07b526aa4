"""A layer that is to run as the fused op."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import _C
from ._autograd.support import masks_to_save
from ._fusion import Parts
from ._masks import Masks
from ._nested import Sequences
from ._operators.layer import LOWERING, encoder_layer
from ._paths import autocast_dtype, needs_gradient


class FusedLayer(NamedTuple):
    parts: Parts
    masks: Masks
    attention: str  # the kind
    norm_first: bool
    save_memory: bool

    @property
    def takes_packed_tokens(self) -> bool:
        return self.attention != "materialised"

    def run(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        """With `sequences`, the tokens are [1, count, width], and the masks count within each."""
        if torch.compiler.is_compiling():
            return self._record(tokens)
        parts, masks = self.parts, self.masks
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
        """The same call, as a node of a graph."""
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
