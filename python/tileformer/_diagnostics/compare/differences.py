"""How far one side's tensors are from the other's."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

# Masked logits are -inf or about this low. Where they agree, they say nothing about the scale.
_MASKED = 1e4


class Worst(NamedTuple):
    difference: float
    name: str
    together: float | None = None  # of all the tensors, taken as one


def of_outputs(
    ours: Mapping[str, Tensor], stock: Mapping[str, Tensor], real: Mapping[str, Tensor]
) -> Worst:
    differences = dict.fromkeys(sorted(ours.keys() ^ stock.keys()), math.inf)
    for name in filter(ours.__contains__, stock):
        differences[name] = of_output(ours[name], stock[name], real.get(name))
    return _worst(differences)


def of_output(ours: Tensor, stock: Tensor, real: Tensor | None) -> float:
    """By the largest element, as a norm hides one bad row. Of integers, the share that differ."""
    if ours.shape != stock.shape:
        return math.inf
    if real is not None:
        ours, stock = ours.masked_fill(~real, 0), stock.masked_fill(~real, 0)
    if stock.numel() == 0:
        return 0.0
    if not (stock.is_floating_point() or stock.is_complex()):
        return int((ours != stock).sum()) / stock.numel()
    ours, stock = _widened(ours), _widened(stock)
    same, sizes = ours == stock, stock.abs()
    error = (ours - stock).abs().masked_fill_(same, 0).max()
    return _ratio(float(error), float(sizes.masked_fill_(same & (sizes >= _MASKED), 0).max()))


def of_gradients(ours: Mapping[str, Tensor], stock: Mapping[str, Tensor]) -> Worst | None:
    """By the root mean square, since a ReLU's gate flips on rounding and moves single elements.

    A parameter is measured against the largest gradient in its module. Some, like the keys' bias,
    have a true gradient of zero, and hold rounding error alone.
    """
    errors, scales = {}, dict[str, float]()
    error_norm = norm = 0.0
    for name in {**stock, **ours}:
        own, theirs = (
            _widened(side.get(name, torch.zeros((), device="cpu"))) for side in (ours, stock)
        )
        error, size = _norm(own - theirs), _norm(theirs)
        root = max(own.numel(), theirs.numel()) ** 0.5
        errors[name] = error / root
        scales[_owner(name)] = max(scales.get(_owner(name), 0.0), size / root)
        error_norm, norm = math.hypot(error_norm, error), math.hypot(norm, size)
    differences = {name: _ratio(error, scales[_owner(name)]) for name, error in errors.items()}
    return _worst(differences)._replace(together=_ratio(error_norm, norm)) if errors else None


def _owner(name: str) -> str:
    module, _, own_name = name.rpartition(".")
    return module if own_name.endswith(("weight", "bias")) else name


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def _norm(tensor: Tensor) -> float:
    exact = torch.promote_types(tensor.dtype, torch.float64)
    return float(torch.linalg.vector_norm(tensor, dtype=exact))


def _ratio(error: float, scale: float) -> float:
    if error == 0 or not math.isfinite(error):
        return error
    return error / scale if scale else math.inf


def _worst(differences: Mapping[str, float]) -> Worst:
    name = max(differences, key=lambda name: (math.isnan(differences[name]), differences[name]))
    return Worst(differences[name], name)
