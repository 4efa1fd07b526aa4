"""The attention that a model had before `convert`, which its user may have replaced.

Tools such as sequence parallelism put a function of their own under a name that transformers knows.
"""

import sys
from typing import Any

from torch import nn

from ..._dispatch.patches import unpatched
from ..._runtime.tracing import untraced

FORMER = "_attn_implementation_before_convert"  # an attribute of the attention module
DECODES = "_tileformer_decodes"  # marks the self-attention of a decoder's layer


def former_name(attention: nn.Module) -> str | None:
    return attention.__dict__.get(FORMER)


def function_named(name: str, home: str) -> Any:
    """`home` is the model's file, since each has an "eager" of its own. A user's may have none."""
    if name == "eager":
        return getattr(sys.modules.get(home), "eager_attention_forward", None)
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # see `offer_attention`

    return ALL_ATTENTION_FUNCTIONS[name]


@untraced
def is_replaced(name: str | None, home: str) -> bool:
    function = None if name is None else function_named(name, home)
    return function is not None and unpatched(function) is None
