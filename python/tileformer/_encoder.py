"""`nn.TransformerEncoder`, which syncs with the host only where it needs the answer."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from . import _masks
from ._cache import KVCache
from ._cached_forward import run_stack
from ._fused import FusedLayer
from ._fusion import difference, read_parts, shows_attention_arguments
from ._interception import STACK_FORWARD
from ._layer import TransformerEncoderLayer
from ._padding import can_pack, plan_packing, run_packed, run_zeroed
from ._patches import forwards
from ._paths import autocast_dtype, can_read_back, is_left_to_stock
from ._tracing import can_leave_graph, is_exporting, outside_graph, record_call, scripted_as

_NAMES = _masks.MaskNames("src_key_padding_mask", "mask")
_PLAIN_LAYERS = forwards(TransformerEncoderLayer)
_WEIGHT_OWNERS = ("self_attn.out_proj", "linear1", "linear2", "norm1", "norm2")
_WEIGHT_PATHS = [
    ["self_attn", "in_proj_weight"],
    ["self_attn", "in_proj_bias"],
    *([*owner.split("."), name] for owner in _WEIGHT_OWNERS for name in ("weight", "bias")),
]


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
            return run_stack(self, src, padding, is_causal, cache)
        if isinstance(src, Proxy):
            return record_call(self, TransformerEncoder, src, mask, padding, is_causal)
        if is_left_to_stock(self, TransformerEncoder, STACK_FORWARD, src):
            return nn.TransformerEncoder.forward(self, src, mask, padding, is_causal)
        if padding is not None and can_leave_graph() and self._skips_padding(src):
            return outside_graph(TransformerEncoder.forward, self, src, mask, padding, is_causal)
        _masks.check_dtypes(src, padding, mask, _NAMES)
        is_causal = self._looks_causal(mask) if is_causal is None else bool(is_causal)
        if padding is None:
            output = self._call_layers(src, None, mask, is_causal)
        else:
            output = self._run_padded(src, padding, mask, is_causal)
        return output if self.norm is None else self.norm(output)

    def _skips_padding(self, src: Tensor) -> bool:
        return src.is_cuda and any(getattr(layer, "skip_padding", False) for layer in self.layers)

    def _looks_causal(self, mask: Tensor | None) -> bool:
        """The hint that stock finds by a host sync, where any code but tileformer's would get it.

        The kernels skip the hidden tiles of any mask, so they do not need to be told.
        """
        if mask is None or mask.dim() != 2 or not can_read_back(mask):
            return False
        if not any(
            difference(layer, _PLAIN_LAYERS) or shows_attention_arguments(layer)
            for layer in self.layers
        ):
            return False
        bias = _masks.additive(mask, torch.float32)
        assert bias is not None
        return torch.equal(bias, _masks.causal_mask(len(mask), len(mask), bias))

    def _call_layers(
        self, src: Tensor, padding: Tensor | None, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        padding, mask = _masks.additive(padding, src.dtype), _masks.additive(mask, src.dtype)
        for layer in self.layers:
            src = layer(src, src_mask=mask, is_causal=is_causal, src_key_padding_mask=padding)
        return src

    def _run_padded(
        self, src: Tensor, padding: Tensor, mask: Tensor | None, is_causal: bool
    ) -> Tensor:
        skips_any = all(getattr(layer, "skip_padding", False) for layer in self.layers)
        skips_right = mask is None and self._stock_would_nest(src)

        def call_layers(x: Tensor) -> Tensor:
            return self._call_layers(x, padding, mask, is_causal)

        if not (skips_any or skips_right):
            return call_layers(src)
        if layers := self._packable_layers(src, padding, mask, is_causal):
            plan = plan_packing(self, layers[0], src, padding)
            if skips_any or not (plan.moved or plan.biased):
                return run_packed(layers, src, plan)
        elif skips_right:
            return run_zeroed(call_layers, src, _right_padding(padding), True, _NAMES)
        return call_layers(src)

    def _packable_layers(
        self, src: Tensor, padding: Tensor, mask: Tensor | None, is_causal: bool
    ) -> list[FusedLayer]:
        """All of the layers, if tokens can stay packed from one to the next; otherwise none."""
        if not src.is_cuda or src.is_nested or not can_pack():
            return []
        packable = []
        for layer in self.layers:
            if difference(layer, _PLAIN_LAYERS) is not None:
                return []
            assert isinstance(layer, TransformerEncoderLayer)
            fused = layer._fuse(read_parts(layer), src, padding, mask, is_causal)
            if fused is None:
                return []
            packable.append(fused)
        return packable if len({f.parts.attention.batch_first for f in packable}) == 1 else []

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
        return not torch.is_grad_enabled() or not any(
            tensor.requires_grad for tensor in (src, *_weights(self.layers[0]))
        )


def _weights(layer: nn.Module) -> Iterator[Tensor]:
    """By their names, as stock finds them: a `DataParallel` replica has no `parameters()`."""
    for path in _WEIGHT_PATHS:
        found: object = layer
        for name in path:
            found = getattr(found, name, None)
        if isinstance(found, Tensor):
            yield found


def _right_padding(padding: Tensor) -> Tensor:
    """The hidden positions, if the mask is right padding and nothing else; otherwise none."""
    hidden = _masks.hidden_positions(padding)
    is_padding = (hidden | (padding == 0)).all()
    is_on_the_right = (hidden[..., 1:] >= hidden[..., :-1]).all()
    return hidden & is_padding & is_on_the_right
