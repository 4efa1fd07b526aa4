"""timm's `vision_transformer.Block` on the kernels."""

import importlib
from typing import Any

import torch
from timm.models import vision_transformer
from torch import Tensor, nn
from torch.fx import Proxy

from ..._blocks.description import Description
from ..._dispatch.feed_forward import run_split, splits_layers
from ..._dispatch.fused import fuse
from ..._dispatch.patches import unpatched
from ..._dispatch.paths import choose
from ..._dispatch.reading import at_path
from ..._ops.masks import Masks
from ..._runtime.tensors import KERNEL_DTYPES
from .probe import describe_if_proved

# The functions that its children call: each with its module, its name, and timm's own.
_FUNCTIONS = tuple(
    (home, name, unpatched(getattr(home, name)))
    for file, name in (
        ("activations", "quick_gelu"),
        ("attention", "maybe_add_mask"),
        ("attention", "resolve_self_attn_mask"),
        ("drop", "drop_path"),
        ("norm", "fast_layer_norm"),
    )
    if hasattr(home := importlib.import_module(f"timm.layers.{file}"), name)
)


class Block(vision_transformer.Block):
    """It keeps timm's name, by which FSDP's and Accelerate's settings find the layers."""

    save_memory = False
    fp8 = False

    def forward(
        self,
        x: Tensor,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        if not isinstance(self, Block):  # reverted, under a wrapper that still holds this method
            return type(self).forward(self, x, attn_mask, is_causal, *args, **kwargs)
        if not isinstance(x, Proxy):
            masks = (
                "an argument is not known"
                if args or kwargs
                else _arrange(self, x, attn_mask, is_causal)
            )
            if isinstance(masks, str):
                choose(x, module=self, unfused_because=masks)
            elif fused := fuse([self], describe_if_proved, x, lambda _: masks, why_called):
                return fused.run(x)
            elif splits_layers():

                def call_children(block: Block) -> Tensor:
                    return super().forward(x, attn_mask, is_causal)

                return run_split(self, call_children, "norm2", _describe_mlp, "mlp", why_called)
        return super().forward(x, attn_mask, is_causal, *args, **kwargs)

    # TorchScript finds a function's source, and `inspect` its signature, through this.
    forward.__wrapped__ = vision_transformer.Block.forward  # type: ignore[attr-defined]


def _describe_mlp(block: Any) -> Description | str:
    whole = describe_if_proved(block)
    return whole if isinstance(whole, str) else whole._replace(blocks=whole.blocks[1:])


def why_called(_block: nn.Module) -> str | None:
    for home, name, own in _FUNCTIONS:
        if getattr(home, name) is not own:
            return f"timm's {name} is replaced"
    return None


def _arrange(block: nn.Module, x: Tensor, mask: Any, is_causal: Any) -> Masks | str:
    """From a mask as `scaled_dot_product_attention` takes it, in which True keeps."""
    if x.dim() != 3:
        return "the input is not [batch, tokens, width]"
    if mask is None:
        return Masks(None, None, bool(is_causal))
    if is_causal:
        return "attn_mask and is_causal are both given"
    if not isinstance(mask, Tensor) or not 2 <= mask.dim() <= 4:
        return "attn_mask does not have its usual form"
    if mask.dtype not in (torch.bool, x.dtype, *KERNEL_DTYPES):
        return f"attn_mask is {mask.dtype}"
    mask = mask[(None,) * (4 - mask.dim())]
    (batch, heads, queries, keys), length = mask.shape, x.size(1)
    fits = (batch == 1 or batch == x.size(0)) and (queries == 1 or queries == length)
    if not (fits and keys == length and (heads == 1 or heads == at_path(block, "attn.num_heads"))):
        return "attn_mask does not have its usual form"
    if (
        heads == 1
        and batch == x.size(0)
        and (queries == 1 or (mask.stride(2) == 0 and not mask.requires_grad))
    ):
        return Masks(mask[:, :, :1], None, False, True)
    return Masks(None, mask, False, True)
