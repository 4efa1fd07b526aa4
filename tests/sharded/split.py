"""One batch on all ranks, with its heads or its tokens shared out."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, parallel
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options

import tileformer
from support.accuracy import output_gradient
from support.huggingface import transformers
from tileformer import functional as TF
from tileformer._dispatch.controls import changed

from .data import shard
from .models import long_batch, reloaded, stock_model
from .ring import flash_attention_only
from .run import Rescaling, Run, first_of

_LLAMA = {
    parallel.ColwiseParallel: "self_attn.[qkv]_proj mlp.gate_proj mlp.up_proj",
    parallel.RowwiseParallel: "self_attn.o_proj mlp.down_proj",
}
_BERT = {
    parallel.ColwiseParallel: "attention.self.query attention.self.key attention.self.value "
    "intermediate.dense",
    parallel.RowwiseParallel: "attention.output.dense output.dense",
}
_CAUSAL = ("Llama", "Qwen3", "GPT2", "Block")


def _check_heads(run, model):
    run.train(model)
    is_split = [hasattr(p, "placements") for p in run.layers[0].parameters() if p.dim() == 2]
    run.compare(run.gradients(model))
    run.assert_paths("composed")
    run.assert_attention_is_ours()
    assert all(is_split)


def parallelize_module(scenario, mesh, _folder):
    run, styles = (
        Run(scenario, mesh, shares_batch=True),
        _BERT if scenario.model == "Bert" else _LLAMA,
    )
    with run.distributing(model := run.first_model()):
        for layer in run.layers:
            plan = {path: style() for style, paths in styles.items() for path in paths.split()}
            parallel.parallelize_module(layer, mesh, plan, src_data_rank=None)
        if scenario.has("embedding"):  # whose result has not arrived when the first layer gets it
            style = parallel.RowwiseParallel(input_layouts=Replicate())
            parallel.parallelize_module(model.model.embed_tokens, mesh, style, src_data_rank=None)
    _check_heads(run, model)


def tp_plan(scenario, mesh, folder):
    run = Run(scenario, mesh, shares_batch=True)
    plan = transformers.distributed.DistributedConfig(tp_size=mesh.size(), tp_plan="auto")
    options = {"dtype": run.dtype, "distributed_config": plan, "device_mesh": mesh}
    model = reloaded(run.first_model(), folder, **options)
    with run.distributing(model):
        pass
    _check_heads(run, model)


@contextlib.contextmanager
def _context_parallel(mesh, buffers, is_causal):
    with (
        mock.patch.object(_cp_options, "enable_load_balance", is_causal),
        changed("strict", False),
        flash_attention_only(mesh.device_type),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=[1] * len(buffers)),
    ):
        yield


def context(scenario, mesh, _folder):
    """Beside FSDP2, which averages the ranks' gradients."""
    bf16 = mesh.device_type == "cuda" or scenario.has("fp8")
    run = Run(scenario, mesh, shares_batch=True, make_batch=long_batch, bf16=bf16)
    model = run.first_model()
    if scenario.has("loaded"):
        model.set_attn_implementation("tileformer")
    with run.distributing(model):
        shard(model, run, mesh)
    if scenario.has("as_sdpa"):  # which Trainer insists on
        model.set_attn_implementation("sdpa")
    if scenario.has("hooked"):
        from accelerate.big_modeling import _attach_context_parallel_hooks

        _attach_context_parallel_hooks(model)
    optimizer = Rescaling(model.parameters(), run)
    with torch.no_grad():
        shape = first_of(run.stock(**run.batch(0, 0, torch.float32)[0])).shape
    for step in range(run.steps):
        inputs, real = run.batch(step, 0, run.dtype)
        if "input_ids" in inputs and scenario.model in _CAUSAL and not scenario.has("hooked"):
            # Or transformers would take a jump in the positions for another document.
            inputs["attention_mask"] = real.long()
        upstream = output_gradient(torch.empty(shape, device=run.device))
        places = torch.arange(shape[1], device=run.device).repeat(shape[0], 1)
        buffers = [*inputs.values(), upstream, places]
        optimizer.zero_grad()
        with run.watching(), _context_parallel(mesh, buffers, scenario.model in _CAUSAL):
            output = first_of(model(**inputs))
            (output * upstream * mesh.size()).sum().backward()
            run.output = torch.zeros(shape, dtype=torch.float64, device=run.device)
            run.output[:, places[0]] = output.detach().double()
        run.done += 1
        optimizer.step()
    dist.all_reduce(run.output)
    run.compare(run.gradients(model))
    run.assert_paths("composed")
    owners = ("mlp", "output", "linear1")
    run.assert_paths(
        "fused", [next(getattr(m, n) for n in owners if hasattr(m, n)) for m in run.layers]
    )


def refusals(_scenario, mesh, _folder):
    """What nothing would share out raises. `functional.attention` is otherwise PyTorch's."""
    device = mesh.device_type
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 64, 4, 16, device=device, dtype=dtype) for _ in range(3))
    expected = TF.attention(q, k, v, causal=True)
    x, positions = q.flatten(2).clone(), torch.arange(64, device=device).repeat(2, 1)
    block = tileformer.TransformerBlock(64, 4, 96, window=40, device=device, dtype=dtype)
    gemma = stock_model("Gemma2", device, sliding_window=100).to(dtype)
    gemma.set_attn_implementation("tileformer")
    with _context_parallel(mesh, [q, k, v, expected, x, positions], True):
        output, expected_here = TF.attention(q, k, v, causal=True), expected.clone()
        for feature, options in {
            "a window": {"window": (40, 0)},
            "soft-capped scores": {"softcap": 2.0},
            "sinks": {"sinks": torch.ones(4, device=device)},
        }.items():
            with pytest.raises(RuntimeError, match=f"cannot serve attention with {feature}"):
                TF.attention(q, k, v, causal=True, **options)
        with pytest.raises(ValueError, match="needs positions"):
            block(x)
        with pytest.raises(RuntimeError, match="cannot serve attention with a window"):
            block(x, positions=positions)
        with pytest.raises(RuntimeError, match="context_parallel cannot serve"):
            gemma(inputs_embeds=x, position_ids=positions)
    limit = 4 * torch.finfo(dtype).eps + 1e-5
    torch.testing.assert_close(output, expected_here, atol=limit, rtol=limit)
