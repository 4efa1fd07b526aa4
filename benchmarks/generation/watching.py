"""Looking into a call of `generate`: its times, its scores and its cache."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..device import synchronize


class Times(NamedTuple):
    """In seconds."""

    first_token: float
    steps: list[float]  # from each new token to the next, but for the last


class Scores:
    """A logits processor that keeps what it is shown. It makes any `forced` tokens win."""

    def __init__(self, forced: Tensor | None = None) -> None:
        self.forced = forced  # [batch, new tokens]
        self.steps: list[Tensor] = []  # each [batch, vocabulary]

    def __call__(self, _tokens: Tensor, scores: Tensor) -> Tensor:
        self.steps.append(scores)
        if self.forced is None:
            return scores
        chosen = self.forced[:, len(self.steps) - 1, None]
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


@contextlib.contextmanager
def before_each_step(model: Any, watch: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """`watch` gets the keywords that `generate` holds for the model, outside any compiled code."""
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def watched(*args: Any, **keywords: Any) -> Any:
        watch(keywords)
        return prepare(*args, **keywords)

    model.prepare_inputs_for_generation = watched
    try:
        yield
    finally:
        del model.prepare_inputs_for_generation


def time_tokens(model: Any, generate: Callable[[], object]) -> Times:
    """`generate` waits for each token before it begins a step, so reading the clock is enough.

    A streamer would add a copy to each step, and a logits processor or a stopping rule host work.
    """
    moments: list[float] = []

    def note(_keywords: object) -> None:
        if len(moments) == 1:  # with a compiled model, newer releases wait one step late
            synchronize()
        moments.append(time.perf_counter())

    with before_each_step(model, note):
        synchronize()
        start = time.perf_counter()
        generate()
    known = moments[1:]  # the first call is the prompt's
    return Times(known[0] - start, [end - begin for begin, end in itertools.pairwise(known)])


def held_bytes(cache: object) -> int:
    """All the memory of the tensors that it reaches, but for a model's own."""
    sizes, seen, waiting = {}, set(), [cache]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, nn.Parameter) or callable(item):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            sizes[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        elif isinstance(item, list | tuple):
            waiting += item
        else:
            waiting += (
                item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
            ).values()
    return sum(sizes.values())
