"""Running a check of another library's module, apart from all that the caller has set up."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.internals import builtins
from .controls import changed
from .interception import context_parallel

Draw = Callable[..., Tensor]  # from sizes to a normal float64 tensor
_SDPA = "scaled_dot_product_attention"


def run_probe(name: str, agrees: Callable[[Draw], bool]) -> str | None:
    """The reason not to fuse, which speaks of `name`. The caller keeps it."""
    # A new thread has none of the caller's modes, transforms, autocast or tracing. It would have
    # `context_parallel`'s attention, which waits for the other ranks, and `sdpa_kernel`'s choice.
    own_attention = changed(_SDPA, getattr(builtins, _SDPA), F)
    apart = own_attention if context_parallel() else contextlib.nullcontext()
    with apart, _math_attention_allowed(), ThreadPoolExecutor(1) as thread:
        probe = thread.submit(_run, agrees)
    if (error := probe.exception()) is not None:
        return f"a probe of {name} raised {error!r}"
    return None if probe.result() else f"{name} differs from ours on a probe"


@contextlib.contextmanager
def _math_attention_allowed() -> Iterator[None]:
    """The one kind that serves every call in float64."""
    was_allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_math_sdp(was_allowed)


@torch.no_grad()
def _run(agrees: Callable[[Draw], bool]) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=torch.float64, device="cpu")

    return agrees(draw)
