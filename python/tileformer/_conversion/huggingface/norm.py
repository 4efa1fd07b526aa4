"""What stands before one of transformers' RMS norms among the bases, each model having its own."""

import functools
import itertools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..._blocks.description import Norm
from ..._dispatch.patches import unpatched
from ..._dispatch.paths import choose
from ..._dispatch.probing import Draw, run_probe
from ..._ops.norm import rms_norm
from ..._runtime.internals import member
from ..._runtime.sharding import arrived
from ..._runtime.tensors import KERNEL_DTYPES
from ..._runtime.tracing import as_constant, untraced
from ..probe import WIDTH, StaysFloat64


class RMSNorm(nn.Module):
    """Llama's kind: its result takes the wider of the input's and the weight's dtypes."""

    stock: ClassVar[Any]  # transformers' class
    _methods: ClassVar[dict[str, Any]]
    _eps_name: ClassVar[str] = "variance_epsilon"
    _weight_offset: ClassVar[float] = 0.0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base = cls.__bases__[-1]
        if not hasattr(cls, "stock") and base is not RMSNorm:  # FSDP derives classes of its own
            names = (name for name in ("forward", "_norm") if hasattr(base, name))
            cls.stock, cls._methods = base, {name: unpatched(getattr(base, name)) for name in names}

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states
        if not isinstance(self, RMSNorm):  # reverted, under a wrapper that still holds this method
            return type(self).forward(self, x)
        if isinstance(x, Proxy):
            return super().forward(x)
        x, weight = arrived(x), member(self, "weight")
        reason = self._why_stock(x, weight) if x.is_cuda else None
        if choose(x, (weight,), module=self, stock_because=reason).path == "stock":
            return super().forward(x)
        return self._normalise(x, weight)

    def _normalise(self, x: Tensor, weight: Tensor) -> Tensor:
        dtype = x.dtype if weight.dtype is x.dtype else self._result_dtype(x.dtype, weight.dtype)
        if self._weight_offset:
            weight = weight.float() + self._weight_offset
        eps = getattr(self, self._eps_name)
        if x.dtype is not dtype:  # never narrowed, since only the result is sure to fit
            x = x.to(torch.promote_types(x.dtype, dtype))
        y = rms_norm(x, weight.shape, weight, eps)
        return y if y.dtype is dtype else y.to(dtype)

    def _why_stock(self, x: Tensor, weight: Tensor) -> str | None:
        if (change := self.patch_of(self)) is not None:
            return f"{type(self).__name__} {change}"
        if weight.shape != x.shape[-1:] or weight.dtype not in KERNEL_DTYPES:
            return "the norm's weight does not have its usual form"
        return _disagreement(type(self))

    @staticmethod
    def _result_dtype(input: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return torch.promote_types(input, weight)

    @classmethod
    def patch_of(cls, module: nn.Module) -> str | None:
        """One that our `forward` would pass over. `module` may have transformers' class."""
        for name, own in cls._methods.items():
            is_hidden = name != "forward" and name in module.__dict__
            if is_hidden or getattr(cls.stock, name) is not own:
                return f"has a patched {name}"
        return None

    @classmethod
    def describe(cls, module: nn.Module, path: str) -> Norm:
        eps = as_constant(getattr(module, cls._eps_name))
        return Norm(f"{path}.weight", None, eps, "rms", cls._weight_offset)


class OffsetRMSNorm(RMSNorm):
    """Gemma's kind: it scales by `1 + weight` in float32, and keeps the input's dtype."""

    _eps_name = "eps"
    _weight_offset = 1.0

    @staticmethod
    def _result_dtype(input: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return input


@untraced
def _disagreement(cls: Any) -> str | None:
    return _probe(cls)


@functools.cache
def _probe(cls: type[RMSNorm]) -> str | None:
    return run_probe(f"this transformers' {cls.stock.__name__}", functools.partial(_agrees, cls))


def _agrees(cls: type[RMSNorm], draw: Draw) -> bool:
    with torch.device("meta"):
        module = cls.stock(WIDTH, eps=0.1)
    x, module.weight = draw(3, WIDTH), nn.Parameter(draw(WIDTH))
    norm = cls.describe(module, "")
    expected = x * (x.square().mean(1, True) + norm.eps).rsqrt()
    with StaysFloat64():
        agrees = torch.allclose(module(x), expected * (module.weight + norm.weight_offset))
    return agrees and all(
        module.to(weight)(x.to(input)).dtype is cls._result_dtype(input, weight)
        for input, weight in itertools.permutations((torch.bfloat16, torch.float32))
    )
