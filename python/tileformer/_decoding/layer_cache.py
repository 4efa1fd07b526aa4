"""One layer's share of a `KVCache`: appending and attending. Its callers check the arguments."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .._dispatch.controls import settings
from .._dispatch.paths import choose
from .._runtime.tracing import through_operators
from . import kv_format
from .centring import centre_of
from .emptiness import is_capturing
from .functions import decoding_kernels
from .kv_format import HALF_DTYPES
from .layer_store import CacheFormat as CacheFormat  # pickles name it here
from .layer_store import LayerStore
from .long_chunks import attend_to_rows, is_long_chunk
from .prompts import attend_among
from .scoring import Scoring


class LayerCache(LayerStore):
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        padding: Tensor | None,
        scoring: Scoring,
        padding_attends: bool,
    ) -> Tensor:
        """Padding gives zeros. With `padding_attends`, a call's last token sees those before it
        even if it is padding: transformers predicts from the last position.
        """
        tokens, has_bias = q.size(1), scoring.bias is not None
        is_prompt = self.make_room(tokens, padding, scoring.bias)
        if has_bias and scoring.softcap:  # the tiled kernels take one or the other
            is_prompt = False
        zeroed = padding
        if is_prompt and (padding is None or not (has_bias or 0 < self.reach < tokens)):
            output = attend_among(q, k, v, padding, scoring, self.reach)
            self._append_tokens(k, v, padding)
            if padding_attends and padding is not None:
                zeroed = (~padding).cumsum(1) == 0  # it has nothing to see
        elif padding is None:
            source, queries, scoring = self._append_queries(q, k, v, None, scoring)
            output = source._decode(queries, scoring)
        else:
            output = self._attend_in_order(q, k, v, padding, scoring, is_prompt, padding_attends)
            if padding_attends:
                zeroed = F.pad(padding[:, :-1], (0, 1))
        if output.size(3) != q.size(3):
            output = output[..., : q.size(3)].contiguous()
        if zeroed is not None:
            output.masked_fill_(zeroed[:, :, None, None], 0.0)
        return output.to(q.dtype)

    def append(self, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
        self.make_room(k.size(1), padding)
        self._append_tokens(k, v, padding)

    def takes_step(self, tokens: int, heads: int, bias: Tensor | None) -> bool:
        """Makes room, and tells whether the decode kernels alone serve so many unpadded tokens."""
        if self.make_room(tokens, None, bias):
            return False
        if self.centres is not None and self.emptiness.is_possible():
            return False
        if tokens == 1:
            return True
        shape = self.sizes[0], tokens, heads, self.sizes[2]
        return tokens > 0 and self._ring_takes(tokens) and not self._prefers_tiles(shape, bias)

    def _attend_in_order(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        padding: Tensor,
        scoring: Scoring,
        is_prompt: bool,
        last_attends: bool,
    ) -> Tensor:
        """With the padding on the left, so that the tokens are as far apart as in the cache."""
        tokens = q.size(1)
        order, counts, (queries, k, v) = _padding_first(padding, q, k, v)
        scoring = scoring.for_queries(order)
        if is_prompt:
            positions = torch.arange(tokens, device=q.device) - (tokens - counts)[:, None]
            scoring = scoring.for_keys(positions)
            self._append(None, k, v, counts)
        else:
            source, queries, scoring = self._append_queries(queries, k, v, counts, scoring)

        def attend(queries: Tensor, scoring: Scoring) -> Tensor:
            if is_prompt:
                return attend_among(queries, k, v, positions < 0, scoring, self.reach)
            return source._decode(queries, scoring)

        output = _in_order(attend(queries, scoring), order.argsort(1))
        if last_attends and tokens > 1:  # a lone query has seen the whole sequence already
            last = order.argmax(1, keepdim=True)
            output[:, -1:] = attend(_in_order(queries, last), scoring.for_queries(last))
        return output

    def _append_tokens(self, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
        counts = None
        if padding is not None:
            _, counts, (k, v) = _padding_first(padding, k, v)
        self._append(None, k, v, counts)

    def _append_queries(
        self, q: Tensor, k: Tensor, v: Tensor, counts: Tensor | None, scoring: Scoring
    ) -> tuple["LayerCache", Tensor, Scoring]:
        """Returns a cache that has all that the queries see, and the arguments of its `_decode`."""
        tokens = q.size(1)
        if self._ring_takes(tokens):
            return self, self._append(q, k, v, counts), scoring
        # The last tokens take rows that the first ones read, so those read a straight copy.
        batch, heads, _ = self.sizes
        rows = self.reach + tokens
        straight = LayerCache(self.format, batch, rows, heads, self.device)
        starts = (self.lengths - self.reach).clamp_(min=0)
        held = self.rows_from(starts, self.reach)
        straight.keys[:, : self.reach], straight.values[:, : self.reach] = held
        straight.lengths.copy_(self.lengths - starts)
        straight.longest, straight.reach = min(self.longest, self.reach), self.reach
        straight.centres, straight.is_even = self.centres, self.is_even
        straight.emptiness.settle(False)
        self._append(None, k, v, counts)  # which sets any centres
        if scoring.bias is not None:
            scoring = scoring.for_keys(starts[:, None] + torch.arange(rows, device=self.device))
        return straight, straight._append(q, k, v, counts), scoring

    def _append(self, q: Tensor | None, k: Tensor, v: Tensor, counts: Tensor | None) -> Tensor:
        """Each sequence's last `counts` tokens. Returns `q` as `_decode` takes it, or `k`."""
        format, tokens = self.format, k.size(1)
        if missing := format.stored_size - format.head_size:
            q = None if q is None else F.pad(q, (0, missing))
            k, v = F.pad(k, (0, missing)), F.pad(v, (0, missing))
        may_be_first = self.centres is not None and tokens > 0 and self.emptiness.is_possible()
        if may_be_first:
            self._centre_empty_sequences(k, counts)
        dtype = next(d for d in (format.dtype, k.dtype, torch.bfloat16) if d in HALF_DTYPES)
        if choose(k, (q, v)).path == "stock":
            q = kv_format.append(self.stored(), q, k, v, counts, dtype)
        else:
            q = _C.append_kv(self.for_kernels(), q, k, v, counts, dtype)
        self.count(tokens, counts is not None)
        if may_be_first and not is_capturing(self.lengths):  # a capture appends nothing yet
            if counts is None:
                self.emptiness.settle(False)
            else:
                self.emptiness.after_growing(self.lengths)
        return k if q is None else q

    def _centre_empty_sequences(self, k: Tensor, counts: Tensor | None) -> None:
        assert self.centres is not None
        centres = centre_of(k, counts, self.format.head_size)
        if self.longest or self.graphed:
            centres = centres.where((self.lengths == 0)[:, None, None], self.centres)
        self.centres.copy_(centres)

    def _decode(self, q: Tensor, scoring: Scoring) -> Tensor:
        scale, softcap, sinks, bias = scoring
        groups, window = self.format.groups, self.reach
        if choose(q, (sinks, bias)).path == "stock":
            used = self.keys[:, : self.longest], self.values[:, : self.longest], self.lengths
            centres = kv_format.noticed_centres(self.stored(), scoring)
            return kv_format.attend(q, *used, scoring, window, self.longest > self.rows, centres)
        if self._prefers_tiles(q.shape, bias):
            return attend_to_rows(q, self, scoring)
        if window or softcap or sinks is not None or bias is not None:
            return _C.attend_cache(self.for_kernels(), q, scale, window, softcap, sinks, bias)
        rows = self.keys, self.values
        return decoding_kernels().decode_attention(q, *rows, self.lengths, groups, scale)

    def _ring_takes(self, tokens: int) -> bool:
        return not self.wraps or self.reach + tokens <= self.rows

    def _prefers_tiles(self, shape: Sequence[int], bias: Tensor | None) -> bool:
        """For queries of that shape. Not in a graph, whose sizes could not follow the cache's."""
        return (
            is_long_chunk(shape, self.sizes[1], self.longest)
            and bias is None
            and not self.wraps
            and settings.attention != "materialised"
            and not (through_operators() or is_capturing(self.lengths))
        )


def _padding_first(padding: Tensor, *tensors: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """As the kernels take it. Returns the order, the counts of real tokens, and the tensors."""
    counts = padding.size(1) - padding.sum(1, dtype=torch.int32)
    order = padding.byte().argsort(dim=1, descending=True, stable=True)
    return order, counts, [_in_order(tensor, order) for tensor in tensors]


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(1, order[:, :, None, None].expand(-1, -1, *x.shape[2:]))
