"""Finding the windows and documents in the mask that transformers asks for.

Nothing is assumed of its mask function. That is evaluated everywhere, a slab of queries at a time,
and a structure is returned only if it gives the very same mask. That takes a host sync, so a window
is remembered by the function's formula, and serves any mask that is no longer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import masking_utils

from ..._ops.masks import Sequences
from ..._ops.variant import UNBOUNDED
from .mask_formula import formula_of

_SCORES_AT_ONCE = 2**26
_MOST_WINDOWS = 64
# By formula and offset: the length that was evaluated, and the left and right that were found.
_windows: dict[tuple[str, int], tuple[int, int, int]] = {}


class Structure(NamedTuple):
    """Query i sees the real keys of its own document, from i - left to i + right."""

    left: int
    right: int
    padding: Tensor | None = None  # [batch, 1, 1, keys], in which True keeps
    sees_any: Tensor | None = None  # [batch, 1, queries, 1], if padding may leave a query no key
    documents: Sequences | None = None  # over the batch's tokens in a row; never with padding

    def to(self, device: torch.device) -> "Structure":
        padding, sees_any = (None if x is None else x.to(device) for x in self[2:4])
        documents = self.documents and Sequences(self.documents[0].to(device), self.documents[1])
        return Structure(self.left, self.right, padding, sees_any, documents)

    def dense(self, shape: tuple[int, ...], device: torch.device | str) -> Tensor:
        """It broadcasts to `shape`."""
        keeps = torch.ones((), dtype=torch.bool, device=device).expand(1, 1, *shape[2:])
        if self.left != UNBOUNDED:
            keeps = keeps.triu(-self.left)
        if self.right != UNBOUNDED:
            keeps = keeps.tril(self.right)
        if self.documents is None:
            return keeps if self.padding is None else keeps & self.padding
        tokens = torch.arange(shape[0] * shape[2], dtype=torch.int32, device=device)
        owners = torch.searchsorted(self.documents.starts, tokens.view(shape[0], 1, -1), right=True)
        return keeps & (owners[:, :, :, None] == owners[:, :, None])


CAUSAL = Structure(UNBOUNDED, 0)
EVERYTHING = Structure(UNBOUNDED, UNBOUNDED)


def find_structure(arguments: dict[str, Any], *, can_wait: bool = True) -> Structure | None:
    """From the arguments of a mask for a sequence's attention to itself.

    Unless it can wait for the GPU, it knows only transformers' own function for causality.
    """
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    is_causal = function is masking_utils.causal_mask_function
    if not (is_causal or can_wait):
        return None
    batch, length = arguments["batch_size"], arguments["q_length"]
    offset, key_offset = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    is_square = (
        length == arguments["kv_length"] and isinstance(offset, int) and offset == key_offset
    )
    if not is_square or length < 2 or batch == 0 or arguments.get("use_vmap"):
        return None
    padding = masking_utils.prepare_padding_mask(arguments.get("attention_mask"), length, offset)
    if padding is not None and (padding.dim() != 2 or padding.dtype is not torch.bool):
        return None
    structure = CAUSAL if is_causal else _recall_or_evaluate(arguments)
    if structure is None or padding is None:
        return structure
    real = padding[:, offset : offset + length].expand(batch, -1)
    # An encoder's other mask keeps its padding unread too, so nothing makes the host wait.
    is_two_sided = structure.right != 0 and structure.documents is None
    return _with_padding(structure, real, can_wait and not is_two_sided)


def _recall_or_evaluate(arguments: dict[str, Any]) -> Structure | None:
    formula, length = formula_of(arguments["mask_function"]), arguments["q_length"]
    if formula is None:
        return _evaluate(arguments)
    key = formula, arguments.get("q_offset", 0)
    known, left, right = _windows.get(key, (0, 0, 0))
    if length <= known:
        return Structure(_bound(left, length), _bound(right, length))
    found = _evaluate(arguments)
    if found is not None and found.documents is None:
        if len(_windows) >= _MOST_WINDOWS:
            _windows.clear()
        _windows[key] = length, found.left, found.right
    return found


def _bound(reach: int, longest: int) -> int:
    return UNBOUNDED if 0 < reach >= longest - 1 else reach


def _evaluate(arguments: dict[str, Any]) -> Structure | None:
    firsts, lasts, wholes = zip(*map(_spans_of_rows, _slabs(arguments)), strict=True)
    first, last = (
        torch.cat(parts, 1).expand(arguments["batch_size"], -1) for parts in (firsts, lasts)
    )
    is_whole = torch.stack(wholes).all().expand_as(first)
    first, last, is_whole = torch.stack([first, last, is_whole]).cpu()
    if not is_whole.all():
        return None

    batch, length = first.shape
    query = torch.arange(length)
    left, right = int((query - first).max()), int((last - query).max())
    opens = first == query  # a document
    start = (query * opens).cummax(1).values
    next_start = F.pad(query.where(opens, length)[:, 1:], (0, 1), value=length)
    end = next_start.flip(1).cummin(1).values.flip(1)
    fits = (first == start.maximum(query - left)) & (last == (end - 1).minimum(query + right))
    if min(left, right) < 0 or not fits.all():
        return None
    starts = F.pad(opens.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    longest = int(starts.diff().max())
    left, right = _bound(left, longest), _bound(right, longest)
    if len(starts) == batch + 1:
        return Structure(left, right)
    return Structure(left, right, documents=Sequences(starts.to(firsts[0].device), longest))


def _slabs(arguments: dict[str, Any]) -> Iterator[Tensor]:
    """Without the padding: [batch or 1, some queries, keys]."""
    length, offset = arguments["q_length"], arguments.get("q_offset", 0)
    step = max(_SCORES_AT_ONCE // (arguments["batch_size"] * length), 1)
    whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    for first in range(0, length, step):
        part = {"q_length": min(step, length - first), "q_offset": offset + first}
        slab = masking_utils.sdpa_mask(**(arguments | whole | part | {"attention_mask": None}))
        assert slab is not None
        yield slab[: 1 if slab.stride(0) == 0 else None, 0]


def _spans_of_rows(slab: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's first and last visible key, and whether all rows have all keys between them."""
    keys = torch.arange(slab.size(2), dtype=torch.int32, device=slab.device)
    flags = slab.bool().view(torch.uint8)
    first, last = flags.argmax(2).int(), slab.size(2) - 1 - flags.flip(2).argmax(2).int()
    between = (keys >= first[..., None]) & (keys <= last[..., None])
    return first, last, (between == slab).all()


def _with_padding(structure: Structure, real: Tensor, can_wait: bool) -> Structure | None:
    length = real.size(1)
    left, right = (length if reach == UNBOUNDED else reach for reach in structure[:2])
    counts = F.pad(real, (left + 1, right)).cumsum(1)  # [i]: the real keys before query i's window
    sees = counts[:, left + right + 1 :] > counts[:, :length]
    hides_none, all_see = torch.stack([real.all(), sees.all()]).tolist() if can_wait else (0, 0)
    if hides_none:
        return structure
    if structure.documents is not None:
        return None
    sees_any = None if all_see else sees[:, None, :, None]
    # Not by `_replace`, whose result Dynamo mangles at a graph break.
    return Structure(*structure[:2], real[:, None, None].clone(), sees_any, None)
