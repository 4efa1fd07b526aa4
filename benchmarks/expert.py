"""The strongest peer: the layer's maths rewritten for speed, for torch.compile to work on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .workloads import Inputs, Workload


class Expert(nn.Module):
    """QKV as views, SDPA's own choice of kernel, and padded tokens packed once for the stack."""

    def __init__(self, stack: nn.TransformerEncoder, workload: Workload, inputs: Inputs) -> None:
        super().__init__()
        self.layers, self.workload = stack.layers, workload
        self.rate = workload.dropout if stack.training else 0.0
        self.real_rows = inputs.real.flatten().nonzero()[:, 0]
        self.starts = F.pad(inputs.real.sum(1).cumsum(0), (1, 0)).int()

    def forward(self, x: Tensor) -> Tensor:
        if self.workload.lengths is None:
            return self._stack(x)
        by_batch = x if self.workload.batch_first else x.transpose(0, 1)
        rows = by_batch.flatten(0, 1)
        packed = self._stack(rows.index_select(0, self.real_rows))
        output = packed.new_zeros(rows.shape).index_copy(0, self.real_rows, packed)
        output = output.view(by_batch.shape)
        return output if self.workload.batch_first else output.transpose(0, 1)

    def _stack(self, x: Tensor) -> Tensor:
        layer: Any
        for layer in self.layers:
            if self.workload.norm_first:
                x = x + self._attention(layer, layer.norm1(x))
                x = x + self._feed_forward(layer, layer.norm2(x))
            else:
                x = layer.norm1(x + self._attention(layer, x))
                x = layer.norm2(x + self._feed_forward(layer, x))
        return x

    def _attention(self, layer: Any, x: Tensor) -> Tensor:
        w, attention = self.workload, layer.self_attn
        qkv = F.linear(x, attention.in_proj_weight, attention.in_proj_bias)
        parts = qkv.unflatten(-1, (3, w.nhead, -1)).unbind(-3)
        if w.lengths is not None:
            context = torch.ops.aten._flash_attention_forward(
                *parts, self.starts, self.starts, w.seq, w.seq, self.rate, w.causal, False
            )[0]
        else:
            split, merge = ((0, 2, 1, 3),) * 2 if w.batch_first else ((1, 2, 0, 3), (2, 0, 1, 3))
            query, key, value = (part.permute(split) for part in parts)
            context = F.scaled_dot_product_attention(query, key, value, None, self.rate, w.causal)
            context = context.permute(merge)
        return F.dropout(attention.out_proj(context.flatten(-2)), self.rate)

    def _feed_forward(self, layer: Any, x: Tensor) -> Tensor:
        hidden = F.dropout(layer.activation(layer.linear1(x)), self.rate)
        return F.dropout(layer.linear2(hidden), self.rate)
