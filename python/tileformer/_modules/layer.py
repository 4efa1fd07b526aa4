"""`nn.TransformerEncoderLayer` on the kernels."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._blocks.call import Layers
from .._decoding.cache import KVCache
from .._dispatch.children import watched_everywhere
from .._dispatch.fused import fuse
from .._dispatch.interception import LAYER_FORWARD, replaced
from .._dispatch.masks import MaskNames, ScoreShape, arrange, check_dtypes
from .._dispatch.nested import NestedTokens
from .._dispatch.padding import can_pack, plan_packing, run_packed, run_zeroed
from .._dispatch.reading import Reading, read
from .._ops.masks import Masks, additive, causal_mask, hidden_positions
from .._runtime.internals import member
from .._runtime.tracing import (
    can_leave_graph,
    outside_graph,
    record_call,
    scripted_as,
    through_operators,
)
from .attention import MultiheadAttention, token_shape
from .cached_forward import run_layer
from .norm import LayerNorm
from .reader import describe

_NAMES = MaskNames("src_key_padding_mask", "src_mask")


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with the same arguments and `state_dict`.

    `skip_padding` computes real tokens only, and returns zeros at padded positions. `save_memory`
    holds less for the backward, which recomputes the rest. `forward` also takes `cache=`, a
    `KVCache`.
    """

    # For converted layers, which were not built by this class.
    skip_padding = False
    save_memory = False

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
        self.skip_padding, self.save_memory = skip_padding, save_memory

    def _scripted(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Stock's training path, in TorchScript."""
        padding = src_key_padding_mask
        hidden: Tensor | None = None
        if self.skip_padding and padding is not None:
            hidden = hidden_positions(padding)
            hidden = (hidden if self.self_attn.batch_first else hidden.t()).unsqueeze(-1)
        x = src if hidden is None else src.masked_fill(hidden, 0.0)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), src_mask, padding, is_causal=is_causal)
            x = x + self._ff_block(self.norm2(x))
        else:
            x = self.norm1(x + self._sa_block(x, src_mask, padding, is_causal=is_causal))
            x = self.norm2(x + self._ff_block(x))
        return x if hidden is None else x.masked_fill(hidden, 0.0)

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
        if src.is_nested:
            return self._run_nested(src, (padding, src_mask), is_causal)
        fused = fuse_layers([self], src, padding, src_mask, is_causal)

        def run(x: Tensor) -> Tensor:
            return fused.run(x) if fused else self._call_children(x, padding, src_mask, is_causal)

        if padding is None or not self.skip_padding:
            return run(src)
        if fused and can_pack():
            return run_packed(fused, src, plan_packing(self, fused, src, padding))
        return run_zeroed(run, src, padding, getattr(self.self_attn, "batch_first", False), _NAMES)

    def _run_nested(self, src: Tensor, masks: Sequence[Tensor | None], is_causal: bool) -> Tensor:
        nested = NestedTokens(self, src, *masks)
        if not getattr(self.self_attn, "batch_first", True):
            raise AssertionError("a NestedTensor src needs batch_first=True")
        fused = fuse_layers([self], nested.tokens, None, None, is_causal)
        if fused and not through_operators():
            return nested.nest(fused.run(nested.tokens[None], nested.sequences())[0])
        # Hooks get what stock would give them.
        if watched_everywhere() or isinstance(read(self, describe)[0], str):
            return self._call_children(src.contiguous(), None, None, is_causal)

        def run(x: Tensor, padding: Tensor) -> Tensor:
            fused = fuse_layers([self], x, padding, None, is_causal)
            return fused.run(x) if fused else self._call_children(x, padding, None, is_causal)

        return nested.run_padded(run)

    def _call_children(
        self, x: Tensor, padding: Tensor | None, general: Tensor | None, is_causal: bool
    ) -> Tensor:
        """Stock's training path, with stock's arguments for the children."""
        attention = self.self_attn
        needs_mask = is_causal and general is None and not isinstance(attention, MultiheadAttention)
        if needs_mask and not x.is_nested:
            length = x.size(-2 if getattr(attention, "batch_first", False) else 0)
            general = causal_mask(length, length, x)
        padding, general = additive(padding, x.dtype), additive(general, x.dtype)
        if replaced(LAYER_FORWARD) is not None:
            return super().forward(x, general, padding, is_causal)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), general, padding, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x + self._sa_block(x, general, padding, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))


def fuse_layers(
    layers: Sequence[nn.Module],
    src: Tensor,
    padding: Tensor | None,
    general: Tensor | None,
    is_causal: bool,
) -> Layers | None:
    def arrange_masks(reading: Reading) -> Masks:
        width = member(layers[0], "self_attn").embed_dim
        batch, length = token_shape(src, "src", width, reading.description.batch_first)
        if padding is None and general is None:
            return Masks(None, None, is_causal)
        scores = ScoreShape(batch, reading.heads, length, length)
        return arrange(scores, padding, general, _NAMES, is_causal=is_causal)

    return fuse(layers, describe, src, arrange_masks)
