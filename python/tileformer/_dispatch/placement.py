"""The wrappers that accelerate puts on every module with a parameter, for a `device_map`.

One that does not offload only moves its module's arguments to the module's device. So it does
nothing inside a layer whose input and tensors are all on one.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_HOME = "accelerate.hooks"
_HOOK = "_hf_hook"


def wrapper_difference(child: nn.Module, own_forward: Any) -> str | None:
    """How the `forward` of this instance could differ from `own_forward`, on one device."""
    state = child.__dict__
    if torch.compiler.is_compiling() or _HOOK not in state:
        return "has a patched forward"
    hook, wrapper, wrapped = state[_HOOK], state["forward"], state.get("_old_forward")
    is_accelerates = (
        (type(hook).__module__, type(hook).__name__) == (_HOME, "AlignDevicesHook")
        and isinstance(wrapper, functools.partial)
        and wrapper.func.__module__ == _HOME
        and wrapper.args == (child,)
        and getattr(wrapped, "__self__", None) is child
        and getattr(wrapped, "__func__", None) is own_forward
    )
    if not is_accelerates or hook.no_grad:
        return "has a patched forward"
    return "is offloaded" if hook.offload else None


def has_device_hooks(layer: nn.Module) -> bool:
    return not torch.compiler.is_compiling() and any(_HOOK in vars(m) for m in layer.modules())


def why_moved(x: Tensor, tensors: Iterable[Tensor | None]) -> str | None:
    """For each call, since a fingerprint has neither a tensor's device nor a hook's settings."""
    device = x.device
    for tensor in tensors:
        if tensor is not None and tensor.device != device:
            return f"one of its tensors is on {tensor.device}, and its input on {device}"
    return None
