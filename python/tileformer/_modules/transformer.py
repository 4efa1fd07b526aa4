"""`nn.Transformer`, with tileformer's two stacks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy

from .._runtime.tracing import record_call, scripted_as, warn
from .decoder import TransformerDecoder
from .encoder import TransformerEncoder
from .replacement import IN_A_LAYER, Replacements, replace_classes, turn_on_in_parts

IN_A_TRANSFORMER: Replacements = {
    **IN_A_LAYER,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
}


class Transformer(nn.Transformer):
    """`torch.nn.Transformer`, with the same arguments and `state_dict`.

    `skip_padding`, `save_memory` and `fp8` are turned on in its layers, as by `convert`. Without
    any of them, a `custom_encoder` or `custom_decoder` is left as it is.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        custom_encoder: Any | None = None,
        custom_decoder: Any | None = None,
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
            num_encoder_layers,
            num_decoder_layers,
            dim_feedforward,
            dropout,
            activation,
            custom_encoder,
            custom_decoder,
            layer_norm_eps,
            batch_first,
            norm_first,
            bias,
            device,
            dtype,
        )
        for stack, custom in ((self.encoder, custom_encoder), (self.decoder, custom_decoder)):
            if custom is None:
                replace_classes(stack, IN_A_TRANSFORMER)
        options = {"skip_padding": skip_padding, "save_memory": save_memory, "fp8": fp8}
        turn_on_in_parts(self.children(), IN_A_TRANSFORMER, options)

    @scripted_as(nn.Transformer.forward)  # which needs no global of its own file but `Tensor`
    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, tgt_mask, memory_mask
        paddings = src_key_padding_mask, tgt_key_padding_mask, memory_key_padding_mask
        arguments = src, tgt, *masks, *paddings, src_is_causal, tgt_is_causal, memory_is_causal
        if isinstance(src, Proxy) or isinstance(tgt, Proxy):
            return record_call(self, Transformer, *arguments)
        is_unmasked = memory_key_padding_mask is None and memory_mask is None
        if src_key_padding_mask is not None and is_unmasked and _skips_padding(self.encoder):
            warn(
                "skip_padding leaves zeros at the source's padding, which the decoder attends to "
                "unless it is given memory_key_padding_mask",
                4,
            )
        return nn.Transformer.forward(self, *arguments)


def _skips_padding(encoder: Any) -> bool:
    layers = encoder.layers if isinstance(encoder, nn.TransformerEncoder) else ()
    return any(getattr(layer, "skip_padding", False) for layer in layers)
