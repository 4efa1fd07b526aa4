"""The classes that `convert` gives to transformers' modules.

A family is a file, named as its folder in `transformers.models` is. Importing one imports that
model, which is slow, so only those are loaded whose model is there already.
"""

import functools
import importlib
import sys
from typing import Any

_FAMILIES = (
    *("bert", "camembert", "distilbert", "electra", "mpnet", "roberta", "xlm_roberta"),
    *("clip", "deit", "dinov2", "siglip", "vit"),
    *("bart", "gpt2", "marian", "mbart", "wav2vec2", "whisper"),
    *("modernbert", "t5"),
    *("gemma2", "gemma3", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)
_IN_OLD_PICKLES = {
    **dict.fromkeys(("BertEncoder", "BertLayer"), "bert"),
    **dict.fromkeys(("RobertaEncoder", "RobertaLayer"), "roberta"),
    **dict.fromkeys(("Transformer", "TransformerBlock"), "distilbert"),
    "ViTLayer": "vit",
}


def replacements() -> dict[type, type]:
    """Ours, by transformers' classes."""
    in_use = (f for f in _FAMILIES if f"transformers.models.{f}.modeling_{f}" in sys.modules)
    return {cls.__bases__[-1]: cls for family in in_use for cls in _classes(family)}


@functools.cache
def _classes(family: str) -> list[type]:
    try:
        file = importlib.import_module(f".{family}", __name__)
    except AttributeError:  # a later release has renamed a class, so `convert` does not know it
        return []
    members = vars(file).values()
    ours = [cls for cls in members if isinstance(cls, type) and cls.__module__ == file.__name__]
    # Liger Kernel, for one, puts classes of its own under transformers' names.
    return [cls for cls in ours if cls.__bases__[-1].__module__.startswith("transformers.")]


def __getattr__(name: str) -> Any:
    if name not in _IN_OLD_PICKLES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{_IN_OLD_PICKLES[name]}", __name__), name)
