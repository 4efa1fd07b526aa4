"""`convert` and `revert`, for the modules of `transformers`."""

from torch import nn

from .anatomy import PLAIN_ATTENTION
from .attention import NAME
from .layer import Layer
from .models import REPLACEMENTS

_ORIGINALS = {ours: theirs for theirs, ours in REPLACEMENTS.items()}
_FORMER = "_attn_implementation_before_convert"


def convert(model: nn.Module) -> list[Layer]:
    """Returns the layers. Their configs get tileformer's attention, for its masks above all."""
    for module in model.modules():
        is_decoder = getattr(getattr(module, "config", module), "is_decoder", False)
        if type(module) in REPLACEMENTS and not is_decoder:
            module.__class__ = REPLACEMENTS[type(module)]
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    for layer in layers:
        config = getattr(layer.get_submodule(layer.anatomy.attention), "config", None)
        # transformers will not save a config that has `output_attentions` and is not "eager".
        if config is None or config.output_attentions:
            continue
        if config._attn_implementation in PLAIN_ATTENTION and config._attn_implementation != NAME:
            layer.__dict__[_FORMER] = config._attn_implementation
            config._attn_implementation = NAME
    return layers


def revert(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Layer):
            config = getattr(module.get_submodule(module.anatomy.attention), "config", None)
            former = module.__dict__.pop(_FORMER, None)
            if config is not None and former is not None:
                config._attn_implementation = former
        if type(module) in _ORIGINALS:
            module.__class__ = _ORIGINALS[type(module)]
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "_attn_implementation", None) == NAME:
            config._attn_implementation = "sdpa"
