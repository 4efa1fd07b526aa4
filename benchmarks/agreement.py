"""The check that comes before any timing: contenders must compute the same thing."""

from collections.abc import Sequence

import torch
from torch import Tensor


class DisagreementError(RuntimeError):
    pass


def distance(results: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The largest relative error in the norm; NaN if there is any."""
    errors = [
        (result.double() - expected).norm() / expected.double().norm()
        for result, expected in zip(results, reference, strict=True)
    ]
    return torch.stack(errors).max().item()


def pooled_distance(results: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The relative error of all the tensors as one, for where some, like a key bias's gradient,
    hold only rounding noise."""
    norms = [
        torch.stack([(result.float() - expected).norm(), expected.float().norm()])
        for result, expected in zip(results, reference, strict=True)
    ]
    error, size = torch.stack(norms).norm(dim=0)
    return (error / size).item()


def tolerance(dtype: torch.dtype, *, gated: bool = False) -> float:
    """ReLU's gate flips on rounding, which moves gradients by the square root of the share."""
    if dtype is torch.float32:
        return 1e-2 if gated else 1e-4
    return 0.15 if gated else 0.03


def require_agreement(what: str, found: float, limit: float) -> None:
    if not found <= limit:
        raise DisagreementError(
            f"{what} disagrees with stock's training path: relative error {found:.3g} > {limit:.3g}"
        )
