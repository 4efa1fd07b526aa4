"""`nn.TransformerEncoder`, which syncs with the host only where it needs the answer."""

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._decoding.cache import KVCache
from .._dispatch.interception import ENCODER_FORWARD
from .._dispatch.masks import MaskNames, check_dtypes
from .._dispatch.padding import can_pack, plan_packing, run_packed, run_zeroed
from .._dispatch.patches import forwards
from .._dispatch.paths import is_left_to_stock
from .._dispatch.reading import at_path
from .._ops.masks import additive, hidden_positions
from .._runtime.internals import member
from .._runtime.tensors import autocast_dtype
from .._runtime.tracing import (
    can_leave_graph,
    is_exporting,
    outside_graph,
    record_call,
    scripted_as,
)
from .cached_forward import run_stack
from .layer import SOURCE, TransformerEncoderLayer
from .replacement import IN_A_LAYER, turn_on_in_parts
from .running import Side
from .stacks import all_layers_skip, any_layer_packs, fuse_stack, looks_causal

_NAMES = MaskNames("src_key_padding_mask", "mask")
_PLAIN_LAYERS = forwards(TransformerEncoderLayer)
_OWNERS = ("self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2.", "norm1.", "norm2.")
_WEIGHTS = [owner + name for owner in _OWNERS for name in ("weight", "bias")]


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder`, with the same arguments and `state_dict`.

    `skip_padding`, `save_memory` and `fp8` are turned on in its layers, as by `convert`. `forward`
    also takes `cache=`, a `KVCache`.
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
        fp8: bool = False,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm, enable_nested_tensor, mask_check)
        options = {"skip_padding": skip_padding, "save_memory": save_memory, "fp8": fp8}
        turn_on_in_parts(self.layers, IN_A_LAYER, options)

    def _scripted(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """The same, in TorchScript."""
        padding, causal = src_key_padding_mask, False if is_causal is None else is_causal
        is_inference = not (self.training or torch.is_autocast_enabled())
        would_nest = self.use_nested_tensor and is_inference and src.dim() == 3 and mask is None
        hidden: Tensor | None = None
        if padding is not None and would_nest and torch.is_grad_enabled():
            # One token tells whether the first layer needs gradients, whatever its children are.
            would_nest = not self.layers[0](src[:1, :1]).requires_grad
        if padding is not None and would_nest:
            hidden = _right_padding(padding).unsqueeze(-1)
        if hidden is not None:
            src = src.masked_fill(hidden, 0.0)
        for layer in self.layers:
            src = layer(src, src_mask=mask, is_causal=causal, src_key_padding_mask=padding)
        if hidden is not None:
            src = src.masked_fill(hidden, 0.0)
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
        padding = src_key_padding_mask
        if cache is not None:
            return run_stack(self, _PLAIN_LAYERS, src, padding, is_causal, cache)
        if isinstance(src, Proxy):
            return record_call(self, TransformerEncoder, src, mask, padding, is_causal)
        if is_left_to_stock(self, TransformerEncoder, ENCODER_FORWARD, src):
            return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
        if padding is not None and can_leave_graph() and any_layer_packs(self, src):
            return outside_graph(TransformerEncoder.forward, self, src, mask, padding, is_causal)
        check_dtypes(src, padding, mask, _NAMES)
        if is_causal is None:
            is_causal = looks_causal(self, _PLAIN_LAYERS, mask)
        own = Side(*SOURCE, src, padding, mask, bool(is_causal))
        output = self._run_layers(own) if padding is None else self._run_padded(own, padding)
        norm = member(self, "norm")
        return output if norm is None else norm(output)

    def _run_layers(self, own: Side) -> Tensor:
        src = own.tokens
        if own.padding is None or not any_layer_packs(self, src):
            fused = fuse_stack(self, _PLAIN_LAYERS, own)
            if fused:
                return fused.run(src)
        padding, mask = additive(own.padding, src.dtype), additive(own.general, src.dtype)
        for layer in self.layers:
            src = layer(src, src_mask=mask, is_causal=own.is_causal, src_key_padding_mask=padding)
        return src

    def _run_padded(self, own: Side, padding: Tensor) -> Tensor:
        src, skips_any = own.tokens, all_layers_skip(self)
        skips_right = own.general is None and self._stock_would_nest(src)

        def call_layers(x: Tensor) -> Tensor:
            return self._run_layers(own._replace(tokens=x))

        if not (skips_any or skips_right):
            return self._run_layers(own)
        if src.is_cuda and can_pack() and (layers := fuse_stack(self, _PLAIN_LAYERS, own)):
            plan = plan_packing(self, layers, src, padding)
            if skips_any or not (plan.moved or plan.biased):
                return run_packed(layers, src, plan)
        elif skips_right:
            return run_zeroed(call_layers, src, _right_padding(padding), True, _NAMES)
        return self._run_layers(own)

    def _stock_would_nest(self, src: Tensor) -> bool:
        """Uncompiled, stock's stack then never reads right padding, and returns zeros for it."""
        if not (
            getattr(self, "use_nested_tensor", False)
            and not self.layers[0].training
            and src.dim() == 3
            and not (src.is_nested or is_exporting())
            and torch.backends.mha.get_fastpath_enabled()
            and autocast_dtype() is None
            and not torch.overrides.has_torch_function_unary(src)
        ):
            return False
        # By their names, as stock finds them: a `DataParallel` replica has no `parameters()`.
        weights = (at_path(self.layers[0], path) for path in _WEIGHTS)
        return not torch.is_grad_enabled() or not any(
            isinstance(tensor, Tensor) and tensor.requires_grad for tensor in (src, *weights)
        )


def _right_padding(padding: Tensor) -> Tensor:
    """The hidden positions, if the mask is right padding and nothing else; otherwise none."""
    hidden = hidden_positions(padding)
    is_padding = (hidden | (padding == 0)).all()
    is_on_the_right = (hidden[..., 1:] >= hidden[..., :-1]).all()
    return hidden & is_padding & is_on_the_right
