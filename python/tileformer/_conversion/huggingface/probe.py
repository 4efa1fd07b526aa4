"""Checking that the installed transformers computes what a family's table says it does."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, EncoderDecoderCache

from ..._blocks.description import Description
from ..._dispatch.reading import at_path
from ..._ops.masks import Masks, Memory, Rotation
from .. import probe
from ..probe import BATCH, HEADS, HIDDEN, LENGTH, WIDTH, Call, Draw
from . import position_bias
from .family import Attends, Family
from .reader import describe_blocks, head_size, without_memory

_RATES = ("dropout", "activation_dropout", "attention_dropout", "dropout_prob")
_MEMORY_LENGTH = LENGTH + 2
_SCALE = 0.3  # which no head size gives
_CAP = 2.0  # which most scores reach


@functools.cache
def disagreement(family: Family, activation: Any, attention: str) -> str | None:
    """`activation` is a function or a module's class, and `attention` an implementation's name."""

    def check(rows: Any, has_memory: bool, options: Mapping[str, Any]) -> str | None:
        def reader(layer: nn.Module) -> Description | str:
            return describe_blocks(layer, family, rows)

        name = f"this transformers' {family.layer.__name__}"
        build = functools.partial(_tiny_layer, family, activation, attention, options)
        calls = functools.partial(_calls, family, attention, has_memory)
        return probe.disagreement(name, build, reader, calls, _RATES)

    forms: list[Any] = [(family.blocks, family.has_memory)]
    forms += [(without_memory(family), False)] if family.has_memory else []
    reasons = (check(rows, has, options) for options in family.probed for rows, has in forms)
    return next(filter(None, reasons), None)


def _tiny_layer(
    family: Family, activation: Any, attention: str, options: Mapping[str, Any]
) -> nn.Module:
    config = family.tiny_config(WIDTH, HEADS, HIDDEN)
    config._attn_implementation = attention
    layer: Any = family.layer(config, **options)
    if family.activation is not None:
        _put(layer, family.activation, activation() if isinstance(activation, type) else activation)
    if family.experts is not None:  # they are called, so any function shows how they are joined
        _put(layer, family.experts.module, nn.Tanh())
    for row in family.blocks:
        if isinstance(row, Attends) and row.scale is not None:
            setattr(at_path(layer, row.module), row.scale, _SCALE)
        if isinstance(row, Attends) and row.softcap is not None:
            setattr(at_path(layer, row.module), row.softcap, _CAP)
    return layer


def _put(layer: nn.Module, path: str, value: Any) -> None:
    parent, _, name = path.rpartition(".")
    holder = layer.get_submodule(parent)
    delattr(holder, name)
    setattr(holder, name, value)


def _calls(
    family: Family, attention: str, has_memory: bool, layer: nn.Module, draw: Draw
) -> Iterator[Call]:
    arguments: dict[str, Any] = {}
    module, memory, bias, rotation = at_path(layer, family.attentions[0]), None, None, None
    if has_memory:
        source, mask = draw(BATCH, _MEMORY_LENGTH, WIDTH), draw(BATCH, 1, LENGTH, _MEMORY_LENGTH)
        arguments = {"encoder_hidden_states": source, "encoder_attention_mask": mask}
        memory = Memory(source, Masks(None, mask))
    if "position_bias" in family.positional:
        bias = arguments["position_bias"] = draw(BATCH, HEADS, LENGTH, LENGTH)
    if family.attends.rotates:
        size = head_size(module) - 2 * (family.attends.rotates == "part")
        rotation = Rotation(draw(BATCH, LENGTH, size), draw(BATCH, LENGTH, size))
        arguments["position_embeddings"] = tuple(rotation)
    then = family.experts and functools.partial(family.experts.run, layer)
    call = functools.partial(Call, memory=memory, rotation=rotation, then=then)

    def run(x: Tensor, **others: Any) -> list[Tensor]:
        output = layer(x, **arguments, **others)
        return [output[0] if family.returns_tuple else output]

    def run_with_cache(x: Tensor, **others: Any) -> list[Tensor]:
        parts = [DynamicCache() for _ in range(1 + has_memory)]
        others[str(family.cache)] = EncoderDecoderCache(*parts) if has_memory else parts[0]
        outputs = run(x, **others)
        held = [torch.cat([part.layers[0].keys, part.layers[0].values], 1) for part in parts]
        return outputs + [heads.transpose(1, 2).flatten(2) for heads in held]

    if "attention_mask" not in family.positional:
        yield call(run)
        return
    mask = draw(BATCH, 1, LENGTH, LENGTH)
    masks = Masks(None, mask if bias is None else mask + bias)
    yield call(functools.partial(run, attention_mask=mask), masks)
    if family.cache is not None:
        yield call(functools.partial(run_with_cache, attention_mask=mask), masks)
    if family.hands_on_bias:
        yield from _calls_of_biases(layer, module, arguments | {"attention_mask": mask}, draw)
    is_causal = getattr(module, "is_causal", False)
    masks = Masks(None, bias, is_causal and attention == "sdpa")
    yield call(functools.partial(run, attention_mask=None), masks)


def _calls_of_biases(
    layer: nn.Module, attention: Any, arguments: dict[str, Any], draw: Draw
) -> Iterator[Call]:
    """As the first block, which makes them, and as a later one. Both must hand them on."""
    source, mask = arguments.get("encoder_hidden_states"), arguments["attention_mask"]

    def run(x: Tensor, given: dict[str, Any], expected: list[Tensor]) -> Tensor:
        output, *returned = layer(x, **arguments | given)
        found = [bias for bias in returned if bias is not None]
        agrees = len(returned) == 2 and len(found) == 1 + (source is not None)
        return output if agrees and all(map(torch.equal, found, expected)) else output * torch.nan

    made = attention.compute_bias(LENGTH, LENGTH, device=mask.device, past_seen_tokens=0)
    others = [draw(1, HEADS, LENGTH, keys) for keys in (LENGTH, _MEMORY_LENGTH)]
    for given, biases in ([None, None], [made, 0 * others[1]]), (others, others):
        memory = None
        if source is not None:
            memory = Memory(source, Masks(arguments["encoder_attention_mask"], biases[1]))
        named = dict(zip(position_bias.ARGUMENTS, given, strict=True))
        call = functools.partial(run, given=named, expected=biases)
        yield Call(call, Masks(mask, biases[0]), memory)
