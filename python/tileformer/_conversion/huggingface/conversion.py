"""`convert` and `revert`, for the modules of `transformers`."""

from torch import nn

from ..._dispatch.children import watched_everywhere
from ..._dispatch.reading import read
from ..._modules.replacement import change_class
from .attention import NAME
from .families import REPLACEMENTS
from .former import FORMER
from .generation import switch
from .heads import what_it_reads
from .layer import PLAIN_ATTENTION, Layer

_ORIGINALS = {ours: theirs for theirs, ours in REPLACEMENTS.items()}
_OUR_NAMES = NAME, switch.NAME  # the latter is in what 0.1.0 pickled after a HuggingFaceCache


def convert(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose own `forward` may hide the new class's.

    The layers' configs get tileformer's attention, for its masks above all.
    """
    hidden = [
        module
        for module in model.modules()
        if type(module) in REPLACEMENTS
        and not getattr(getattr(module, "config", module), "is_decoder", False)
        and not change_class(module, REPLACEMENTS[type(module)])
    ]
    switched = []
    for attention in map(_attention, _layers(model)):
        config = getattr(attention, "config", None)
        # transformers will not save a config that has `output_attentions` and is not "eager".
        if config is None or config.output_attentions:
            continue
        if config._attn_implementation in PLAIN_ATTENTION and config._attn_implementation != NAME:
            attention.__dict__[FORMER] = config._attn_implementation
            switched.append(config)
    for config in switched:  # only now, since layers share them
        config._attn_implementation = NAME
    return hidden


def turn_on(model: nn.Module, option: str) -> dict[nn.Module, str | None]:
    """Returns the layers, each with whatever now keeps the option from gaining anything."""
    obstacles: dict[nn.Module, str | None] = {}
    for layer in _layers(model):
        setattr(layer, option, True)
        reading = watched_everywhere() or read(layer, layer.family.describe)[0]
        obstacles[layer] = reading if isinstance(reading, str) else layer._why_called({})
    if option == "skip_padding":
        for head in model.modules():
            obstacles |= _respect(head)
    return obstacles


def _respect(head: nn.Module) -> dict[nn.Module, str | None]:
    """Keeps what this module reads of its layers' outputs as stock has it."""
    reads = what_it_reads(head)
    layers = [] if reads == "real tokens" else _layers(head)
    for layer in layers:
        if reads == "padding":
            layer.skip_padding = False
        else:
            layer._keeps_first_position = True
    reason = f"{type(head).__name__} may read padded positions"
    return dict.fromkeys(layers, reason) if reads == "padding" else {}


def _layers(model: nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def _attention(layer: Layer) -> nn.Module:
    return layer.get_submodule(layer.family.attention)


def revert(model: nn.Module) -> None:
    switch.end()  # which an interrupt may have left under way
    for module in model.modules():
        if isinstance(module, Layer):
            attention = _attention(module)
            config = getattr(attention, "config", None)
            # In 0.1.0's pickles, the first layer has it.
            former = attention.__dict__.pop(FORMER, module.__dict__.pop(FORMER, None))
            module.__dict__.pop("_keeps_first_position", None)
            if config is not None and former is not None:
                config._attn_implementation = former
        if type(module) in _ORIGINALS:
            change_class(module, _ORIGINALS[type(module)])
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "_attn_implementation", None) in _OUR_NAMES:
            config._attn_implementation = "sdpa"
