"""FSDP2, DDP and `torch.distributed.checkpoint`, used directly."""

import copy

import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

import tileformer
from support.accuracy import assert_identical

from .models import layers_of
from .run import Run


def shard(model, run, mesh):
    has, layers = run.scenario.has, layers_of(model)
    options = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(run.dtype, torch.float32),
        "reshard_after_forward": not has("kept"),
        "offload_policy": CPUOffloadPolicy(False) if has("offloaded") else OffloadPolicy(),
    }
    if has("wrapped"):
        apply_activation_checkpointing(model, check_fn=layers.__contains__)
        layers = [m for m in model.modules() if any(child in layers for child in m.children())]
    for layer in [] if has("root_only") else layers:
        for child in layer.children() if has("by_child") else ():
            fully_shard(child, **options)
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def fsdp2(scenario, mesh, _folder):
    run = Run(scenario, mesh)
    with run.distributing(model := run.first_model()):
        shard(model, run, mesh)
    run.train(model)
    run.compare(run.gradients(model))
    run.assert_paths("composed" if scenario.has("by_child") else "fused")
    if scenario.has("by_child"):
        run.assert_attention_is_ours()


def reverted_after_fsdp2(scenario, mesh, _folder):
    run = Run(scenario, mesh)
    with run.distributing(model := run.first_model()):
        shard(model, run, mesh)
    tileformer.revert(model)
    run.train(model)
    run.compare(run.gradients(model))
    assert not run.choices
    twin = shard(run.first_model(), run, mesh)
    for ours, stock in zip(model.modules(), twin.modules(), strict=True):
        assert type(ours).__name__ == type(stock).__name__
        assert type(ours).__mro__[1:] == type(stock).__mro__[1:]
    assert all(isinstance(layer, FSDPModule) for layer in run.layers)


def ddp(scenario, mesh, _folder):
    run = Run(scenario, mesh)
    run.autocast = scenario.has("bf16")
    with run.distributing(model := run.first_model()):
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    run.train(wrapped)
    run.compare(run.gradients(model))
    run.assert_paths("fused")


def checkpoints(scenario, mesh, folder):
    """Weights and AdamW's state, from a converted model into a stock one, and the reverse."""
    run = Run(scenario, mesh)

    def trained(is_converted, steps):
        model = shard(copy.deepcopy(run.stock), run, mesh)
        optimizer = torch.optim.AdamW((run.convert(model) if is_converted else model).parameters())
        for _ in range(steps):
            run.loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    def state_of(pair):
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    def shards(state):
        moments = state["optimizer"]["state"].items()
        named = state["model"] | {f"{n} {k}": x for n, own in moments for k, x in own.items()}
        return {name: getattr(x, "_local_tensor", x) for name, x in named.items()}

    for saves_converted in (True, False):
        path = folder / str(saves_converted)
        saved, loader = state_of(trained(saves_converted, 2)), trained(not saves_converted, 1)
        checkpoint.save(saved, checkpoint_id=path)
        checkpoint.load(state := state_of(loader), checkpoint_id=path)
        set_state_dict(
            *loader, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        alone = copy.deepcopy(run.stock)
        alone = alone if saves_converted else run.convert(alone)
        checkpoint.load({"model": alone.state_dict()}, checkpoint_id=path, no_dist=True)
        with torch.no_grad():
            run.loss(loader[0])
            output, run.done = run.output, run.done - 1
            run.loss(alone)
        assert_identical(shards(state_of(loader)), shards(saved))
        torch.testing.assert_close(output, run.output, atol=1e-4, rtol=1e-4)
