"""The arguments that transformers hands down to its layers and its attention."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils.output_capturing import _active_collector

# A model gives these to any attention but transformers' own, in place of a mask.
SPARSE = {"indices": "sparse attention", "block_indices": "sparse attention"}
# These change the result. Neither a fused layer nor a cache has them.
UNSERVED = ("softcap", "s_aux", "sinks", *SPARSE)


def is_requested(output: str, config: Any, arguments: dict[str, Any]) -> bool:
    """Whether this call of the model is to return, say, its "output_attentions".

    Some models, such as GPT-2, do not hand that keyword down, and only their recorder knows.
    """
    if arguments[output] if output in arguments else getattr(config, output, False):
        return True
    recorded = _active_collector.get()
    return bool(recorded) and output.removeprefix("output_") in recorded


def positional_names(method: Callable[..., Any]) -> tuple[str, ...]:
    """After `self`."""
    parameters = inspect.signature(method).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:]


def by_name(
    names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """None if there are too many, or one is given twice."""
    arguments = dict(zip(names, args, strict=False), **kwargs)
    return arguments if len(arguments) == len(args) + len(kwargs) else None
