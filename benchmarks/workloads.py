"""The workloads, and the model and inputs that each stands for."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .device import DEVICE


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    d_model: int
    nhead: int
    dim_feedforward: int
    batch: int
    seq: int
    activation: str
    norm_first: bool
    dropout: float
    batch_first: bool
    precision: str
    lengths: list[int] | None = None
    causal: bool = False

    @property
    def dtype(self) -> torch.dtype:
        """Of the parameters and the input."""
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def gemm_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision in ("bf16", "amp") else torch.float32

    def autocast(self) -> torch.autocast:
        return torch.autocast(DEVICE, torch.bfloat16, self.precision == "amp", cache_enabled=False)

    def tiny(self) -> "Workload":
        narrow = replace(self, layers=2, d_model=32, nhead=2, dim_feedforward=64)
        return replace(narrow, batch=2, seq=16, lengths=[8, 16] if self.lengths else None)


def load_workloads(path: Path) -> dict[str, Workload]:
    described = json.loads(path.read_bytes())
    return {
        name: Workload(name, described["layers"], **fields)
        for name, fields in described["workloads"].items()
    }


MAIN, SWEEP = (
    load_workloads(Path(__file__).with_name(f"{n}.json")) for n in ("workloads", "sweep")
)


def stock_stack(workload: Workload, *, training: bool) -> nn.TransformerEncoder:
    """With the same weights on every call."""
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(
        workload.d_model,
        workload.nhead,
        workload.dim_feedforward,
        workload.dropout,
        workload.activation,
        batch_first=workload.batch_first,
        norm_first=workload.norm_first,
        device=DEVICE,
        dtype=workload.dtype,
    )
    can_nest = workload.batch_first and not workload.norm_first and workload.nhead % 2 == 0
    stack = nn.TransformerEncoder(layer, workload.layers, enable_nested_tensor=can_nest)
    return stack.train(training)


class Inputs:
    def __init__(self, workload: Workload) -> None:
        torch.manual_seed(1)
        sizes = (workload.batch, workload.seq)
        shape = (*(sizes if workload.batch_first else sizes[::-1]), workload.d_model)
        self.x = torch.randn(shape, device=DEVICE, dtype=workload.dtype, requires_grad=True)
        self.real = torch.ones(sizes, dtype=torch.bool, device=DEVICE)  # [batch, seq]
        self.masks: dict[str, Any] = {}
        if workload.lengths is not None:
            shortest, longest = workload.lengths
            lengths = torch.linspace(shortest, longest, workload.batch).round()
            lengths = lengths[torch.randperm(workload.batch)].to(DEVICE)
            self.real = torch.arange(workload.seq, device=DEVICE) < lengths[:, None]
            self.masks["src_key_padding_mask"] = ~self.real
        if workload.causal:
            self.masks["is_causal"] = True
            self.masks["mask"] = nn.Transformer.generate_square_subsequent_mask(
                workload.seq, self.x.device, workload.dtype
            )
        self._read = (self.real if workload.batch_first else self.real.T)[..., None]
        self.grad_output = self.real_part(torch.randn_like(self.x))

    def real_part(self, tokens: Tensor) -> Tensor:
        return tokens * self._read
