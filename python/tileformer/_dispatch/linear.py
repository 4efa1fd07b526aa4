"""`linear`, on whichever path serves it."""

from torch import Tensor

from .._ops import linear as kernels
from .._runtime.internals import builtins
from .paths import choose


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    is_stock = choose(input, (weight, bias)).path == "stock"
    return (builtins if is_stock else kernels).linear(input, weight, bias)
