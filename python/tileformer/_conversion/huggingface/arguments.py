"""The keyword arguments that transformers hands down to its layers and its attention."""

from typing import Any

# A model gives these to any attention but transformers' own, in place of a mask.
SPARSE = {"indices": "sparse attention", "block_indices": "sparse attention"}
# These change the result. Neither a fused layer nor a cache has them.
UNSERVED = ("softcap", "s_aux", "sinks", *SPARSE)


def is_requested(output: str, config: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call of the model is to return, say, its "output_attentions"."""
    return bool(arguments[output] if output in arguments else getattr(config, output, False))
