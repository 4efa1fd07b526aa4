"""A few steps of a distributed model, and their comparison with one process.

Every step has other weights, and only the last has the stock model's. So whatever is kept from an
earlier step shows. The optimizer's last step puts each gradient in its parameter's place, where
every library has a way to read it whole.
"""

import contextlib
import copy
import math

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import tileformer
from support.accuracy import output_gradient
from support.huggingface import with_key_biases_joined
from support.stand_in import fp8_from
from tileformer._diagnostics.explain import recorded_choices
from tileformer._dispatch.controls import changed

from .models import layers_of, padded_batch, stock_model, with_lora

# Of the weights, after each step but the last. A GPU gets enough steps to replay graphs.
FACTORS = {"cpu": (2,), "cuda": (-1, 0.5, -1, 0.5, 8)}
FLOAT32_LIMIT = 1e-4  # of a tensor's largest magnitude
ROUGHEST_PEER = {"bf16": 0.1, "fp8": 0.5}  # over all tensors, so that the peer is a measure


class Rescaling(torch.optim.Optimizer):
    def __init__(self, parameters, run):
        super().__init__([p for p in parameters if p.requires_grad], {"lr": 1.0})
        self.run = run

    @torch.no_grad()
    def step(self, closure=None):
        done, factors = self.run.done, self.run.factors
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if done > len(factors):
                parameter.copy_(parameter.grad)
            elif done:
                parameter.mul_(factors[done - 1])


class Run:
    """The scenario's words here are bf16, fp8, lora, lean, checkpointed, reentrant and late."""

    def __init__(self, scenario, mesh, *, shares_batch=False, make_batch=padded_batch, bf16=False):
        self.scenario, self.device, self.make_batch = scenario, mesh.device_type, make_batch
        self.batches = 1 if shares_batch else mesh.size()
        self.own = 0 if shares_batch else dist.get_rank()
        self.dtype = torch.bfloat16 if bf16 or scenario.has("bf16") else torch.float32
        self.autocast = False  # or else the parameters have the dtype
        self.factors, self.done = FACTORS[self.device], 0
        self.steps = len(self.factors) + 1
        self.stock = stock_model(scenario.model, self.device)
        if scenario.has("lora"):
            self.stock = with_lora(self.stock)

    def first_model(self):
        """With the first step's weights. `distributing` converts it."""
        model = copy.deepcopy(self.stock)
        with torch.no_grad():
            for parameter in trained(model):
                parameter /= math.prod(self.factors)
        if self.scenario.has("checkpointed") or self.scenario.has("reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": self.scenario.has("reentrant")})
        return model

    def convert(self, model):
        lean, fp8 = self.scenario.has("lean"), self.scenario.has("fp8")
        return tileformer.convert(model, skip_padding=lean, save_memory=lean, fp8=fp8)

    @contextlib.contextmanager
    def distributing(self, model):
        """Converts `model` before the block, or after it if that is to be late."""
        self.layers = layers_of(model)
        self.names = [name for name, p in model.named_parameters() if p.requires_grad]
        if not self.scenario.has("late"):
            self.convert(model)
        yield
        if self.scenario.has("late"):
            self.convert(model)

    @contextlib.contextmanager
    def watching(self):
        self.in_fp8 = {}

        def note(module, count, _):
            self.in_fp8[id(module)] = count

        with recorded_choices() as self.choices, changed("fp8_observer", note), fp8_from(1):
            yield

    def batch(self, step, index, dtype):
        torch.manual_seed(1 + 10 * step + index)
        inputs, real = self.make_batch(self.scenario.model, self.device)

        def cast(x):  # to values that every precision has
            is_float = torch.is_tensor(x) and x.is_floating_point()
            return x.bfloat16().to(dtype) if is_float else x

        return {name: cast(x) for name, x in inputs.items()}, real

    def loss(self, model):
        """Of this rank's next step."""
        dtype = torch.float32 if self.autocast else self.dtype
        self.output = self._output(model, *self.batch(self.done, self.own, dtype))
        self.done += 1
        return weighted_sum(self.output)

    def _output(self, model, inputs, real):
        is_on = self.autocast and next(model.parameters()).dtype is not torch.float64
        with torch.autocast(self.device, self.dtype, enabled=is_on):
            output = first_of(model(**inputs))
        return output.double() * real[..., None]

    def train(self, model):
        optimizer = Rescaling(model.parameters(), self)
        with self.watching():
            for _ in range(self.steps):
                optimizer.zero_grad()
                self.loss(model).backward()
                optimizer.step()

    def gradients(self, model):
        """After the last step."""
        own = (p.detach() for p in trained(model))
        whole = (p.to(self.device).full_tensor() if isinstance(p, DTensor) else p for p in own)
        return {name: x.double() for name, x in zip(self.names, whole, strict=True)}

    def in_one_process(self, model, dtype):
        outputs = []
        for index in range(self.batches):
            outputs.append(self._output(model, *self.batch(self.steps - 1, index, dtype)))
            weighted_sum(outputs[-1]).backward()
            for parameter in trained(model):
                parameter.total = getattr(parameter, "total", 0) + parameter.grad.double()
            model.zero_grad()
        named = dict(model.named_parameters())
        results = {name: named[name].total / self.batches for name in self.names}
        return with_key_biases_joined(results | {"output": outputs[self.own].detach()})

    def compare(self, gradients):
        """With stock in float64. In 16 bits, the peer is the converted model in one process."""
        assert self.done == self.steps
        ours = with_key_biases_joined(gradients | {"output": self.output.detach()})
        with changed("strict", False):  # a TransformerBlock is its own stock
            exact = self.in_one_process(copy.deepcopy(self.stock).double(), torch.float64)
        if self.dtype is torch.float32:
            errors = {n: (ours[n] - x).abs().max() / x.abs().max() for n, x in exact.items()}
            wrong = {n: float(error) for n, error in errors.items() if not error <= FLOAT32_LIMIT}
            assert not wrong, f"relative errors: {wrong}"
            return
        dtype = torch.float32 if self.autocast else self.dtype
        with fp8_from(1):
            peer = self.in_one_process(self.convert(copy.deepcopy(self.stock).to(dtype)), dtype)
        errors = {
            n: [float((r[n] - x).norm() / x.norm()) for r in (ours, peer)] for n, x in exact.items()
        }
        roughest = ROUGHEST_PEER["fp8" if self.scenario.has("fp8") else "bf16"]
        assert sum(peers for _, peers in errors.values()) / len(errors) < roughest, errors
        # In the norm alone. Ranks round elsewhere, so a short vector's largest error is luck.
        floor = 2 * torch.finfo(self.dtype).eps
        wrong = {n: pair for n, pair in errors.items() if not pair[0] <= 2 * pair[1] + floor}
        assert not wrong, f"relative errors, ours and the peer's: {wrong}"

    def assert_paths(self, path, modules=None):
        modules = self.layers if modules is None else modules
        found = [self.choices.get(id(module)) for module in modules]
        assert found and all(choice and choice.path == path for choice in found), found
        if path == "fused" and self.scenario.has("fp8"):
            assert all(self.in_fp8.get(id(module)) for module in modules), self.in_fp8

    def assert_attention_is_ours(self):
        """Off the GPU, that it came to the choice."""
        for layer in self.layers:
            own = (m for m in layer.modules() if "Attention" in type(m).__name__)
            found = [self.choices[id(module)] for module in own if id(module) in self.choices]
            if self.device == "cuda":
                assert found and all(choice.path == "kernels" for choice in found), found
            else:
                assert found and all("on cpu" in choice.reason for choice in found), found


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def first_of(output):
    return output if torch.is_tensor(output) else output[0]


def weighted_sum(output):
    return (output * output_gradient(output)).sum().float()
