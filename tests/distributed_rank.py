"""One rank of `test_distributed.py`: python distributed_rank.py DEVICE BACKEND RANK RANKS FOLDER"""

import copy
import datetime
import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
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


def distribute(model, strategy, mesh, precision):
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    policy = MixedPrecisionPolicy(precision, torch.float32)
    for layer in model.layers:
        for name in CHILDREN if strategy == "by child" else ():
            fully_shard(getattr(layer, name), mesh=mesh, mp_policy=policy)
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    return fully_shard(model, mesh=mesh, mp_policy=policy)


def check(stock, strategy, precision, lean, mesh):
    device, rank, sharded = mesh.device_type, dist.get_rank(), strategy != "ddp"
    model = tileformer.convert(copy.deepcopy(stock), skip_padding=lean, save_memory=lean)
    wrapped, (x, padding) = distribute(model, strategy, mesh, precision), batch_of(rank, device)
    autocast = None if sharded or precision is torch.float32 else precision
    for _ in range(2):  # DDP rebuilds its buckets, and FSDP starts to prefetch
        model.zero_grad()
        backward(wrapped, x, padding, autocast)
    gradients = {
        name: (parameter.grad.to_local() if sharded else parameter.grad).double()
        for name, parameter in model.named_parameters()
    }
    references = (
        mean_gradients(stock, device, precision if sharded else torch.float32, autocast),
        mean_gradients(stock, device, torch.float64),
    )
    if sharded:
        references = ({n: g.chunk(mesh.size())[rank] for n, g in r.items()} for r in references)
    assert_accurate(gradients, *references, precision)
    with torch.no_grad():
        path = tileformer.explain(model, x, src_key_padding_mask=padding)[0].path
    assert path == ("stock" if device != "cuda" else "composed" if "child" in strategy else "fused")
    return wrapped


def main(device, backend, rank, ranks, folder):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(
        backend,
        Path(folder, "store").as_uri(),
        datetime.timedelta(seconds=60),
        world_size=int(ranks),
        rank=int(rank),
    )
    mesh = init_device_mesh(device, (int(ranks),))
    torch.manual_seed(0)
    stock = nn.TransformerEncoder(stock_layer(device), 2, enable_nested_tensor=False)
    precisions = [torch.float32, torch.bfloat16][: 2 if device == "cuda" else 1]
    cases = itertools.product(("ddp", "by layer", "by child"), precisions, (False, True))
    with tileformer.strict() if device == "cuda" else same_operators_off_the_gpu(device):
        for case in cases:
            print(*case, flush=True)
            sharded = check(stock, *case, mesh)
    checkpoint.save(get_model_state_dict(sharded), checkpoint_id=Path(folder, "checkpoint"))
    if rank == "0":
        torch.save(stock.cpu().state_dict(), Path(folder, "expected.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
