"""DDP, FSDP2 and ZeRO through accelerate and transformers' `Trainer`."""

import contextlib
import os
from unittest import mock

import accelerate
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState

from . import zero
from .run import Rescaling, Run


@contextlib.contextmanager
def _fresh_state(scenario, mesh):
    """accelerate shards only on a GPU. Told that the CPU is one, it runs the same code on it."""
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.integrations.deepspeed.unset_hf_deepspeed_config)
        stack.callback(GradientState._reset_state)
        stack.callback(AcceleratorState._reset_state, True)
        if zero.stage_of(scenario):
            zero.import_deepspeed()
        if mesh.device_type == "cpu" and not scenario.has("ddp"):
            os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
            check = "transformers.training_args.is_torch_bf16_gpu_available"
            stack.enter_context(mock.patch(check, return_value=True))
            found = "gloo", accelerate.DistributedType.MULTI_GPU
            stack.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=found)
            )
        yield


def _run_for(scenario, mesh):
    run = Run(scenario, mesh)
    run.autocast = scenario.has("bf16") and scenario.has("ddp")
    return run


def _check(run, model):
    if zero.stage_of(run.scenario):
        zero.check(run, model)
    else:
        run.compare(run.gradients(model))
        run.assert_paths("fused")


def accelerator(scenario, mesh, _folder):
    run, plugins = _run_for(scenario, mesh), {}
    with _fresh_state(scenario, mesh):
        if scenario.has("fsdp2"):
            plugins["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2,
                auto_wrap_policy="transformer_based_wrap",
                reshard_after_forward=True,
                activation_checkpointing=scenario.has("wrapped"),
            )
        elif zero.stage_of(scenario):
            config = zero.config_for(run)
            plugins["deepspeed_plugin"] = accelerate.DeepSpeedPlugin(config, zero3_init_flag=False)
        own = accelerate.Accelerator(
            mixed_precision="bf16" if scenario.has("bf16") else "no",
            cpu=run.device == "cpu" and scenario.has("ddp"),
            **plugins,
        )
        with run.distributing(model := run.first_model()):
            prepared, optimizer = own.prepare(model, Rescaling(model.parameters(), run))
        with run.watching():
            for _ in range(run.steps):
                optimizer.zero_grad()
                own.backward(run.loss(prepared))
                optimizer.step()
        _check(run, model)


def trainer(scenario, mesh, folder):
    run, options = _run_for(scenario, mesh), {}

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, *_, **__):
            return run.loss(model)

        def create_optimizer(self, *_, **__):
            self.optimizer = Rescaling(self.model.parameters(), run)
            return self.optimizer

    with _fresh_state(scenario, mesh):
        if scenario.has("fsdp2"):
            options = {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True}}
        elif zero.stage_of(scenario):
            options = {"deepspeed": zero.config_for(run)}
        arguments = transformers.TrainingArguments(
            str(folder),
            per_device_train_batch_size=1,
            max_steps=run.steps,
            max_grad_norm=0.0,
            bf16=scenario.has("bf16"),
            use_cpu=run.device == "cpu" and scenario.has("ddp"),
            ddp_find_unused_parameters=False,
            dataloader_pin_memory=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        with run.distributing(model := run.first_model()):
            rows = [{"input_ids": torch.zeros(1, dtype=torch.long)}] * (run.steps * mesh.size())
            own = Trainer(model, arguments, train_dataset=rows)
        with run.watching():
            own.train()
        assert own.accelerator.num_processes == mesh.size()
        assert own.is_fsdp_enabled == scenario.has("fsdp2")
        _check(run, model)
