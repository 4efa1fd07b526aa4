"""A layer's cache under torch.compile: operators that run the plain code when the graph runs.

So a graph holds no length and no address. Each operator claims to write the cache's handle, which
keeps them in order, and none from being dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._runtime.tracing import is_exporting, outside_graph
from .handles import owner_of
from .layer_cache import LayerCache
from .scoring import Scoring

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.define(f"tileformer::{name}", schema, tags=_TAGS)
    torch.library.impl(f"tileformer::{name}", "default", real)
    torch.library.register_fake(f"tileformer::{name}", fake)
    return getattr(torch.ops.tileformer, name).default


def define_on_cache(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]
) -> Callable[..., Any]:
    """The result and `real` take a `LayerCache` first. `schema` and `fake` have what follows it."""
    operator = _define(
        name,
        f"(Tensor(a!) cache, {schema[1:]}",
        lambda handle, *others: real(owner_of(handle), *others),
        lambda _, *others: fake(*others),
    )

    def call(cache: LayerCache, *others: Any) -> Any:
        if is_exporting():
            raise RuntimeError("a KVCache cannot be exported: a program would not hold its tokens")
        return operator(cache.handle, *others)

    return call


def between_graphs(method: _Function) -> _Function:
    """For code that reads a cache's counts, which are not yet there while a graph is traced."""

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return outside_graph(method, *arguments, **keywords)
        return method(*arguments, **keywords)

    return call  # type: ignore[return-value]


def _attend(
    cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, *others: Any
) -> Tensor:
    *scoring, padding_attends = others
    return cache.attend(q, k, v, padding, Scoring(*scoring), padding_attends).contiguous()


attend = define_on_cache(
    "cache_attend",
    "(Tensor q, Tensor k, Tensor v, Tensor? padding, float scale, float softcap, Tensor? sinks, "
    "Tensor? bias, bool padding_attends) -> Tensor",
    _attend,
    lambda q, *_: q.new_empty(q.shape),
)
append = define_on_cache(
    "cache_append",
    "(Tensor k, Tensor v, Tensor? padding) -> ()",
    LayerCache.append,
    lambda *_: None,
)
lengths = define_on_cache(
    "cache_lengths",
    "(SymInt batch, Device place) -> Tensor",
    lambda cache, *_: cache.lengths.clone(),
    lambda batch, place: torch.empty(batch, dtype=torch.int32, device=place),
)


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError("attention through a KVCache has no gradient; train without cache=")


_refused = _define(
    "cache_gradient", "(Tensor grad) -> Tensor", _refuse, lambda grad: grad.new_empty(())
)


class WithoutGradient(torch.autograd.Function):
    """A model's weights usually require gradients, so the error waits until one is asked for.

    An operator raises it, since a compiler traces the backward along with the forward.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, *sources: Tensor) -> Tensor:
        ctx.shapes = [source.shape for source in sources]
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        never = _refused(grad)
        return None, *[never.expand(shape) for shape in ctx.shapes]
