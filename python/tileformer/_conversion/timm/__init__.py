"""`timm`, which this file does not import."""

import re
import sys

from torch import nn

from ..._runtime.sharding import own_class

RELEASES = "1.0.26 to 1.x"


def is_supported() -> bool:
    """For a `timm` that has been imported. These are the releases whose blocks it knows."""
    release = re.findall(r"\d+", sys.modules["timm"].__version__)[:3]
    return (1, 0, 26) <= tuple(map(int, release)) < (2,)


def has_its_modules(model: nn.Module) -> bool:
    prefixes = ("timm.models.", __name__)
    return any(own_class(module).__module__.startswith(prefixes) for module in model.modules())
