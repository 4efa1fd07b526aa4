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


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and `state_dict`."""

    def _scripted(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    @scripted_as(_scripted)
    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_call(self, LayerNorm, input)
        if is_left_to_stock(self, LayerNorm, NORM_FORWARD, input):
            return nn.LayerNorm.forward(self, input)
        is_nested_tokens = input.is_nested and input.dim() == 3 and input.is_contiguous()
        if is_nested_tokens and len(self.normalized_shape) == 1:
            nested = NestedTokens(self, input)
            return nested.nest(self._normalise(nested.tokens))
        return self._normalise(input)

    def _normalise(self, input: Tensor) -> Tensor:
        weight, bias = member(self, "weight"), member(self, "bias")
        choice = choose(input, (weight, bias), module=self, stock_because=replaced(NORM))
        normalise = F.layer_norm if choice.path == "stock" else layer_norm
        return normalise(input, self.normalized_shape, weight, bias, self.eps)
