"""`torch.nn`'s encoder under DDP and FSDP2, against stock by the accuracy rule."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tileformer
from support.accuracy import (
    assert_accurate,
    output_gradient,
    same_operators_off_the_gpu,
    stock_training_path,
)
from support.layers import padding_mask, stock_layer

CHILDREN = ("self_attn", "linear1", "linear2", "norm1", "norm2")


def batch_of(rank, device):
    torch.manual_seed(1 + rank)
    return torch.randn(3, 40, 64).to(device), padding_mask([40, 7 + rank, 22], 40, device)


def backward(model, x, padding, autocast=None):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        output = model(x, src_key_padding_mask=padding)
    output.backward(output_gradient(output) * ~padding[..., None])


def mean_gradients(stock, device, dtype, autocast=None):
    """Of every rank's batch, in this process alone."""
    model, ranks = copy.deepcopy(stock).to(dtype), dist.get_world_size()
    with stock_training_path():
        for rank in range(ranks):
            x, padding = batch_of(rank, device)
            backward(model, x.to(dtype), padding, autocast)
    return {name: parameter.grad.double() / ranks for name, parameter in model.named_parameters()}


def distribute(model, scenario, mesh, precision):
    if scenario.has("ddp"):
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    policy = MixedPrecisionPolicy(precision, torch.float32)
    for layer in model.layers:
        for name in CHILDREN if scenario.has("by_child") else ():
            fully_shard(getattr(layer, name), mesh=mesh, mp_policy=policy)
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def by_the_accuracy_rule(scenario, mesh, _folder):
    device, rank, sharded = mesh.device_type, dist.get_rank(), not scenario.has("ddp")
    precision, lean = (
        torch.bfloat16 if scenario.has("bf16") else torch.float32,
        scenario.has("lean"),
    )
    torch.manual_seed(0)
    stock = nn.TransformerEncoder(stock_layer(device), 2, enable_nested_tensor=False)
    model = tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)
    wrapped, (x, padding) = distribute(model, scenario, mesh, precision), batch_of(rank, device)
    autocast = None if sharded or precision is torch.float32 else precision
    with same_operators_off_the_gpu(device):
        for _ in range(2):  # DDP rebuilds its buckets, and FSDP starts to prefetch
            model.zero_grad()
            backward(wrapped, x, padding, autocast)
    gradients = {
        name: (parameter.grad.to_local() if sharded else parameter.grad).double()
        for name, parameter in model.named_parameters()
    }
    with torch.no_grad():
        path = tileformer.explain(model, x, src_key_padding_mask=padding)[0].path
    references = (
        mean_gradients(stock, device, precision if sharded else torch.float32, autocast),
        mean_gradients(stock, device, torch.float64),
    )
    if sharded:
        references = ({n: g.chunk(mesh.size())[rank] for n, g in r.items()} for r in references)
    assert_accurate(gradients, *references, precision)
    assert path == ("composed" if scenario.has("by_child") else "fused")
