"""The table that says where a family's layer keeps its parts. A string is a path from the layer.

A rate's path leads to an `nn.Dropout` that the layer calls, or to a number. A number follows the
`.training` of the module that has it, as does "dropout.p", a dropout's rate that is only read.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..._dispatch.children import LINEARS, PlainClasses
from ..._dispatch.patches import forwards, unpatched
from .arguments import UNSERVED, positional_names

# A fused layer follows these arguments, or has no use for them.
_SERVED = {"is_causal", "output_attentions", "use_cache", "encoder_attention_mask"}
_CACHES = ("cache", "past_key_values")  # a release that names one may still take the other


class Join(NamedTuple):
    """What is around a branch."""

    norm: str
    rate: str | None = None
    scale: str | None = None  # LayerScale's tensor
    drop_path: str | None = None  # its rate, in a module for which an `nn.Identity` may stand


class Attends(NamedTuple):
    module: str
    first: tuple[str, ...]  # the query, key and value; or one child for all three
    last: str
    rate: str  # on the probabilities
    join: Join
    scale: str | None = "scaling"  # the module's attribute; None if it goes by the head size
    cross: bool = False  # to `encoder_hidden_states`, and left out of a call that has none


class Feeds(NamedTuple):
    first: str
    activation: str
    last: str
    join: Join
    rate: str | None = None  # after the activation


def paths(parent: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names)


class Family:
    def __init__(
        self,
        layer: type[nn.Module],  # transformers' class
        tiny_config: Callable[[int, int, int], PreTrainedConfig],  # by width, heads and hidden size
        # The other modules that it calls on the way to the blocks' parts, a parent first.
        containers: Mapping[str, type[nn.Module]],
        blocks: Sequence[Attends | Feeds],  # self-attention first, and the feed-forward block last
        *,
        norm_first: bool = False,
        linears: PlainClasses = LINEARS,
        transposed: bool = False,  # their weights are [inputs, outputs]
        is_decoder: bool = False,  # it fills a cache, and its model predicts the next token
        absent: Sequence[str] = (),  # optional children that the blocks leave out
        serves: Sequence[str] = (),  # further arguments, which its subclass of `Layer` follows
        clamps_float16: bool = False,  # its output, to keep it finite
        returns_tuple: bool = False,
    ) -> None:
        self.layer, self.tiny_config, self.blocks = layer, tiny_config, tuple(blocks)
        self.norm_first, self.linears, self.transposed = norm_first, linears, transposed
        self.is_decoder, self.absent = is_decoder, tuple(absent)
        self.clamps_float16, self.returns_tuple = clamps_float16, returns_tuple
        self.containers = {path: forwards(cls) for path, cls in containers.items()}
        self.attentions = tuple(block.module for block in blocks if isinstance(block, Attends))
        self.has_memory = len(self.attentions) > 1
        (self.activation,) = (block.activation for block in blocks if isinstance(block, Feeds))
        methods = (name for name in ("forward", "feed_forward_chunk") if hasattr(layer, name))
        self.methods = {name: unpatched(getattr(layer, name)) for name in methods}

        # From the signatures, so that what a later release adds or renames is not passed over.
        self.positional = positional_names(layer.forward)[1:]
        self.cache = next((n for n in _CACHES if is_decoder and n in self.positional), None)
        readers = (sdpa_attention_forward, *(cls.forward for cls in (layer, *containers.values())))
        named = {name for reader in readers for name in inspect.signature(reader).parameters}
        served = {*_SERVED, *serves, self.cache, *{"attention_mask"}.intersection(self.positional)}
        if self.has_memory or not is_decoder:  # an encoder's layer ignores them
            served.add("encoder_hidden_states")
        self.unserved = frozenset({*named, *_CACHES, *UNSERVED} - served)
