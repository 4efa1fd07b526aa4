"""Where each family of models keeps the parts of an encoder layer, and reading them for a call."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .. import _fusion
from .._fusion import Heads, Parts, difference
from .._patches import forwards, unpatched
from .._paths import unusual_tensor
from .arguments import UNSERVED, is_requested
from .attention import NAME
from .former import former_name, is_replaced

PLAIN_ATTENTION = (NAME, "sdpa", "eager")  # the others may have rules of their own
_ACTIVATIONS = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
}
# The fused op follows these arguments, or an encoder layer has no use for them.
_SERVED = {"attention_mask", "is_causal", "encoder_hidden_states", "encoder_attention_mask"}
_CACHES = ("cache", "past_key_values")  # a release that names one may still take the other
_ACTIVATION_MODULES = forwards(*_ACTIVATIONS)


class Anatomy:
    """The strings are paths from the layer, as in `get_submodule`."""

    def __init__(
        self,
        layer: type[nn.Module],  # transformers' class
        containers: Mapping[str, type[nn.Module]],  # a parent before its children
        attention: str,
        linears: tuple[str, str, str, str, str, str],  # query, key, value, output, up and down
        activation: str,
        norms: tuple[str, str],
        dropouts: tuple[str | None, str | None, str],  # of the probabilities, and after each block
        norm_first: bool = False,
    ) -> None:
        self.attention, self.linears, self.norms = attention, linears, norms
        self.dropouts, self.norm_first = dropouts, norm_first
        self.activation = activation.rsplit(".", 1)
        plain = {
            **{path: forwards(cls) for path, cls in containers.items()},
            **dict.fromkeys(linears, _fusion.LINEARS),
            **dict.fromkeys(norms, _fusion.NORMS),
            **dict.fromkeys(filter(None, dropouts), _fusion.DROPOUTS),
        }
        self.walk = [_Step(path, *path.rpartition(".")[::2], plain[path]) for path in plain]
        self.layer = layer
        methods = (name for name in ("forward", "feed_forward_chunk") if hasattr(layer, name))
        self.methods = {name: unpatched(getattr(layer, name)) for name in methods}
        # From the signatures, so that what a later release adds or renames is not passed over.
        readers = (sdpa_attention_forward, *(cls.forward for cls in (layer, *containers.values())))
        named = {name for reader in readers for name in inspect.signature(reader).parameters}
        self.unserved = tuple(sorted({*named, *_CACHES, *UNSERVED} - _SERVED))


class _Step(NamedTuple):
    path: str
    parent: str
    name: str
    plain_classes: dict[type, Any]


def is_only_recorded(module: nn.Module, plain_classes: dict[type, Any]) -> bool:
    """Whether it is plain but for the hooks that record outputs, which stay once installed."""
    hooks = module._forward_hooks.values()
    return difference(module, plain_classes, len(hooks)) is None and all(
        getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks
    )


def read_parts(layer: nn.Module, anatomy: Anatomy, arguments: dict[str, Any]) -> Parts | str:
    """The layer's parts, yet to be `joined`, or the reason why its children must be called."""
    watcher = _fusion.watched_everywhere()
    if watcher is not None:
        return watcher
    if "feed_forward_chunk" in layer.__dict__:
        return "feed_forward_chunk is overridden"
    for name, method in anatomy.methods.items():
        if getattr(anatomy.layer, name) is not method:
            return f"{name} is patched"
    found: dict[str, Any] = {"": layer}
    for path, parent, name, plain_classes in anatomy.walk:
        child = found[path] = found[parent]._modules.get(name)
        change = difference(child, plain_classes)
        if change == "has a hook" and is_only_recorded(child, plain_classes):
            continue
        if change is not None:
            return f"{path} {change}"
    attention = found[anatomy.attention]
    implementation = attention.config._attn_implementation
    if implementation not in PLAIN_ATTENTION:
        return f"attn_implementation is {implementation}"
    for function in (implementation, former_name(attention)):
        if is_replaced(function, type(attention).__module__):
            return f"the attention function named {function} is replaced"
    if is_requested("output_attentions", attention.config, arguments):
        return "output_attentions=True asks for the probabilities"
    if attention.is_causal or arguments.get("is_causal"):
        return "the attention is causal"
    for name, value in arguments.items():
        if value is not None and name in anatomy.unserved:
            return f"{name} is given"
    activation = _recognise(getattr(found[anatomy.activation[0]], anatomy.activation[1]))
    if activation is None:
        return "the activation is hooked or not recognised"

    norms = [found[path] for path in anatomy.norms]
    owners = [*(found[path] for path in anatomy.linears), *norms]
    tensors: list[Any] = [_fusion.read(owner, n) for owner in owners for n in ("weight", "bias")]
    weights, biases, width = tensors[0:6:2], tensors[1:6:2], norms[0].normalized_shape[-1]
    head_size = getattr(attention, "attention_head_size", None) or attention.head_dim
    reason = unusual_tensor(tensors) or _why_unusual(attention, head_size, width, weights, biases)
    if reason is not None:
        return reason
    dropouts = [found[path] if path else None for path in anatomy.dropouts]
    # Attention does not call its dropout, and so follows its own `.training`.
    on_probabilities = attention.attention_dropout if dropouts[0] is None else dropouts[0].p
    first, second = (0.0 if dropout is None else _fusion.rate(dropout) for dropout in dropouts[1:])
    return Parts(
        Heads(width, width // head_size),
        activation,
        tuple(tensors),
        (norms[0].eps, norms[1].eps),
        (on_probabilities if attention.training else 0.0, first, 0.0, second),
    )


def joined(parts: Parts) -> Parts:
    """With one projection for the query, key and value, as the fused op takes them."""
    tensors: Any = parts.parameters
    bias = None if tensors[1] is None else torch.cat(tensors[1:6:2])
    return parts._replace(parameters=(torch.cat(tensors[0:6:2]), bias, *tensors[6:]))


def _why_unusual(
    attention: Any, head_size: int, width: int, weights: list[Tensor], biases: list[Tensor | None]
) -> str | None:
    if any(weight.shape != (width, width) for weight in weights) or width % head_size:
        return "the heads do not add up to the width"
    if (biases[0] is None) != (biases[1] is None) or (biases[0] is None) != (biases[2] is None):
        return "only some of query, key and value have a bias"
    if attention.scaling != head_size**-0.5:
        return "the scores have a scale of their own"
    return None


def _recognise(activation: Any) -> str | None:
    if difference(activation, _ACTIVATION_MODULES) is None:
        return _ACTIVATIONS[type(activation)]
    return _fusion.recognise(activation)
