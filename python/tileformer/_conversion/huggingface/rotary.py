"""What stands before one of transformers' rotary embeddings among the bases.

It makes the same cosines and sines with fewer launches, which are what a decoded token waits for.
The operators are PyTorch's, so there is no path for `explain` to report or `strict` to forbid.
"""

import functools
import itertools
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._dispatch.patches import unpatched
from ..._dispatch.paths import is_ordinary
from ..._dispatch.probing import Draw, run_probe
from ..._runtime.tensors import KERNEL_DTYPES
from .arguments import by_name, positional_names

# The others' frequencies change with the call's positions.
_FIXED_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


class RotaryEmbedding(nn.Module):
    stock: ClassVar[Any]  # transformers' class
    _stock_forward: ClassVar[Any]
    _names: ClassVar[tuple[str, ...]]  # of its arguments, with any "layer_type"
    _has_no_path = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, RotaryEmbedding):  # reverted, under a wrapper that holds this
            return type(self).forward(self, *args, **kwargs)
        tables = None if torch.compiler.is_compiling() else self._own_tables(args, kwargs)
        return tables or super().forward(*args, **kwargs)

    def _own_tables(self, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
        """None if stock must make them. Nothing is kept, since a buffer can change unseen."""
        cls, given = type(self), by_name(self._names, args, kwargs)
        if given is None or given.keys() != {*cls._names}:
            return None
        if cls.stock.forward is not cls._stock_forward:
            return None
        x, positions = given.get("x"), given.get("position_ids")
        kind, prefix = getattr(self, "rope_type", None), ""
        if isinstance(kind, dict) and (layer_type := given.get("layer_type")):
            kind, prefix = kind.get(layer_type), f"{layer_type}_"
        frequencies = getattr(self, f"{prefix}inv_freq", None)
        scaling = getattr(self, f"{prefix}attention_scaling", None)
        if not (type(x) is Tensor and type(positions) is Tensor and type(frequencies) is Tensor):
            return None
        is_usual = (
            kind in _FIXED_KINDS
            and isinstance(scaling, (float, int))
            and is_ordinary(x, (positions, frequencies))
            and (positions.dim(), frequencies.dim()) == (2, 1)
            and positions.dtype is torch.int64
            and frequencies.dtype in KERNEL_DTYPES
            and not frequencies.requires_grad
            and positions.device == frequencies.device == x.device
            and _disagreement(cls.stock, kind, bool(prefix)) is None
        )
        return _tables(positions, frequencies, scaling, x.dtype) if is_usual else None


def rotary_class(file: ModuleType, name: str, home: str) -> type[RotaryEmbedding] | None:
    """Ours, for the module `home`. None if the model's file has no such class, as after a patch."""
    stock = getattr(file, name, None)
    if not (isinstance(stock, type) and issubclass(stock, nn.Module)):
        return None
    own = {"_stock_forward": unpatched(stock.forward), "_names": positional_names(stock.forward)}
    return type(name, (RotaryEmbedding, stock), {"__module__": home, "stock": stock, **own})


def _tables(
    positions: Tensor, frequencies: Tensor, scaling: Any, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """From [batch, tokens] and [size / 2] to [batch, tokens, size], computed in float32."""
    twice = frequencies.float().expand(2, -1)
    angles = (positions.view(*positions.shape, 1, 1) * twice).flatten(2).contiguous()
    if scaling != 1:
        return (angles.cos() * scaling).to(dtype), (angles.sin() * scaling).to(dtype)
    cos, sin = torch.empty_like(angles, dtype=dtype), torch.empty_like(angles, dtype=dtype)
    return torch.cos(angles, out=cos), torch.sin(angles, out=sin)  # rounded as they are stored


@functools.cache
def _disagreement(stock: Any, kind: str, has_layer_types: bool) -> str | None:
    agrees = functools.partial(_agrees, stock, kind, has_layer_types)
    return run_probe(f"this transformers' {stock.__name__}", agrees)


def _agrees(stock: Any, kind: str, has_layer_types: bool, draw: Draw) -> bool:
    """The module has only what ours reads, so a release that reads more raises."""
    module = stock.__new__(stock)
    nn.Module.__init__(module)
    module.rope_type = {"some": kind} if has_layer_types else kind
    prefix, layer_type = ("some_", ["some"]) if has_layer_types else ("", [])
    positions = (1000 * draw(2, 5)).long()
    for scaling, dtype in itertools.product((1.0, 1.3), (torch.float32, torch.bfloat16)):
        frequencies = draw(4).to(dtype)
        setattr(module, f"{prefix}inv_freq", frequencies)
        setattr(module, f"{prefix}attention_scaling", scaling)
        theirs = module.forward(draw(2, 5, 8).to(dtype), positions, *layer_type)
        pairs = zip(theirs, _tables(positions, frequencies, scaling, dtype), strict=True)
        if not all(a.dtype is b.dtype and torch.equal(a, b) for a, b in pairs):
            return False
    return True
