"""What a compiled layer saves for its backward.

An eager forward weighs that on each call. A graph must know it beforehand, for every batch size
and length. So a plan names tensors that the forward has at any size; the rest are let go, and the
backward, which recomputes whatever it is not given, needs no plan of its own.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .attention import SOFTMAX_STATISTICS
from .kernels import NORM_STATISTICS

_TYPICAL_TOKENS = 1 << 14


class Saved(IntEnum):
    """As layer::Saved, whose first four are the weights' casts."""

    ATTENTION_INPUT = 4
    QKV = 5
    CONTEXT = 6
    SOFTMAX = 7
    DROPPED_PROBS = 8
    FEED_FORWARD_INPUT = 9
    ACTIVATION_TRACE = 10
    HIDDEN = 11
    NORM1_INPUT = 12
    NORM1_STATISTICS = 13
    NORM2_INPUT = 14
    NORM2_STATISTICS = 15
    COUNT = 16


class Plan(NamedTuple):
    """A layer's options, and then what it saves. The operators take these in this order."""

    heads: int
    batch_first: bool
    norm_first: bool
    causal: bool
    save_memory: bool
    activation: str
    attention: str
    eps: Sequence[float]
    dropout: Sequence[float]
    autocast: torch.dtype | None
    gate_words: int = 0  # where the activation's trace is a narrow block's gates
    kept: Sequence[int] = ()  # the slots that the forward returns

    @property
    def input_slot(self) -> int:
        """Where the input itself is saved, if it has the dtype. An operator may not return it."""
        return Saved.NORM1_INPUT if self.norm_first else Saved.ATTENTION_INPUT

    def options(self) -> _C.LayerOptions:
        arguments: list[Any] = [self.heads, 0, *self[1:10]]  # no tokens are packed
        return _C.LayerOptions(*arguments)

    def saves_input(self, input: Tensor) -> bool:
        branch, stream = self.dtypes(input)
        return input.dtype == (stream if self.norm_first else branch)

    def dtypes(self, input: Tensor) -> tuple[torch.dtype, torch.dtype]:
        """Of the GEMMs' operands, and of the residual stream."""
        if self.autocast is None:
            return input.dtype, input.dtype
        branch = self.autocast
        return branch, torch.promote_types(input.dtype, branch) if self.norm_first else torch.float


def for_training(plan: Plan, input: Tensor, weights: Sequence[Tensor]) -> Plan:
    """Fills in what is saved. No size of `input` but its width has a say."""
    branch, lean = plan.dtypes(input)[0], plan.save_memory
    width, hidden = int(input.size(2)), int(weights[2].size(0))
    gate_words = _C.narrow_gate_words(input.device, branch, _TYPICAL_TOKENS, width, hidden)
    narrow, relu, tiled = (
        gate_words > 0,
        plan.activation == "relu",
        plan.attention != "materialised",
    )
    # Only the forward's own `save_memory` leaves the product as the trace. It gives up more than
    # the hidden activations unless those are a large share of everything, as they are here.
    keeps_product = lean and tiled and not (narrow or relu) and hidden >= width
    keeps_attention = tiled or not lean
    keeps: dict[int, bool] = {
        **{slot: weight.dtype != branch and not lean for slot, weight in enumerate(weights)},
        Saved.ATTENTION_INPUT: not (lean and plan.norm_first),
        Saved.CONTEXT: keeps_attention,
        Saved.SOFTMAX: keeps_attention,
        Saved.DROPPED_PROBS: keeps_attention and not tiled and plan.dropout[0] > 0,
        Saved.FEED_FORWARD_INPUT: narrow or not lean,
        Saved.ACTIVATION_TRACE: relu if narrow else keeps_product or not (relu or lean),
        Saved.HIDDEN: not (narrow or lean),
    }
    if plan.saves_input(input):
        keeps[plan.input_slot] = False
    return plan._replace(
        save_memory=keeps_product,
        kept=[slot for slot in range(Saved.COUNT) if keeps.get(slot, True)],
        gate_words=gate_words if relu else 0,
    )


def allocate(slot: int, plan: Plan, input: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """A tensor like the one that the forward saves in `slot`."""
    branch, stream = plan.dtypes(input)
    *leading, width = input.shape
    batch, length = leading if plan.batch_first else leading[::-1]
    tokens, queries = math.prod(leading), (batch, plan.heads, length)
    tiled = plan.attention != "materialised"
    sizes: Sequence[int] = input.shape
    dtype = branch
    match slot:
        case 0 | 1 | 2 | 3:
            sizes = weights[slot].shape
        case Saved.QKV:
            sizes = (*leading, 3 * width) if tiled else (3, *queries, width // plan.heads)
        case Saved.SOFTMAX if tiled:
            sizes, dtype = (*queries, SOFTMAX_STATISTICS), torch.float32
        case Saved.SOFTMAX | Saved.DROPPED_PROBS:
            sizes = (*queries, length)
        case Saved.ACTIVATION_TRACE if plan.gate_words:
            sizes, dtype = (plan.gate_words, tokens), torch.int32
        case Saved.ACTIVATION_TRACE | Saved.HIDDEN:
            sizes = (*leading, weights[2].size(0))
        case Saved.NORM1_INPUT | Saved.NORM2_INPUT:
            dtype = stream
        case Saved.NORM1_STATISTICS | Saved.NORM2_STATISTICS:
            sizes, dtype = (tokens, NORM_STATISTICS), torch.float32
    return input.new_empty(sizes, dtype=dtype)
