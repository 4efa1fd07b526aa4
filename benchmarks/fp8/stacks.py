"""Layers with no model around them, which is all that TransformerEngine has."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.cases import Case
from ..models.stock import stock_model, transformers_config
from ..workloads import Workload, stock_stack


class DecoderLayers(nn.Module):
    """Those of a Llama or its kin. With no mask, they are causal."""

    def __init__(self, layers: Iterable[nn.Module], cos: Tensor, sin: Tensor) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.cos, self.sin = nn.Buffer(cos), nn.Buffer(sin)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, position_embeddings=(self.cos, self.sin))
        return x


@dataclasses.dataclass(frozen=True)
class Stack:
    """A workload's encoder layers; or with a `case`, that model's, on the workload's input."""

    workload: Workload
    case: Case | None = None

    def stock(self, *, training: bool = True) -> nn.Module:
        """With the same weights on every call."""
        if self.case is None:
            return stock_stack(self.workload, training=training)
        config = self.case.config | {"num_hidden_layers": self.workload.layers}
        model: Any = stock_model(dataclasses.replace(self.case, config=config)).model
        positions = torch.arange(self.workload.seq, device=model.device)[None]
        cos, sin = model.rotary_emb(model.norm.weight, positions)
        return DecoderLayers(model.layers, cos, sin).train(training)

    def one_exact_layer(self) -> "Stack":
        return Stack(dataclasses.replace(self.workload, layers=1, dropout=0.0), self.case)


def has_stack(case: Case) -> bool:
    return case.family in ("llama", "qwen3") and not case.lora


def stack_of(case: Case) -> Stack:
    config = transformers_config(case)
    workload = Workload(
        f"{case.name}-layers",
        layers=config.num_hidden_layers,
        d_model=config.hidden_size,
        nhead=config.num_attention_heads,
        dim_feedforward=config.intermediate_size,
        batch=case.batch,
        seq=case.seq,
        activation="swiglu",
        norm_first=True,
        dropout=0.0,
        batch_first=True,
        precision=case.precision,
    )
    return Stack(workload, case)
