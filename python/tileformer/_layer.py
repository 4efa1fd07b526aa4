"""`nn.TransformerEncoderLayer` on the kernels."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _C, _masks
from ._attention import MultiheadAttention, token_shape
from ._autograd.attention import KINDS
from ._autograd.support import masks_to_save, needs_gradient
from ._fusion import Parts, read_parts
from ._masks import MaskNames, ScoreShape
from ._nested import run_padded
from ._norm import LayerNorm
from ._paths import AttentionCall, autocast_dtype, choose

_NAMES = MaskNames("src_key_padding_mask", "src_mask")


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with the same arguments and `state_dict`."""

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

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        padding, is_causal = src_key_padding_mask, bool(is_causal)
        _masks.check_dtypes(src, padding, src_mask, _NAMES)
        parts = "" if torch.compiler.is_compiling() else read_parts(self)
        if isinstance(parts, str):
            # Only a stand-in is judged for a NestedTensor, which the children pad themselves.
            judged = src.values() if src.is_nested else src
            choose(judged, (padding, src_mask), module=self, unfused_because=parts)
            return self._call_children(src, padding, src_mask, is_causal)
        if not src.is_nested:
            return self._run_plain(parts, src, padding, src_mask, is_causal)
        if not parts.attention.batch_first:
            raise AssertionError("a NestedTensor src needs batch_first=True")
        return run_padded(
            src,
            lambda padded, mask: self._run_plain(parts, padded, mask, None, is_causal),
            padding,
            src_mask,
        )

    def _run_plain(
        self,
        parts: Parts,
        src: Tensor,
        padding: Tensor | None,
        general: Tensor | None,
        is_causal: bool,
    ) -> Tensor:
        """A layer whose children need not be called: fused wherever the kernels can run."""
        attention = parts.attention
        heads, batch_first = attention.num_heads, attention.batch_first
        batch, length = token_shape(src, "src", attention.embed_dim, batch_first)
        masks = _masks.arrange(
            ScoreShape(batch, heads, length, length), padding, general, _NAMES, is_causal=is_causal
        )
        choice = choose(
            src,
            (padding, general),
            module=self,
            attention=AttentionCall(attention.embed_dim // heads, masks[:2]),
            path="fused",
        )
        if choice.path == "stock":
            return self._call_children(src, padding, general, is_causal)
        options = _C.LayerOptions(
            heads,
            batch_first or batch is None,
            self.norm_first,
            masks.causal,
            parts.activation,
            KINDS[choice.attention],
            parts.eps,
            parts.dropout,
            autocast_dtype(),
        )
        differentiable = needs_gradient((src, *parts.parameters, masks.padding, masks.general))
        output = _C.encoder_layer(
            src[None] if batch is None else src,
            parts.parameters,
            masks_to_save(masks) if differentiable else masks[:2],
            options,
            differentiable,
        )
        return output[0] if batch is None else output

    def _call_children(
        self, x: Tensor, padding: Tensor | None, general: Tensor | None, is_causal: bool
    ) -> Tensor:
        """Stock's training path, with stock's arguments for the children."""
        attention = self.self_attn
        needs_mask = is_causal and general is None and not isinstance(attention, MultiheadAttention)
        if needs_mask and not x.is_nested:
            length = x.size(-2 if getattr(attention, "batch_first", False) else 0)
            general = _masks.causal_mask(length, length, x)
        padding, general = _masks.additive(padding, x.dtype), _masks.additive(general, x.dtype)
        if self.norm_first:
            x = x + self._sa_block(self.norm1(x), general, padding, is_causal=is_causal)
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(x + self._sa_block(x, general, padding, is_causal=is_causal))
        return self.norm2(x + self._ff_block(x))
