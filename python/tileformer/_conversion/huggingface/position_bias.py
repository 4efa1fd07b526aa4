"""T5's biases on the scores, which its first block makes and each block hands on to the next.

One stays [1, heads, queries, keys], beside the padding and the flag for causality.
"""

from typing import Any

import torch
from torch import Tensor

from ..._blocks.call import Layers
from ..._dispatch.reading import at_path
from ..._ops.masks import Masks, Memory
from ..._runtime.tensors import KERNEL_DTYPES, autocast_dtype, unusual_tensor
from .attention import as_added
from .call import Call, follows_sdpa

ARGUMENTS = "position_bias", "encoder_decoder_position_bias"


def why_unusual(layer: Any, x: Tensor, call: Call, arguments: dict[str, Any]) -> str | None:
    lengths = [x.size(1) if call.past is None else call.past.keys]
    lengths += [] if call.memory is None else [call.memory.tokens.size(1)]
    for name, keys in zip(ARGUMENTS, lengths, strict=False):
        bias = arguments.get(name)
        if bias is not None and not _fits(bias, x, keys):
            return f"{name} does not have its usual form"
    if call.memory is None:
        return None
    has_own = at_path(layer, f"{layer.family.attentions[1]}.has_relative_attention_bias")
    return "its cross-attention has a position bias of its own" if has_own else None


def _fits(bias: Any, x: Tensor, keys: int) -> bool:
    is_plain = isinstance(bias, Tensor) and unusual_tensor((bias,)) is None
    if not is_plain or bias.dim() != 4 or bias.size(3) != keys:
        return False
    return bias.dtype is x.dtype or bias.dtype in KERNEL_DTYPES


def add(
    layer: Any, fused: Layers, x: Tensor, call: Call, arguments: dict[str, Any]
) -> tuple[Layers, tuple[Tensor, Tensor | None]]:
    """With the two biases that the block returns.

    The memory's stays None where stock makes zeros. A later block takes the one for the other, and
    a fused one then has nothing to add.
    """
    attention, length = at_path(layer, layer.family.attentions[0]), x.size(1)
    bias, masks, memory, memory_bias = arguments.get(ARGUMENTS[0]), fused.masks, fused.memory, None
    earlier, keys = (0, length) if call.past is None else call.past[:2]
    if bias is None and not attention.has_relative_attention_bias:
        dtype = autocast_dtype(x.device.type) or x.dtype
        bias = x.new_zeros((1, attention.n_heads, length, keys), dtype=dtype)
    elif bias is None:
        bias = attention.compute_bias(length, keys, device=x.device, past_seen_tokens=earlier)
    if bias.stride(3) != 1:  # it is made with the heads innermost, and the kernels read rows
        bias = bias.contiguous()
    masks = _with_bias(masks, bias, arguments.get("attention_mask"), attention)
    if memory is not None and (memory_bias := arguments.get(ARGUMENTS[1])) is not None:
        mask = arguments.get("encoder_attention_mask")
        memory = Memory(memory.tokens, _with_bias(memory.masks, memory_bias, mask, attention))
    descriptions, tensors, batch_first, _, kind, *_ = fused
    return Layers(descriptions, tensors, batch_first, masks, kind, memory), (bias, memory_bias)


def _with_bias(masks: Masks, bias: Tensor, mask: Any, attention: Any) -> Masks:
    """A `mask` with a row for each query has the bias's place, so they are joined as in stock."""
    if masks.general is not None:
        if mask.dtype is torch.bool and follows_sdpa(attention):
            bias = torch.where(mask, bias, torch.finfo(bias.dtype).min)
        else:
            bias = bias + as_added(mask, bias.dtype)
    return Masks(masks.padding, bias, masks.causal, masks.true_keeps)
