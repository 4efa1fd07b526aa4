"""Whether a layer's children are plain enough for the fused op to stand in for calling them."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as module_globals
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from ._attention import MultiheadAttention
from ._interception import INSIDE_A_LAYER, LAYER_FORWARD, any_mode, original, replaced
from ._norm import LayerNorm
from ._patches import forwards, unpatched
from ._paths import unusual_tensor

LINEARS = forwards(nn.Linear, NonDynamicallyQuantizableLinear)
NORMS = forwards(LayerNorm, nn.LayerNorm)
DROPOUTS = forwards(nn.Dropout)
_CHILDREN = {
    "self_attn": forwards(MultiheadAttention, nn.MultiheadAttention),
    "linear1": LINEARS,
    "linear2": LINEARS,
    "norm1": NORMS,
    "norm2": NORMS,
    "dropout": DROPOUTS,
    "dropout1": DROPOUTS,
    "dropout2": DROPOUTS,
}
_BLOCKS = {
    name: unpatched(getattr(nn.TransformerEncoderLayer, name))
    for name in ("_sa_block", "_ff_block")
}
_ACTIVATION_MODULES = forwards(nn.ReLU, nn.GELU, nn.SiLU)
_ACTIVATION_FUNCTIONS = tuple(
    (function, path.split(".")[1])
    for path in ("F.gelu", "F.relu", "F.silu", "torch.relu")
    if (function := original(path)) is not None
)
_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}


class Heads(NamedTuple):
    """For a layer that has no `MultiheadAttention`: what the fused op reads from one."""

    embed_dim: int
    num_heads: int
    batch_first: bool = True


class Parts(NamedTuple):
    """A fusable layer, as read for one call."""

    attention: nn.MultiheadAttention | Heads
    activation: str
    parameters: tuple[Tensor | None, ...]  # in the order of layer::Parameter
    eps: tuple[float, float]
    dropout: tuple[float, float, float, float]  # by DropoutSite


def read_parts(layer: nn.TransformerEncoderLayer) -> Parts | str:
    """The layer's parts, or the reason why its children must be called."""
    # nn.Module's attribute lookup is slow enough to show on a small layer, so this reads its dicts.
    children: dict[str, Any] = layer._modules
    reason = _why_called(layer, children)
    if reason is not None:
        return reason
    activation = recognise(children.get("activation") or layer.activation)
    if activation is None:
        return "the activation is hooked or not recognised"

    attention, norm1, norm2 = children["self_attn"], children["norm1"], children["norm2"]
    parameters = [read(attention, "in_proj_weight"), read(attention, "in_proj_bias")]
    linears = attention._modules["out_proj"], children["linear1"], children["linear2"]
    for child in (*linears, norm1, norm2):
        parameters += read(child, "weight"), read(child, "bias")
    return unusual_tensor(parameters) or Parts(
        attention,
        activation,
        tuple(parameters),
        (norm1.eps, norm2.eps),
        (
            attention.dropout if attention.training else 0.0,
            rate(children["dropout1"]),
            rate(children["dropout"]),
            rate(children["dropout2"]),
        ),
    )


def watched_everywhere() -> str | None:
    """What would see the inside of any layer, if its children were called."""
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "a global module hook is registered"
    return replaced(INSIDE_A_LAYER)


def shows_attention_arguments(layer: nn.Module) -> bool:
    """Whether code of the user's stands between a layer's forward and its attention's kernels."""
    return bool(
        watched_everywhere()
        or any_mode()
        or replaced(LAYER_FORWARD)
        or _is_overridden(layer, "_sa_block")
        or difference(layer._modules.get("self_attn"), _CHILDREN["self_attn"])
    )


def _is_overridden(layer: nn.Module, block: str) -> bool:
    return block in layer.__dict__ or getattr(type(layer), block) is not _BLOCKS[block]


def _why_called(layer: nn.Module, children: dict[str, Any]) -> str | None:
    watcher = watched_everywhere() or replaced(LAYER_FORWARD)
    if watcher is not None:
        return watcher
    for name in _BLOCKS:
        if _is_overridden(layer, name):
            return f"{name} is overridden"
    for name, plain_classes in _CHILDREN.items():
        change = difference(children.get(name), plain_classes)
        if change is not None:
            return f"{name} {change}"

    attention = children["self_attn"]
    if type(attention._modules.get("out_proj")) not in LINEARS:
        return "self_attn.out_proj is replaced or parametrized"
    has_extra_keys = attention.add_zero_attn or read(attention, "bias_k") is not None
    if has_extra_keys or not attention._qkv_same_embed_dim:
        return "self_attn has kdim, vdim, add_bias_kv or add_zero_attn"
    for name in ("norm1", "norm2"):
        if tuple(children[name].normalized_shape) != (attention.embed_dim,):
            return f"{name} does not normalise over the width"
    return None


def difference(child: Any, plain_classes: dict[type, Any], idle_hooks: int = 0) -> str | None:
    """How calling `child` could differ from what its plain class does."""
    cls = type(child)
    if cls not in plain_classes:
        return f"is a {cls.__name__}"
    state = child.__dict__
    if (
        (state["_forward_hooks"] and len(state["_forward_hooks"]) > idle_hooks)
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return "has a hook"
    if "forward" in state or cls.forward is not plain_classes[cls]:
        return "has a patched forward"
    return None


def recognise(activation: Any) -> str | None:
    for function, kind in _ACTIVATION_FUNCTIONS:
        if activation is function:
            return kind
    if difference(activation, _ACTIVATION_MODULES) is not None:
        return None
    if isinstance(activation, nn.GELU):
        return _GELU_FORMS.get(activation.approximate)
    return "relu" if isinstance(activation, nn.ReLU) else "silu"


def read(module: nn.Module, name: str) -> Tensor | None:
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
