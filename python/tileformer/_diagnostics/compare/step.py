"""One run of the user's call, with its backward."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .tensors import clone, dense, tensors_in

_LOSSES = ("output['loss']", "output.loss")


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: dict[str, Tensor]  # all that needs a gradient, the parameters too


class Step:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self._arguments = model, (args, kwargs)
        self._tensors = dict([*tensors_in(args, "args"), *tensors_in(kwargs, "kwargs")])
        tensors = (*model.parameters(), *model.buffers(), *self._tensors.values())
        self.gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self.real_tokens: dict[str, Tensor] = {}  # by output, all that the backward starts from
        self._output_gradients: dict[tuple[object, ...], Tensor] = {}
        self._is_reentrant = False

    def prepare(self) -> Inputs:
        """Clears the last run's gradients, and copies the arguments, which the model may edit."""
        leaves: dict[str, Tensor] = {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad and not parameter.is_inference()
        }
        for parameter in leaves.values():
            parameter.grad = None
        copies: dict[int, Any] = {id(module): module for module in self.model.modules()}
        for name, tensor in self._tensors.items():
            if id(tensor) not in copies:
                source = tensor.detach()
                if tensor.requires_grad and torch.is_grad_enabled():
                    leaves[name] = source.requires_grad_()
                copies[id(tensor)] = clone(source)
        try:
            args, kwargs = copy.deepcopy(self._arguments, copies)
        except TypeError as error:
            raise TypeError(f"compare must copy the arguments for each run: {error}") from error
        return Inputs(args, kwargs, leaves)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        # A real step enters autocast anew. Within one block, stock would cast its weights once.
        torch.clear_autocast_cache()
        try:
            result = self.model(*inputs.args, **inputs.kwargs)
        finally:
            torch.clear_autocast_cache()
        return {name: dense(tensor) for name, tensor in tensors_in(result, "output")}

    def run(self, inputs: Inputs) -> None:
        """The forward, and the backward if anything needs a gradient."""
        outputs = {name: t for name, t in self.forward(inputs).items() if t.requires_grad}
        if not (outputs and inputs.leaves and torch.is_grad_enabled()):
            return
        outputs = {name: outputs[name] for name in _LOSSES if name in outputs} or outputs
        gradients = [self._output_gradient(*output) for output in outputs.items()]
        # Naming the leaves spares any tensor or graph from outside that the model reads.
        leaves = None if self._is_reentrant else list(inputs.leaves.values())
        with contextlib.ExitStack() as stack:
            for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device_type, enabled=False))
            torch.autograd.backward(list(outputs.values()), gradients, inputs=leaves)

    def look_for_reentrant_checkpoints(self, outputs: Iterable[Tensor]) -> None:
        """They refuse a backward that names its leaves."""
        pending, seen = [output.grad_fn for output in outputs], set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
        self._is_reentrant |= any(node.name() == "CheckpointFunctionBackward" for node in seen)

    def _output_gradient(self, name: str, output: Tensor) -> Tensor:
        """Random, because a LayerNorm's outputs have a constant sum. The same on both sides."""
        key = name, output.shape, output.dtype
        if key not in self._output_gradients:
            gradient = torch.ones_like(output)
            if output.numel() > 1:
                seed = sum(name.encode())
                gradient.normal_(generator=torch.Generator(output.device).manual_seed(seed))
            real = self.real_tokens.get(name)
            if real is not None:
                gradient *= real.to(output.device)
            self._output_gradients[key] = gradient
        return self._output_gradients[key]
