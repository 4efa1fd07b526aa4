"""`nn.LayerNorm` on the kernels."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._dispatch.interception import NORM, NORM_FORWARD, replaced
from .._dispatch.nested import NestedTokens
from .._dispatch.paths import choose, is_left_to_stock
from .._ops.norm import layer_norm
from .._runtime.internals import member
from .._runtime.tracing import record_call, scripted_as

_WATCHED = NORM_FORWARD + NORM


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and `state_dict`."""

    def _scripted(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    @scripted_as(_scripted)
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_call(self, LayerNorm, input)
        intercepted = replaced(_WATCHED)
        may_leave = intercepted or not isinstance(self, LayerNorm)
        if may_leave and is_left_to_stock(self, LayerNorm, NORM_FORWARD, input):
            return nn.LayerNorm.forward(self, input)
        shape, nested = self.normalized_shape, None
        if input.is_nested and input.dim() == 3 and input.is_contiguous() and len(shape) == 1:
            nested = NestedTokens(self, input)
            input = nested.tokens
        weight, bias = member(self, "weight"), member(self, "bias")
        choice = choose(input, (weight, bias), module=self, stock_because=intercepted)
        normalise = F.layer_norm if choice.path == "stock" else layer_norm
        output = normalise(input, shape, weight, bias, self.eps)
        return output if nested is None else nested.nest(output)
