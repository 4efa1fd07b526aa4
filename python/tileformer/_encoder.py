"""`nn.TransformerEncoder`, without its host syncs."""

import torch
from torch import Tensor, nn

from . import _masks
from ._paths import autocast_dtype

_NAMES = _masks.MaskNames("src_key_padding_mask", "mask")


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, with the same arguments and `state_dict`."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        _masks.check_dtypes(src, src_key_padding_mask, mask, _NAMES)
        padding = _masks.additive(src_key_padding_mask, src.dtype)
        mask = _masks.additive(mask, src.dtype)
        # Stock compares the mask with a causal one, on the host. The kernels skip hidden tiles of
        # any mask, so they do not need to be told.
        is_causal = bool(is_causal)
        output = src
        for layer in self.layers:
            output = layer(output, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
        if padding is not None and mask is None and self._stock_would_nest(src):
            output = output.masked_fill(_right_padding(padding)[..., None], 0.0)
        return output if self.norm is None else self.norm(output)

    def _stock_would_nest(self, src: Tensor) -> bool:
        """Stock's stack then drops the padded positions, and returns zeros in their place."""
        first = self.layers[0]
        return (
            getattr(self, "use_nested_tensor", False)
            and not first.training
            and src.dim() == 3
            and not torch.compiler.is_compiling()
            and torch.backends.mha.get_fastpath_enabled()
            and autocast_dtype() is None
            and not torch.overrides.has_torch_function_unary(src)
            and not (
                torch.is_grad_enabled()
                and any(tensor.requires_grad for tensor in (src, *first.parameters()))
            )
        )


def _right_padding(padding: Tensor) -> Tensor:
    """The hidden positions, if the mask is right padding and nothing else; otherwise none."""
    hidden = padding.isneginf()
    is_padding = (hidden | (padding == 0)).all()
    is_on_the_right = (hidden[:, 1:] >= hidden[:, :-1]).all()
    return hidden & is_padding & is_on_the_right
