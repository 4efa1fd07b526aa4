"""TransformerEngine's own layer, with a stack's weights, at its fastest: with delayed scaling, and
as one CUDA graph for each pass.

Its GELU is the tanh form, and it has no dropout after the activation.
"""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from ..contenders import Step, stack_step
from ..device import DEVICE
from ..models.stock import transformers_config
from ..workloads import Inputs
from .stacks import Stack

SETTLING_STEPS = 4  # delayed scaling takes its scales from earlier steps

# For each of its parameters, the stock layer's that it holds, one below the other.
Sources = dict[str, list[str]]

_DECODER: Sources = {
    "self_attention.layernorm_qkv.layer_norm_weight": ["input_layernorm.weight"],
    "self_attention.layernorm_qkv.weight": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "self_attention.q_norm.weight": ["self_attn.q_norm.weight"],
    "self_attention.k_norm.weight": ["self_attn.k_norm.weight"],
    "self_attention.proj.weight": ["self_attn.o_proj.weight"],
    "layernorm_mlp.layer_norm_weight": ["post_attention_layernorm.weight"],
    "layernorm_mlp.fc1_weight": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "layernorm_mlp.fc2_weight": ["mlp.down_proj.weight"],
}
# These names end in "weight" or "bias".
_ENCODER = {
    "self_attention.proj.": "self_attn.out_proj.",
    "layernorm_mlp.fc1_": "linear1.",
    "layernorm_mlp.fc2_": "linear2.",
}
_PRE_NORM = {
    "self_attention.layernorm_qkv.layer_norm_": "norm1.",
    "self_attention.layernorm_qkv.": "self_attn.in_proj_",
    "layernorm_mlp.layer_norm_": "norm2.",
}
_POST_NORM = {
    "self_attention.qkv.": "self_attn.in_proj_",
    "layernorm_mlp.layer_norm_": "norm1.",
    "layernorm.": "norm2.",
}


class _Layers(nn.Module):
    def __init__(self, engine: Any, stack: Stack) -> None:
        super().__init__()
        keywords = _keywords(stack)
        self.layers = nn.ModuleList(
            engine.TransformerLayer(**keywords) for _ in range(stack.workload.layers)
        )
        self.angles: Tensor | None = None
        if stack.case is not None:
            config = transformers_config(stack.case)
            base = config.rope_parameters["rope_theta"]
            rotary = engine.RotaryPositionEmbedding(config.head_dim, rotary_base=base)
            self.angles = rotary(stack.workload.seq)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=self.angles)
        return x


def engine_step(stack: Stack) -> Step:
    """A training step, which returns the gradients of the stock stack's parameters."""
    engine: Any = importlib.import_module("transformer_engine.pytorch")
    recipe = importlib.import_module("transformer_engine.common.recipe").DelayedScaling()
    model = _Layers(engine, stack)
    places = _load(model, stack.stock(), _sources(stack))
    inputs = Inputs(stack.workload)
    inputs.masks = {}
    with stack.workload.autocast():
        # The sample shares the input's memory, so neither it nor any weight's gradient is copied.
        graphed = engine.make_graphed_callables(
            model,
            (inputs.x.detach().requires_grad_(),),
            enabled=True,
            recipe=recipe,
            clone_param_grads_on_return=False,
        )

    def call(x: Tensor) -> Tensor:
        with engine.autocast(enabled=True, recipe=recipe):
            return graphed(x)

    own_step = stack_step(model, stack.workload, inputs, training=True, call=call)

    def step() -> tuple[Tensor, ...]:
        return *own_step()[:2], *[parameter.grad[rows] for parameter, rows in places]

    for _ in range(SETTLING_STEPS):
        step()
    return step


def _keywords(stack: Stack) -> dict[str, Any]:
    workload = stack.workload
    keywords = {
        "hidden_size": workload.d_model,
        "ffn_hidden_size": workload.dim_feedforward,
        "num_attention_heads": workload.nhead,
        "activation": workload.activation,
        "hidden_dropout": workload.dropout,
        "attention_dropout": workload.dropout,
        "self_attn_mask_type": "causal" if workload.causal or stack.case else "no_mask",
        "attn_input_format": "bshd" if workload.batch_first else "sbhd",
        "output_layernorm": not workload.norm_first,
        "apply_residual_connection_post_layernorm": not workload.norm_first,
        "fuse_qkv_params": True,
        "qkv_weight_interleaved": False,
        "params_dtype": workload.dtype,
        "device": DEVICE,
    }
    if stack.case is None:
        return keywords
    config = transformers_config(stack.case)
    return keywords | {
        "num_gqa_groups": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "bias": False,
        "qk_norm_type": "RMSNorm" if stack.case.family == "qwen3" else None,
        "qk_norm_eps": config.rms_norm_eps,
        "qk_norm_before_rope": True,
    }


def _sources(stack: Stack) -> Sources:
    if stack.case is not None:
        return _DECODER
    stems = _ENCODER | (_PRE_NORM if stack.workload.norm_first else _POST_NORM)
    return {own + end: [stock + end] for own, stock in stems.items() for end in ("weight", "bias")}


@torch.no_grad()
def _load(model: _Layers, stock: nn.Module, sources: Sources) -> list[tuple[Any, slice]]:
    """Copies the weights. Returns where each of `stock`'s parameters went, in their order."""
    places = {}
    for index, layer in enumerate(model.layers):
        for name, parameter in layer.named_parameters():
            start = 0
            for source in sources[name]:
                weight = stock.get_parameter(f"layers.{index}.{source}")
                rows = slice(start, start := start + len(weight))
                parameter[rows] = weight
                places[weight] = parameter, rows
    return [places[weight] for weight in stock.parameters()]
