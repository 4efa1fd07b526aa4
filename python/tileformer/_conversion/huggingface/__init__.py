"""Hugging Face's `transformers`, which this file does not import."""

import importlib
import sys

from torch import nn

from ..._runtime.after_import import after_import
from ..._runtime.sharding import own_class

RELEASES = "5.17 to 5.x"
_HOME_OF_THE_REGISTRY = "transformers.modeling_utils"


def is_supported() -> bool:
    """For a `transformers` that has been imported. These are the releases whose layers it knows."""
    release = sys.modules["transformers"].__version__.split(".")[:2]
    return (5, 17) <= tuple(map(int, release)) < (6,)


def has_its_modules(model: nn.Module) -> bool:
    prefixes = ("transformers.models.", __name__)
    return any(own_class(module).__module__.startswith(prefixes) for module in model.modules())


def _register_attention() -> None:
    if is_supported():
        importlib.import_module(".attention", __name__)


def offer_attention() -> None:
    """Makes `attn_implementation="tileformer"` work, whichever package is imported first.

    Importing the registry then imports `attention`. So no file which that imports may import the
    registry as it loads.
    """
    after_import(_HOME_OF_THE_REGISTRY, _register_attention)
