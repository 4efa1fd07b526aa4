"""The table that says where a family's layer keeps its parts. A string is a path from the layer.

A rate's path leads to an `nn.Dropout` that the layer calls, or to a number. A number follows the
`.training` of the module that has it, as does "dropout.p", a dropout's rate that is only read.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ..._dispatch.children import LINEARS, PlainClasses
from ..._dispatch.patches import forwards, unpatched
from ..._dispatch.reading import at_path
from ..._modules.reader import NORMS
from .arguments import UNSERVED, positional_names
from .functions import watch
from .norm import RMSNorm

# A fused layer follows these arguments, or has no use for them.
_SERVED = {"is_causal", "output_attentions", "use_cache", "encoder_attention_mask"}
_CACHES = ("cache", "past_key_values")  # a release that names one may still take the other
_ROTATES_BY = ("position_embeddings", "position_ids")  # plain attention has no use for the latter


class Join(NamedTuple):
    """What is around a branch."""

    norm: str
    rate: str | None = None
    scale: str | None = None  # LayerScale's tensor
    drop_path: str | None = None  # its rate, in a module for which an `nn.Identity` may stand
    output_norm: str | None = None  # on the branch, before it is added


class Attends(NamedTuple):
    module: str
    first: tuple[str, ...]  # the query, key and value; or one child for all three
    last: str
    rate: str  # on the probabilities
    join: Join
    scale: str | None = "scaling"  # the module's attribute; None if it goes by the head size
    cross: bool = False  # to `encoder_hidden_states`, and left out of a call that has none
    # Its heads need not add up to the width, and `num_key_value_groups` of them share a key head.
    own_widths: bool = False
    head_norms: tuple[str, ...] = ()  # the queries' and the keys'
    rotates: Literal["whole", "part"] | None = None  # of each head, by `position_embeddings`
    softcap: str | None = None  # the module's attribute


class Feeds(NamedTuple):
    first: tuple[str, ...]  # one child; or, if gated, the gate and its partner, or one for both
    activation: str
    last: str
    join: Join
    rate: str | None = None  # after the activation
    gated: bool = False


class Experts(NamedTuple):
    """A last block that is called, whatever its children are: `x + module(norm(x))`."""

    norm: str
    module: str

    def run(self, layer: nn.Module, x: Tensor) -> Tensor:
        return x + at_path(layer, self.module)(at_path(layer, self.norm)(x))


def paths(parent: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{parent}.{name}" for name in names)


class Family:
    by_key: ClassVar[dict[str, "Family"]] = {}  # a graph that is traced can pass a string on

    def __init__(
        self,
        layer: type[nn.Module],  # transformers' class
        tiny_config: Callable[[int, int, int], PreTrainedConfig],  # by width, heads and hidden size
        # The other modules that it calls on the way to the blocks' parts, a parent first.
        containers: Mapping[str, type[nn.Module]],
        blocks: Sequence[Attends | Feeds],  # self-attention first, and the feed-forward block last
        *,
        norm_first: bool = False,
        rms_norm: type[RMSNorm] | None = None,  # our class for its norms, if not LayerNorm
        may_be_identity: Sequence[str] = (),  # a block's norm, or a dropout
        experts: Experts | None = None,  # in place of the feed-forward block
        functions: Sequence[str] = (),  # of the model's file, that the layer calls
        linears: PlainClasses = LINEARS,
        transposed: bool = False,  # their weights are [inputs, outputs]
        is_decoder: bool = False,  # it fills a cache, and its model predicts the next token
        absent: Sequence[str] = (),  # optional children that the blocks leave out
        serves: Sequence[str] = (),  # further arguments, which its subclass of `Layer` follows
        clamps_float16: bool = False,  # its output, to keep it finite
        returns_tuple: bool = False,
        hands_on_bias: bool = False,  # as T5's blocks do: see `position_bias.py`
        probed: Sequence[Mapping[str, Any]] = (),  # each tiny layer's arguments after the config
    ) -> None:
        self.key = f"{layer.__name__} {len(self.by_key)}"
        self.by_key[self.key] = self
        self.probed = tuple(probed) or ({"layer_idx": 0} if is_decoder else {},)
        self.layer, self.tiny_config, self.blocks = layer, tiny_config, tuple(blocks)
        self.norm_first, self.linears, self.transposed = norm_first, linears, transposed
        self.is_decoder, self.absent = is_decoder, tuple(absent)
        self.clamps_float16, self.returns_tuple = clamps_float16, returns_tuple
        self.containers = {path: forwards(cls) for path, cls in containers.items()}
        rows = [block for block in blocks if isinstance(block, Attends)]
        self.attends, self.attentions = rows[0], tuple(row.module for row in rows)
        self.has_memory = len(self.attentions) > 1
        self.activation = next((b.activation for b in blocks if isinstance(b, Feeds)), None)
        self.rms_norm, self.experts = rms_norm, experts
        self.norms = NORMS if rms_norm is None else forwards(rms_norm, rms_norm.stock)
        self.may_be_identity, self.hands_on_bias = tuple(may_be_identity), hands_on_bias
        self.functions = watch(layer.__module__, functions)
        methods = (name for name in ("forward", "feed_forward_chunk") if hasattr(layer, name))
        self.methods = {name: unpatched(getattr(layer, name)) for name in methods}

        # From the signatures, so that what a later release adds or renames is not passed over.
        self.positional = positional_names(layer.forward)[1:]
        self.cache = next((n for n in _CACHES if is_decoder and n in self.positional), None)
        readers = (sdpa_attention_forward, *(cls.forward for cls in (layer, *containers.values())))
        named = {name for reader in readers for name in inspect.signature(reader).parameters}
        served = {*_SERVED, *serves, self.cache, *{"attention_mask"}.intersection(self.positional)}
        if self.attends.rotates:
            served.update(_ROTATES_BY)
        if self.has_memory or not is_decoder:  # an encoder's layer ignores them
            served.add("encoder_hidden_states")
        self.unserved = frozenset({*named, *_CACHES, *UNSERVED} - served)
