"""`nn.TransformerDecoderLayer` on the kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._dispatch.masks import MaskNames
from .._runtime.internals import member
from .._runtime.tracing import can_leave_graph, outside_graph, record_call, scripted_as
from .attention import MultiheadAttention
from .norm import LayerNorm
from .running import Side, has_padding, mask_for_child, run_one_layer, zeroed

_AS_STOCK_WARNS = "key_padding_mask and attn_mask"
TARGET = "tgt", MaskNames("tgt_key_padding_mask", "tgt_mask", _AS_STOCK_WARNS)
MEMORY = "memory", MaskNames("memory_key_padding_mask", "memory_mask", _AS_STOCK_WARNS)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer`, with the same arguments and `state_dict`.

    `skip_padding` computes the real tokens of the target and the memory only, and returns zeros at
    the target's padded positions. `save_memory` holds less for the backward, which recomputes the
    rest. `fp8` runs the projections in FP8 where that is faster.
    """

    # For converted layers, which were not built by this class.
    skip_padding = False
    save_memory = False
    fp8 = False

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        skip_padding: bool = False,
        save_memory: bool = False,
        fp8: bool = False,
    ) -> None:
        super().__init__(
            d_model,
            nhead,
            dim_feedforward,
            dropout,
            activation,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        self.self_attn.__class__ = self.multihead_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = self.norm3.__class__ = LayerNorm
        self.skip_padding, self.save_memory, self.fp8 = skip_padding, save_memory, fp8

    def _scripted(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Stock's forward, in TorchScript."""
        padding, memory_padding = tgt_key_padding_mask, memory_key_padding_mask
        skipped = padding if self.skip_padding else None
        first = self.self_attn.batch_first if hasattr(self.self_attn, "batch_first") else False
        x = zeroed(tgt, skipped, first)
        memory = zeroed(memory, memory_padding if self.skip_padding else None, first)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), tgt_mask, padding, tgt_is_causal)
            y = self.norm2(x)
            x = x + self._mha_block(y, memory, memory_mask, memory_padding, memory_is_causal)
            x = x + self._ff_block(self.norm3(x))
        else:
            x = self.norm1(x + self._sa_block(x, tgt_mask, padding, tgt_is_causal))
            y = self._mha_block(x, memory, memory_mask, memory_padding, memory_is_causal)
            x = self.norm2(x + y)
            x = self.norm3(x + self._ff_block(x))
        return zeroed(x, skipped, first)

    @scripted_as(_scripted)
    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        arguments = tgt, memory, *masks, tgt_is_causal, memory_is_causal
        if not isinstance(self, TransformerDecoderLayer):  # see is_left_to_stock
            return type(self).forward(self, *arguments)
        if isinstance(tgt, Proxy) or isinstance(memory, Proxy):
            return record_call(self, TransformerDecoderLayer, *arguments)
        own = Side(*TARGET, tgt, tgt_key_padding_mask, tgt_mask, bool(tgt_is_causal))
        other = Side(*MEMORY, memory, memory_key_padding_mask, memory_mask, bool(memory_is_causal))
        if tgt.is_nested or is_nested(memory):
            return self._call_children(own, other)
        if self.skip_padding and has_padding(own, other) and tgt.is_cuda and can_leave_graph():
            return outside_graph(TransformerDecoderLayer.forward, self, *arguments)
        return run_one_layer(self, own, other)

    def _call_children(self, own: Side, memory: Side) -> Tensor:
        return nn.TransformerDecoderLayer.forward(
            self,
            own.tokens,
            memory.tokens,
            mask_for_child(member(self, "self_attn"), own.tokens, own),
            mask_for_child(member(self, "multihead_attn"), own.tokens, memory),
            own.padding,
            memory.padding,
            own.is_causal,
            memory.is_causal,
        )


def is_nested(memory: object) -> bool:
    """What stands in cross-attention's place may take a NestedTensor, or no tensor at all."""
    return getattr(memory, "is_nested", False)
