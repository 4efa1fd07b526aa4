"""Running described layers on the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .._ops.masks import Masks, Memory, Rotation, Sequences
from .._runtime import extension
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import through_operators
from . import operators, reference
from .description import with_window

if extension.RECORD:
    _C.set_layer_reference(reference.backward)

_NO_MEMORY: Any = None, Masks(), None


class Layers(NamedTuple):
    """One after the other, with one layout, and the same masks, memory and rotation."""

    descriptions: Sequence[str]
    tensors: Sequence[Sequence[Tensor]]
    batch_first: bool
    masks: Masks
    attention: str  # the kind
    memory: Memory | None = None
    rotation: Rotation | None = None  # of packed tokens, it is packed too
    # With `fp8`: from the descriptions, and the numbers of tokens and of the memory's, to the
    # descriptions whose precisions suit those numbers.
    choose_precisions: Callable[[Sequence[str], int, int], Sequence[str]] | None = None

    def within(self, left: int, right: int) -> "Layers":
        """With that window on each one's self-attention."""
        return Layers([with_window(text, left, right) for text in self.descriptions], *self[1:])

    def for_tokens(self, tokens: int, memory_tokens: int) -> "Layers":
        if self.choose_precisions is None:
            return self
        return Layers(self.choose_precisions(self.descriptions, tokens, memory_tokens), *self[1:])

    def one_by_one(self) -> list["Layers"]:
        pairs = zip(self.descriptions, self.tensors, strict=True)
        return [Layers([text], [own], *self[2:]) for text, own in pairs]

    def run(self, tokens: Tensor, sequences: Sequences | None = None) -> Tensor:
        """With `sequences`, the masks count within each, and the memory is packed too."""
        return self.results(tokens, sequences, False)[0]

    def results(
        self, tokens: Tensor, sequences: Sequences | None, returns_keys: bool
    ) -> Sequence[Tensor]:
        """The output; and with `returns_keys`, which is for one layer, `Reference.keys`."""
        descriptions, tensors, batch_first, masks, attention, memory, rotation, _ = self
        if tokens.dim() == 2:
            axis = 0 if batch_first else 1
            memory = memory and memory._replace(tokens=memory.tokens.unsqueeze(axis))
            batch = self._replace(memory=memory).results(tokens.unsqueeze(axis), None, returns_keys)
            return [result.squeeze(axis) for result in batch]
        source, memory_masks, memory_sequences = memory or _NO_MEMORY
        true_keeps = masks.true_keeps or memory_masks.true_keeps
        settings = attention, masks.causal, memory_masks.causal, true_keeps, autocast_dtype()
        starts: tuple[Tensor | None, ...] = None, None
        longest = 0, 0
        if sequences is not None:
            memory_starts, memory_longest = memory_sequences or (None, 0)
            starts, longest = (sequences.starts, memory_starts), (sequences.longest, memory_longest)
            if attention == "materialised":
                masks = sequences.with_their_ends(masks._replace(true_keeps=true_keeps))
                if memory_sequences is not None:
                    memory_masks = memory_masks._replace(true_keeps=true_keeps)
                    memory_masks = memory_sequences.with_their_ends(memory_masks)
        cos, sin = rotation or (None, None)
        extras = masks[0], masks[1], memory_masks[0], memory_masks[1], cos, sin, source
        if sequences is None and through_operators():
            (text,), (own,) = descriptions, tensors
            arguments = *extras, text, *settings, returns_keys, operators.LOWERING
            return operators.layer(tokens, own, *arguments)
        options = _C.LayerOptions(*settings, returns_keys, longest)
        return _C.run_layers(tokens, descriptions, tensors, extras, starts, options)
