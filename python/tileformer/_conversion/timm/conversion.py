"""`convert` and `revert`, for the modules of `timm`."""

from timm.models import vision_transformer
from torch import nn

from ..._dispatch.reading import why_unfused
from ..._modules.replacement import Replacements, change_class, replace_classes
from ..._runtime.sharding import own_class
from .block import Block, why_called
from .probe import describe_if_proved


def replacements() -> Replacements:
    return {vision_transformer.Block: Block}


def convert(model: nn.Module) -> list[nn.Module]:
    """Returns the modules whose own `forward` may hide the new class's."""
    return replace_classes(model, replacements())


def turn_on(model: nn.Module, option: str) -> dict[nn.Module, str | None]:
    """Returns the blocks, each with whatever now keeps the option from gaining anything."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    if option == "skip_padding":
        return dict.fromkeys(blocks, "timm's blocks compute every token")
    obstacles: dict[nn.Module, str | None] = {}
    for block in blocks:
        setattr(block, option, True)
        obstacles[block] = why_unfused(block, describe_if_proved) or why_called(block)
    return obstacles


def revert(model: nn.Module) -> None:
    for module in model.modules():
        if own_class(module) is Block:
            change_class(module, vision_transformer.Block)
