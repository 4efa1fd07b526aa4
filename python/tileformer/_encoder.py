"""`nn.TransformerEncoder`, without its host syncs."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import _masks
from ._cache import KVCache
from ._cached_forward import run_stack
from ._fused import FusedLayer
from ._fusion import difference, read_parts
from ._layer import TransformerEncoderLayer
from ._padding import can_pack, run_packed
from ._patches import forwards
from ._paths import autocast_dtype
from ._tracing import can_leave_graph, outside_graph, record_call, scripted_as

_NAMES = _masks.MaskNames("src_key_padding_mask", "mask")
_PLAIN_LAYERS = forwards(TransformerEncoderLayer)


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, with the same arguments and `state_dict`.

    `skip_padding` and `save_memory` are turned on in its layers, as by `convert`. `forward` also
    takes `cache=`, a `KVCache`.
    """

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
        *,
        skip_padding: bool = False,
        save_memory: bool = False,
    ) -> None:
        from ._convert import convert  # which imports this module

        super().__init__(encoder_layer, num_layers, norm, enable_nested_tensor, mask_check)
        if skip_padding or save_memory:
            convert(self.layers, skip_padding=skip_padding, save_memory=save_memory)

    def _scripted(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """The same, in TorchScript."""
        padding, causal = src_key_padding_mask, False if is_causal is None else is_causal
        for layer in self.layers:
            src = layer(src, src_mask=mask, is_causal=causal, src_key_padding_mask=padding)
        is_inference = not (self.training or src.requires_grad or torch.is_autocast_enabled())
        would_nest = self.use_nested_tensor and is_inference and src.dim() == 3 and mask is None
        if padding is not None and would_nest:
            if not padding.is_floating_point():
                padding = torch.where(padding, float("-inf"), 0.0)
            src = src.masked_fill(_right_padding(padding).unsqueeze(-1), 0.0)
        if self.norm is not None:
            src = self.norm(src)
        return src

    @scripted_as(_scripted)
    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        cache: KVCache | None = None,
    ) -> Tensor:
        if cache is not None:
            return run_stack(self, src, src_key_padding_mask, is_causal, cache)
        if isinstance(src, Proxy):
            return record_call(self, TransformerEncoder, src, mask, src_key_padding_mask, is_causal)
        if src_key_padding_mask is not None and can_leave_graph() and self._skips_padding(src):
            forward = TransformerEncoder.forward
            return outside_graph(forward, self, src, mask, src_key_padding_mask, is_causal)
        _masks.check_dtypes(src, src_key_padding_mask, mask, _NAMES)
        # Stock compares the mask with a causal one, on the host. The kernels skip hidden tiles of
        # any mask, so they do not need to be told.
        is_causal = bool(is_causal)
        padding = src_key_padding_mask
        if padding is not None and (packed := self._packable_layers(src, padding, mask, is_causal)):
            output = run_packed(packed, src, padding)
        else:
            output = self._call_layers(src, padding, mask, is_causal)
        return output if self.norm is None else self.norm(output)

    def _skips_padding(self, src: Tensor) -> bool:
        return src.is_cuda and any(getattr(layer, "skip_padding", False) for layer in self.layers)

    def _call_layers(
        self, src: Tensor, padding: Tensor | None, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        padding, mask = _masks.additive(padding, src.dtype), _masks.additive(mask, src.dtype)
        output = src
        for layer in self.layers:
            output = layer(output, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
        if padding is not None and mask is None and self._stock_would_nest(src):
            output = output.masked_fill(_right_padding(padding)[..., None], 0.0)
        return output

    def _packable_layers(
        self, src: Tensor, padding: Tensor, mask: Tensor | None, is_causal: bool
    ) -> list[FusedLayer]:
        """All of the layers, if tokens can stay packed from one to the next; otherwise none."""
        if torch.compiler.is_compiling() or src.is_nested:
            return []
        packable = []
        for layer in self.layers:
            if difference(layer, _PLAIN_LAYERS) is not None or not layer.skip_padding:
                return []
            assert isinstance(layer, TransformerEncoderLayer)
            fused = layer._fuse(read_parts(layer), src, padding, mask, is_causal)
            if fused is None or not can_pack(fused):
                return []
            packable.append(fused)
        return packable if len({f.parts.attention.batch_first for f in packable}) == 1 else []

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
