"""Checking that the installed timm's block computes what the reader says it does."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from timm.models import vision_transformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._blocks.description import Description
from ..._ops.masks import Masks
from ..._runtime.tracing import untraced
from ..probe import BATCH, HEADS, HIDDEN, LENGTH, WIDTH, Call, Draw, disagreement
from .reader import ACTIVATIONS, describe


def describe_if_proved(layer: Any) -> Description | str:
    description = describe(layer)
    if isinstance(description, str):
        return description
    activation = type(layer.mlp.act) if type(layer.mlp.act) in ACTIVATIONS else nn.GELU
    norms = layer.norm1, layer.norm2, layer.attn.q_norm, layer.attn.k_norm
    has_fast_norm = any(getattr(norm, "_fast_norm", False) for norm in norms)
    return _disagreement(activation, bool(layer.attn.fused_attn), has_fast_norm) or description


@untraced
def _disagreement(activation: Any, fused_attn: bool, fast_norm: bool) -> str | None:
    return _probe(activation, fused_attn, fast_norm)


@functools.cache
def _probe(activation: type[nn.Module], fused_attn: bool, fast_norm: bool) -> str | None:
    def build() -> nn.Module:
        options = {"qkv_bias": True, "qk_norm": True, "init_values": 1.0, "drop_path": 0.5}
        block = vision_transformer.Block(
            WIDTH, HEADS, HIDDEN / WIDTH, act_layer=activation, **options
        )
        block.attn.fused_attn, block.attn.scale = fused_attn, 0.3
        for norm in block.norm1, block.norm2, block.attn.q_norm, block.attn.k_norm:
            norm._fast_norm = fast_norm
        return block

    return disagreement("this timm's Block", build, describe, _calls, ("drop_prob",))


def _calls(block: nn.Module, draw: Draw) -> Iterator[Call]:
    def run(x: Tensor, **arguments: Any) -> Tensor:
        with _OwnGenerator():
            return block(x, **arguments)

    bias = draw(BATCH, HEADS, LENGTH, LENGTH)
    kept = (bias > 0) | torch.eye(LENGTH, dtype=torch.bool, device=bias.device)
    yield Call(run)
    yield Call(functools.partial(run, is_causal=True), Masks(causal=True))
    for mask in bias, kept:
        yield Call(functools.partial(run, attn_mask=mask), Masks(None, mask, False, True))


class _OwnGenerator(TorchFunctionMode):
    """Drop path draws even at a rate of 1."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = {"generator": torch.Generator()} if function is Tensor.bernoulli_ else {}
        return function(*args, **{**(kwargs or {}), **own})
