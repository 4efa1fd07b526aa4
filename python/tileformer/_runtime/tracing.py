"""What the modules ask of torch.compile, and give to TorchScript and torch.fx."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.fx import Proxy

from .internals import count_dispatch_modes, never_compiled

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@untraced
def warn(message: str, stacklevel: int) -> None:
    """Under torch.compile it warns while compiling, and does not break the graph."""
    warnings.warn(message, stacklevel=stacklevel + 1)


@untraced
def is_exporting() -> bool:
    """Traced, PyTorch's own function says so under torch.compile too."""
    return torch.compiler.is_exporting()


@untraced
def is_exporting_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


@untraced
def _may_break_graph() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


def through_operators() -> bool:
    """Whether a graph or a mode must see the kernels, as `torch.ops.tileformer`."""
    return torch.compiler.is_compiling() or count_dispatch_modes() > 0


def as_constant(number: float) -> float:
    """Under torch.compile, a module's float may be a symbol. This has the graph guard its value."""
    if torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.guard_scalar(float(number))
    return float(number)


def reaches(size: int, least: int) -> bool:
    """torch.compile guards the answer. Export takes a dynamic size for large, if it can be."""
    if not torch.compiler.is_compiling():
        return size >= least
    shapes = torch.fx.experimental.symbolic_shapes
    if is_exporting():  # a guard would narrow the range that the user asked for
        return not shapes.statically_known_true(size < least)
    return shapes.guard_or_true(size >= least)


def can_leave_graph() -> bool:
    """Whether torch.compile is tracing this call, and would let `outside_graph` run."""
    return torch.compiler.is_dynamo_compiling() and _may_break_graph()


@never_compiled
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def scripted_as(stand_in: Callable[..., Any]) -> Callable[[_Function], _Function]:
    """Has `torch.jit.script` compile `stand_in` in place of a `forward` from the same file.

    TorchScript finds a function's source through `__wrapped__`. Its own hook for this,
    `__prepare_scriptable__`, would swap the children of the user's model for good.
    """

    def decorate(forward: Any) -> Any:
        # Less keyword-only arguments: the ONNX tracer would pass their defaults by position.
        signature = inspect.signature(forward)
        positional = [p for p in signature.parameters.values() if p.kind is not p.KEYWORD_ONLY]
        forward.__signature__ = signature.replace(parameters=positional)
        forward.__wrapped__ = stand_in
        return forward

    return decorate


def record_call(module: nn.Module, cls: type[nn.Module], *args: Any) -> Any:
    """Makes `cls.forward` one node of a symbolic trace, as the forward of a torch.nn module is."""
    tracer: Any = next(argument for argument in args if isinstance(argument, Proxy)).tracer
    path = tracer.path_of_module(module)
    if not path or type(module).forward is not cls.forward:  # torch.fx traces into stock here too
        return super(cls, module).forward(*args)  # type: ignore[misc]
    if module._forward_hooks or module._forward_pre_hooks:  # which the trace holds already
        return tracer.create_proxy("get_attr", path, (), {}).forward(*args)
    return tracer.create_proxy("call_module", path, args, {})
