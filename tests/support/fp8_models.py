"""Telling whether a model ran in FP8, and how far that moved its results."""

import contextlib

import torch

from tileformer._diagnostics.compare.sides import no_kernels

from .accuracy import stock_training_path
from .profiling import kernels_of
from .stand_in import rows_of_layers

ALL_IN_FP8 = "in FP8: every projection"


def accounts(model, *inputs, **arguments):
    """What `explain` says of FP8, for each layer."""
    rows = rows_of_layers(model, *inputs, **arguments)
    assert all(row.path == "fused" for row in rows), rows
    return [row.reason.partition("; ")[2] for row in rows]


def assert_in_fp8(model, *inputs, **arguments):
    assert set(accounts(model, *inputs, **arguments)) == {ALL_IN_FP8}


@contextlib.contextmanager
def launching(device, *kernels):
    """On a GPU, the block must launch a kernel with each of these in its name."""
    with kernels_of() if device == "cuda" else contextlib.nullcontext(kernels) as names:
        yield
    assert all(any(kernel in name for name in names) for kernel in kernels), set(names)


@contextlib.contextmanager
def on_stock():
    """For `TransformerBlock` too, which has no stock class."""
    with no_kernels(), stock_training_path():
        yield


def errors(results, exact):
    """Of each tensor, relative and by the norm. NaN counts as infinite."""
    assert results.keys() == exact.keys()
    ratios = [(results[name].float() - x).norm() / x.norm() for name, x in exact.items()]
    return dict(zip(exact, torch.stack(ratios).nan_to_num(torch.inf).tolist(), strict=True))


def assert_within(results, exact, bound):
    """One rounding to FP8 costs 0.027, so a far smaller error means that none was made."""
    found = errors(results, exact)
    assert 0.015 < max(found.values()) <= bound, found
