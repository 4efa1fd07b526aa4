"""What counts as a plain child: one whose call a description can stand in for."""

from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .._runtime.internals import has_global_hook, has_hook
from .interception import BESIDE_SDPA, INSIDE_A_LAYER, context_parallel, original, replaced
from .patches import forwards
from .placement import wrapper_difference

PlainClasses = dict[type[nn.Module], Any]  # each with its own `forward`

LINEARS = forwards(nn.Linear, NonDynamicallyQuantizableLinear)
DROPOUTS = forwards(nn.Dropout)
IDENTITIES = forwards(nn.Identity)
_ACTIVATION_MODULES = forwards(nn.ReLU, nn.GELU, nn.SiLU)
_ACTIVATION_FUNCTIONS = tuple(
    (function, path.split(".")[1])
    for path in ("F.gelu", "F.relu", "F.silu", "torch.relu")
    if (function := original(path)) is not None
)
_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}


def watched_everywhere(attends: bool = True) -> str | None:
    """What would see the inside of any layer, or of a block that never `attends`."""
    if has_global_hook():
        return "a global module hook is registered"
    return replaced(INSIDE_A_LAYER if attends or not context_parallel() else BESIDE_SDPA)


def difference(child: Any, plain_classes: PlainClasses, idle_hook: str | None = None) -> str | None:
    """How calling `child` could differ from what its plain class does."""
    cls = type(child)
    if cls not in plain_classes:
        has_namesake = any(plain.__name__ == cls.__name__ for plain in plain_classes)
        return f"is a {cls.__module__}.{cls.__name__}" if has_namesake else f"is a {cls.__name__}"
    if has_hook(child, idle_hook):
        return "has a hook"
    if cls.forward is not plain_classes[cls]:
        return "has a patched forward"
    return wrapper_difference(child, cls.forward) if "forward" in child.__dict__ else None


def is_plain_layer(layer: nn.Module, classes: PlainClasses, idle_hook: str | None = None) -> bool:
    """Whether a stack need not call it. Here accelerate's wrapper counts: it may move the input."""
    return "forward" not in layer.__dict__ and difference(layer, classes, idle_hook) is None


def recognise(activation: Any) -> str | None:
    for function, kind in _ACTIVATION_FUNCTIONS:
        if activation is function:
            return kind
    if difference(activation, _ACTIVATION_MODULES) is not None:
        return None
    if isinstance(activation, nn.GELU):
        return _GELU_FORMS.get(activation.approximate)
    return "relu" if isinstance(activation, nn.ReLU) else "silu"
