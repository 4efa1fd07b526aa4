"""`nn.TransformerEncoderLayer` on the kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._decoding.cache import KVCache
from .._dispatch.children import watched_everywhere
from .._dispatch.interception import ENCODER_LAYER_FORWARD, replaced
from .._dispatch.masks import MaskNames, check_dtypes
from .._dispatch.nested import NestedTokens
from .._dispatch.reading import read
from .._ops.masks import additive
from .._runtime.tracing import (
    can_leave_graph,
    outside_graph,
    record_call,
    scripted_as,
    through_operators,
)
from .attention import MultiheadAttention
from .cached_forward import run_layer
from .norm import LayerNorm
from .reader import describe
from .running import Side, fuse_layers, mask_for_child, run_one_layer, zeroed

_NAMES = MaskNames("src_key_padding_mask", "src_mask")
SOURCE = "src", _NAMES


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with the same arguments and `state_dict`.

    `skip_padding` computes real tokens only, and returns zeros at padded positions. `save_memory`
    holds less for the backward, which recomputes the rest. `fp8` runs the projections in FP8 where
    that is faster. `forward` also takes `cache=`, a `KVCache`.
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
        self.self_attn.__class__ = MultiheadAttention
        self.norm1.__class__ = self.norm2.__class__ = LayerNorm
        self.skip_padding, self.save_memory, self.fp8 = skip_padding, save_memory, fp8

    def _scripted(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Stock's training path, in TorchScript."""
        padding = src_key_padding_mask
        skipped = padding if self.skip_padding else None
        x = zeroed(src, skipped, self.self_attn.batch_first)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), src_mask, padding, is_causal=is_causal)
            x = x + self._ff_block(self.norm2(x))
        else:
            x = self.norm1(x + self._sa_block(x, src_mask, padding, is_causal=is_causal))
            x = self.norm2(x + self._ff_block(x))
        return zeroed(x, skipped, self.self_attn.batch_first)

    @scripted_as(_scripted)
    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        if not isinstance(self, TransformerEncoderLayer):  # see is_left_to_stock
            return type(self).forward(self, src, src_mask, src_key_padding_mask, is_causal)
        if cache is not None:
            return run_layer(self, src, src_key_padding_mask, is_causal, cache)
        if isinstance(src, Proxy):
            masks = src_mask, src_key_padding_mask
            return record_call(self, TransformerEncoderLayer, src, *masks, is_causal)
        padding, is_causal = src_key_padding_mask, bool(is_causal)
        packs = src.is_nested or (padding is not None and self.skip_padding and src.is_cuda)
        if packs and can_leave_graph():
            forward = TransformerEncoderLayer.forward
            return outside_graph(forward, self, src, src_mask, padding, is_causal)
        check_dtypes(src, padding, src_mask, _NAMES)
        own = Side(*SOURCE, src, padding, src_mask, is_causal)
        if src.is_nested:
            return self._run_nested(own)
        return run_one_layer(self, own)

    def _run_nested(self, own: Side) -> Tensor:
        nested = NestedTokens(self, own.tokens, own.padding, own.general)
        if not getattr(self.self_attn, "batch_first", True):
            raise AssertionError("a NestedTensor src needs batch_first=True")
        fused = fuse_layers([self], own._replace(tokens=nested.tokens))
        if fused and not through_operators():
            return nested.nest(fused.run(nested.tokens[None], nested.sequences())[0])
        # Hooks get what stock would give them.
        if watched_everywhere() or isinstance(read(self, describe)[0], str):
            return self._call_children(own._replace(tokens=own.tokens.contiguous()))

        def run(x: Tensor, padding: Tensor) -> Tensor:
            padded = own._replace(tokens=x, padding=padding)
            fused = fuse_layers([self], padded)
            return fused.run(x) if fused else self._call_children(padded)

        return nested.run_padded(run)

    def _call_children(self, own: Side, memory: None = None) -> Tensor:
        """Stock's training path, with stock's arguments for the children."""
        x, is_causal = own.tokens, own.is_causal
        padding = additive(own.padding, x.dtype)
        general = additive(mask_for_child(self.self_attn, x, own), x.dtype)
        if replaced(ENCODER_LAYER_FORWARD) is not None:
            return super().forward(x, general, padding, is_causal)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), general, padding, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x + self._sa_block(x, general, padding, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))
