import contextlib

import pytest
import torch

import tileformer
from tileformer import _paths


def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the stock path, and on the kernels."""
    return request.param


@contextlib.contextmanager
def nan_filled_allocations():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _test_conditions(request):
    """A GPU test cannot fall back, and sees NaN wherever a kernel fails to write."""
    torch.manual_seed(0)
    _paths._warned.clear()
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("gpu"):
            stack.enter_context(tileformer.strict())
            stack.enter_context(nan_filled_allocations())
        yield


@pytest.fixture
def one_thread():
    """For counting memory: autograd's own thread lets go of gradients a moment after it returns."""
    with torch.autograd.set_multithreading_enabled(False):
        yield


@pytest.fixture
def lenient():
    """Lifts `strict`, for a test of the stock path on a GPU."""
    with tileformer._controls.changed("strict", False):
        yield


@pytest.fixture
def pinned(request):
    """See `support.kinds.each_kind`."""
    if request.param.kind == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    with tileformer.use_attention(request.param.kind):
        yield request.param
