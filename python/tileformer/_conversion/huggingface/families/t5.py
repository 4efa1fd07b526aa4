"""T5. One class is the encoder's block and the decoder's, with a gate or without."""

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers.models.t5 import modeling_t5 as t5

from ...._blocks.call import Layers
from ...._dispatch.reading import at_path
from ...._runtime.tensors import autocast_dtype
from .. import position_bias
from ..call import Call
from ..family import Attends, Family, Feeds, Join, paths
from ..layer import Layer
from ..norm import RMSNorm


class T5LayerNorm(RMSNorm, t5.T5LayerNorm):
    @staticmethod
    def _result_dtype(input: torch.dtype, weight: torch.dtype) -> torch.dtype:
        return weight


def _attends(holder: str, name: str, *, cross: bool) -> Attends:
    module, join = f"{holder}.{name}", Join(*paths(holder, "layer_norm", "dropout"))
    first, (last, rate) = paths(module, "q", "k", "v"), paths(module, "o", "dropout")
    return Attends(module, first, last, rate, join, cross=cross, own_widths=True)


def _family(is_decoder: bool, gated: bool) -> Family:
    def tiny_config(width: int, heads: int, hidden: int) -> t5.T5Config:
        sizes: Any = {"d_model": width, "num_heads": heads, "d_ff": hidden, "d_kv": 6}
        kind = "gated-gelu" if gated else "relu"
        return t5.T5Config(
            **sizes, layer_norm_epsilon=0.1, feed_forward_proj=kind, is_decoder=is_decoder
        )

    rows = [_attends("layer.0", "SelfAttention", cross=False)]
    containers: dict[str, Any] = {"layer.0": t5.T5LayerSelfAttention}
    if is_decoder:
        rows.append(_attends("layer.1", "EncDecAttention", cross=True))
        containers["layer.1"] = t5.T5LayerCrossAttention
    holder, dense = f"layer.{len(rows)}", f"layer.{len(rows)}.DenseReluDense"
    containers |= {row.module: t5.T5Attention for row in rows}
    containers[holder] = t5.T5LayerFF
    containers[dense] = t5.T5DenseGatedActDense if gated else t5.T5DenseActDense
    first = paths(dense, "wi_0", "wi_1") if gated else paths(dense, "wi")
    activation, last, rate = paths(dense, "act", "wo", "dropout")
    join = Join(*paths(holder, "layer_norm", "dropout"))
    return Family(
        t5.T5Block,
        tiny_config,
        containers,
        [*rows, Feeds(first, activation, last, join, rate, gated)],
        norm_first=True,
        rms_norm=T5LayerNorm,
        is_decoder=is_decoder,
        absent=[f"layer.{len(rows) + 1}"],  # the last in the list is called, whichever that is
        serves=position_bias.ARGUMENTS,
        returns_tuple=True,
        hands_on_bias=True,
        probed=[{"layer_idx": 0, "has_relative_attention_bias": True}],
    )


_FAMILIES = [_family(*kind) for kind in itertools.product((False, True), repeat=2)]


class T5Block(Layer, t5.T5Block):
    @property
    def family(self) -> Family:  # type: ignore[override]
        gate = "layer.2.DenseReluDense.wi_0" if self.is_decoder else "layer.1.DenseReluDense.wi_0"
        return _FAMILIES[2 * bool(self.is_decoder) + (at_path(self, gate) is not None)]

    @classmethod
    def _has_decoders(cls) -> bool:
        return True

    def _read_call(self, x: Tensor, arguments: dict[str, Any]) -> Call | str:
        call = super()._read_call(x, arguments)
        if isinstance(call, str):
            return call
        if x.dtype is torch.float16:
            return "it clamps a float16 residual stream between its blocks"
        if autocast_dtype(x.device.type) is None:
            family = self.family
            for path in (family.attends.last, family.blocks[-1].last):
                if getattr(at_path(self, f"{path}.weight"), "dtype", x.dtype) is not x.dtype:
                    return f"{path} does not have the residual stream's dtype"
        return position_bias.why_unusual(self, x, call, arguments) or call

    def _complete(
        self, fused: Layers, x: Tensor, call: Call, arguments: dict[str, Any]
    ) -> tuple[Layers, tuple[Any, ...]]:
        return position_bias.add(self, fused, x, call, arguments)
