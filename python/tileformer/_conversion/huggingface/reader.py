"""Describing one of transformers' encoder layers, from its family's table."""

import inspect
from collections.abc import Callable, Mapping

from torch import nn
from transformers import PreTrainedConfig, activations
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..._blocks.description import Attention, Block, Description, FeedForward
from ..._dispatch.children import DROPOUTS, LINEARS, difference, recognise
from ..._dispatch.patches import forwards, unpatched
from ..._dispatch.projections import projection
from ..._dispatch.reading import at_path, norm, rate
from ..._modules.reader import NORMS
from ..._runtime.tracing import as_constant
from .arguments import UNSERVED

RECORDER = "output_capturing_hook"  # it stays once installed, and is idle unless outputs are asked
_ACTIVATIONS = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.SiLUActivation: "silu",
}
_ACTIVATION_MODULES = forwards(*_ACTIVATIONS)
# A fused layer follows these arguments, or an encoder layer has no use for them.
_SERVED = {"attention_mask", "is_causal", "encoder_hidden_states", "encoder_attention_mask"}
_CACHES = ("cache", "past_key_values")  # a release that names one may still take the other


class Family:
    """The strings are paths from the layer, as in `get_submodule`."""

    def __init__(
        self,
        layer: type[nn.Module],  # transformers' class
        tiny_config: Callable[[int, int, int], PreTrainedConfig],  # by width, heads and hidden size
        containers: Mapping[str, type[nn.Module]],  # a parent before its children
        attention: str,
        linears: tuple[str, str, str, str, str, str],  # query, key, value, output, up and down
        activation: str,
        norms: tuple[str, str],
        dropouts: tuple[str | None, str | None, str],  # of the probabilities, and after each block
        norm_first: bool = False,
    ) -> None:
        self.layer, self.tiny_config = layer, tiny_config
        self.attention, self.linears, self.activation = attention, linears, activation
        self.norms, self.dropouts, self.norm_first = norms, dropouts, norm_first
        self._children = {
            **{path: forwards(cls) for path, cls in containers.items()},
            **dict.fromkeys(linears, LINEARS),
            **dict.fromkeys(norms, NORMS),
            **dict.fromkeys(filter(None, dropouts), DROPOUTS),
        }
        methods = (name for name in ("forward", "feed_forward_chunk") if hasattr(layer, name))
        self._methods = {name: unpatched(getattr(layer, name)) for name in methods}
        # From the signatures, so that what a later release adds or renames is not passed over.
        readers = (sdpa_attention_forward, *(cls.forward for cls in (layer, *containers.values())))
        named = {name for reader in readers for name in inspect.signature(reader).parameters}
        self.unserved = tuple(sorted({*named, *_CACHES, *UNSERVED} - _SERVED))

    def describe(self, layer: nn.Module) -> Description | str:
        return self._of_blocks(layer, self._attention_block(layer), self._feed_forward_block(layer))

    def describe_feed_forward(self, layer: nn.Module) -> Description | str:
        """That block alone, which can be fused though attention is not.

        Beside an adapter its weights are frozen, and stock then saves no more than this does.
        """
        block = self._of_blocks(layer, self._feed_forward_block(layer))
        return block if isinstance(block, str) else block._replace(save_memory=True)

    def _of_blocks(self, layer: nn.Module, *blocks: Block | str) -> Description | str:
        if "feed_forward_chunk" in layer.__dict__:
            return "feed_forward_chunk is overridden"
        for name, method in self._methods.items():
            if getattr(self.layer, name) is not method:
                return f"{name} is patched"
        for block in blocks:
            if isinstance(block, str):
                return block
        plain = tuple(block for block in blocks if not isinstance(block, str))
        return Description(plain, self.norm_first, True, bool(getattr(layer, "save_memory", False)))

    def _attention_block(self, layer: nn.Module) -> Block | str:
        reason = self._why_called(layer, *self.linears[:4], self.norms[0], *self.dropouts[:2])
        if reason is not None:
            return reason
        *qkv, output = (f"{path}." for path in self.linears[:4])
        module, first = at_path(layer, self.attention), projection(layer, *qkv)
        width = at_path(layer, self.norms[0]).normalized_shape[-1]
        head_size = getattr(module, "attention_head_size", None) or module.head_dim
        shapes = [at_path(layer, name).shape for name in first.weights]
        if width % head_size or any(shape != (width, width) for shape in shapes):
            return "the heads do not add up to the width"
        if len(first.biases) not in (0, len(qkv)):
            return "only some of query, key and value have a bias"
        if module.scaling != head_size**-0.5:
            return "the scores have a scale of their own"
        if module.is_causal:
            return "the attention is causal"
        inner, join = (at_path(layer, path) if path else None for path in self.dropouts[:2])
        # Attention does not call its dropout, and so follows its own `.training`.
        inner_rate = module.attention_dropout if inner is None else inner.p
        inner_rate = as_constant(inner_rate) if module.training else 0.0
        branch = Attention(first, width // head_size, inner_rate, projection(layer, output))
        return Block(norm(layer, self.norms[0]), branch, rate(join))

    def _feed_forward_block(self, layer: nn.Module) -> Block | str:
        reason = self._why_called(layer, *self.linears[4:], self.norms[1], self.dropouts[2])
        if reason is not None:
            return reason
        function = at_path(layer, self.activation)
        is_theirs = difference(function, _ACTIVATION_MODULES) is None
        activation = _ACTIVATIONS[type(function)] if is_theirs else recognise(function)
        if activation is None:
            return "the activation is hooked or not recognised"
        up, down = (projection(layer, f"{path}.") for path in self.linears[4:])
        branch = FeedForward(up, activation, 0.0, down)
        return Block(norm(layer, self.norms[1]), branch, rate(at_path(layer, self.dropouts[2])))

    def _why_called(self, layer: nn.Module, *leaves: str | None) -> str | None:
        """Of those children, and of the containers that hold them."""
        for path, plain_classes in self._children.items():
            if any(f"{leaf}.".startswith(f"{path}.") for leaf in leaves):
                change = difference(at_path(layer, path), plain_classes, RECORDER)
                if change is not None:
                    return f"{path} {change}"
        return None
