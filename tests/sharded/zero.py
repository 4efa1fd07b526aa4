"""DeepSpeed's ZeRO, used directly."""

import functools
import importlib.util
import unittest

import pytest
import torch
from torch import nn

import tileformer

from .models import reloaded
from .run import Rescaling, Run


def import_deepspeed():
    if importlib.util.find_spec("deepspeed") is None:
        raise unittest.SkipTest("needs deepspeed")
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it would compile an all-reduce for the CPU
    if torch.distributed.get_backend() == "gloo":
        _keep_reduced_gradients()
    return deepspeed


@functools.cache
def _keep_reduced_gradients():
    """On gloo, DeepSpeed copies a GPU's tensors to the host and back, the input last.

    Stage 3's output is a view of its input, so any model's gradients would come back unreduced.
    """
    from deepspeed.comm.torch import TorchBackend

    own = TorchBackend.reduce_scatter_tensor

    def reduce_scatter_tensor(self, output_tensor, input_tensor, *arguments, **options):
        return own(self, output_tensor, input_tensor.clone(), *arguments, **options)

    TorchBackend.reduce_scatter_tensor = reduce_scatter_tensor


def stage_of(scenario):
    return next((stage for stage in (1, 2, 3) if scenario.has(f"stage{stage}")), None)


def config_for(run):
    zero = {"stage": stage_of(run.scenario), "reduce_bucket_size": 20_000}  # several buckets
    if zero["stage"] == 3:  # and no parameter stays gathered
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": run.dtype is torch.bfloat16},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }


def check(run, model):
    is_composed = stage_of(run.scenario) == 3 and not run.scenario.has("leaves")
    with import_deepspeed().zero.GatheredParameters(list(model.parameters())):
        gradients = run.gradients(model)
    run.compare(gradients)
    run.assert_paths("composed" if is_composed else "fused")
    if is_composed:
        run.assert_attention_is_ours()


def _loaded_in_parts(run, whole, folder):
    """While it has a config of stage 3, `from_pretrained` never builds a whole model."""
    from transformers.integrations import deepspeed

    _config = deepspeed.HfDeepSpeedConfig(config_for(run))
    try:
        model = reloaded(whole, folder, dtype=run.dtype)
    finally:
        deepspeed.unset_hf_deepspeed_config()
    assert all(parameter.numel() == 0 for parameter in model.parameters())
    return model


def zero(scenario, mesh, folder):
    deepspeed, run = import_deepspeed(), Run(scenario, mesh)
    model = run.first_model()
    if scenario.has("init"):
        model = _loaded_in_parts(run, model, folder)
    with run.distributing(model):
        if scenario.has("unaligned"):  # it is flattened first
            model.odd = nn.Parameter(torch.ones(3, device=run.device))
        if scenario.has("leaves"):
            deepspeed.utils.set_z3_leaf_modules(model, [type(run.layers[0]).__name__])
        optimizer = Rescaling(model.parameters(), run)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(run))
    with run.watching():
        for _ in range(run.steps):
            engine.backward(run.loss(engine))
            engine.step()
    if scenario.has("unaligned"):
        del model.odd
        assert all(p.data_ptr() % 16 for p in run.layers[0].parameters())
    check(run, model)
    if stage_of(scenario) == 3 and not scenario.has("leaves"):
        with pytest.warns(UserWarning, match="cannot honour fp8.*a child at a time"):
            tileformer.convert(model, fp8=True)
