"""Building layers, and checking one against its stock twin by the accuracy rule."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tileformer
from tileformer import _C

from . import replay
from .accuracy import assert_accurate, differentiate, stock_training_path
from .plans import saved_buffers
from .profiling import kernels_of

# name: (parameters' and input's dtype, autocast's dtype)
PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "amp-bf16": (torch.float32, torch.bfloat16),
    "amp-fp16": (torch.float32, torch.float16),
}

# On compute capability 9.0, a narrow layer's feed-forward block has kernels of its own.
each_route = pytest.mark.parametrize("width", [64, 160], ids=["narrow", "wide"])


def randomised(module):
    """Fresh biases are zero and norm weights one, which would hide their misuse."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def with_unlike_tokens(model):
    """Redraws a deep model's parameters so that its tokens do not all become nearly the same.

    If they do, the queries' and keys' gradients are small differences, and tiled attention loses
    accuracy on them: see `test_keys_and_values_with_a_common_offset`.
    """
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and ("embed" in name or "pos_" in name or "token" in name):
                parameter.normal_()
            elif parameter.dim() > 1 and parameter.numel() > parameter.size(0):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.1)
    return model


def stock_layer(device, dtype=torch.float32, width=64, heads=4, hidden=104, **options):
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, **options}
    layer = nn.TransformerEncoderLayer(width, heads, hidden, device=device, **options)
    return randomised(layer).to(dtype)


def stock_decoder_layer(device, dtype=torch.float32, width=64, heads=4, hidden=104, **options):
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, **options}
    layer = nn.TransformerDecoderLayer(width, heads, hidden, device=device, **options)
    return randomised(layer).to(dtype)


def causal_mask(queries, keys, device):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)


def converted(module):
    return tileformer.convert(copy.deepcopy(module))


def our_layer(*args, **options):
    return tileformer.convert(stock_layer(*args, **options))


def padding_mask(lengths, length, device):
    return torch.arange(length, device=device) >= torch.tensor(lengths, device=device)[:, None]


def run_module(module, *inputs, autocast=None, cast=None, **arguments):
    """The outputs, and the gradients of the inputs, the parameters and any mask that needs one."""

    def leaf(tensor, needs_gradient):
        if not torch.is_tensor(tensor) or not tensor.is_floating_point():
            return tensor
        return tensor.detach().to(cast or tensor.dtype).requires_grad_(needs_gradient)

    distinct = {id(tensor): leaf(tensor, True) for tensor in inputs}
    arguments = {k: leaf(v, getattr(v, "requires_grad", False)) for k, v in arguments.items()}
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        outputs = module(*(distinct[id(tensor)] for tensor in inputs), **arguments)
    leaves = {f"input {i}": tensor for i, tensor in enumerate(distinct.values())}
    leaves.update({name: value for name, value in arguments.items() if torch.is_tensor(value)})
    return differentiate(outputs, {**leaves, **dict(module.named_parameters())})


def kernel_names(layer, x, autocast):
    with kernels_of() as names:
        run_module(layer, x, autocast=autocast)
    return names


def check_module(stock, *inputs, autocast=None, ours=None, stock_arguments=None, **arguments):
    """For a module without ReLU or dropout. `stock_arguments` stand in where stock would refuse."""
    results = run_module(ours or converted(stock), *inputs, autocast=autocast, **arguments)
    arguments = stock_arguments or arguments
    with stock_training_path():
        peer = run_module(stock, *inputs, autocast=autocast, **arguments)
        exact = run_module(copy.deepcopy(stock).double(), *inputs, cast=torch.float64, **arguments)
    assert_accurate(results, peer, exact, autocast or inputs[0].dtype)


def run_reading_gate(stock, x, autocast=None, skip_padding=False, **arguments):
    """Our results, and for ReLU the units that passed, from what the forward saved."""
    saved, ours = [], tileformer.convert(converted(stock), skip_padding=skip_padding)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        mock.patch.object(_C, "run_layers", wraps=_C.run_layers) as run_layers,
    ):
        results = run_module(ours, x, autocast=autocast, **arguments)
    if stock.activation is not F.relu:
        return results, None
    arguments_of_call, hidden = run_layers.call_args.args, stock.linear1.out_features
    buffers = saved_buffers(saved[-1], *arguments_of_call)
    if "gates" not in buffers:
        trace = buffers["hidden"].view(autocast or x.dtype)
    else:  # a narrow block's bits, [words, tokens]
        words, tokens = buffers["gates"].view(torch.int32), arguments_of_call[0][..., 0].numel()
        trace = words.view(-1 if tokens else hidden, tokens)
        bits = trace.T[..., None] >> torch.arange(32, dtype=torch.int32, device=x.device) & 1
        trace = bits.flatten(1)[:, :hidden]
    places = replay.Places(stock, x, arguments["src_key_padding_mask"] if skip_padding else None)
    return results, places.of_tokens((trace > 0).float().reshape(-1, hidden)).bool()


def replayed_sides(stock, x, seed, gate, autocast=None, skipped=None, **arguments):
    """Stock's results with the kernels' dropout masks; then in float64 with our gate, and its own.

    `skipped` is the padding mask, if we packed the tokens.
    """
    stock_gates = []

    def exact(gate):
        layer = copy.deepcopy(replaying).double()
        if stock.activation is F.relu:
            layer.activation = lambda hidden: hidden * gate
        return run_module(layer, x, cast=torch.float64, **arguments)

    with stock_training_path(), _replaying_dropout(stock, x, seed, skipped) as replaying:
        with replaying.linear1.register_forward_hook(lambda _, __, y: stock_gates.append(y > 0)):
            peer = run_module(replaying, x, autocast=autocast, **arguments)
        reference = exact(gate)
        return peer, reference, exact(*stock_gates) if gate is not None else dict(reference)


def check_with_replay(stock, x, autocast=None, units=None, **arguments):
    """On the GPU: the references replay the dropout masks, and each side's ReLU gate.

    `units` has, by name, what to divide results by, so that small elements count like large ones.
    """
    seed = replay.next_seed()
    results, gate = run_reading_gate(stock, x, autocast, **arguments)
    peer, *references = replayed_sides(stock, x, seed, gate, autocast, **arguments)
    for name, unit in (units or {}).items():
        for tensors in (results, peer, *references):
            tensors[name] = tensors[name].double() / unit
    assert_accurate(results, peer, references[0], autocast or x.dtype, references[1])


@contextlib.contextmanager
def _replaying_dropout(stock, x, seed, skipped):
    layer, places = copy.deepcopy(stock), replay.Places(stock, x, skipped)
    sites = {
        "dropout1": ("attention_output", x.size(-1)),
        "dropout": ("activation", layer.linear1.out_features),
        "dropout2": ("feed_forward_output", x.size(-1)),
    }
    for name, (site, width) in sites.items():
        child = getattr(layer, name)
        factors = replay.dropout_factors(site, child.p * child.training, seed, (places.rows, width))
        setattr(layer, name, replay.Replayed(places.of_tokens(factors)))
    attention = layer.self_attn
    scores = places.batch, attention.num_heads, places.longest, places.longest
    rate = attention.dropout * attention.training
    factors = places.of_scores(replay.dropout_factors("attention", rate, seed, scores))
    with mock.patch.object(F, "scaled_dot_product_attention", replay.attention_with(factors)):
        yield layer
