"""The race on whole layers."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from .agreement import DisagreementError, distance, require_agreement, tolerance
from .contenders import GRAPHED, Step, build_step, weight_gemms
from .parallel import Row
from .timing import graphed, kernel_seconds, race
from .workloads import Inputs, Workload


def layer_job(workload: Workload, training: bool, names: Sequence[str]) -> Callable[[], list[Row]]:
    """Without dropout, contenders must match eager. With it, they must stray no further than it."""
    exact = dataclasses.replace(workload, dropout=0.0)
    real_part = Inputs(workload).real_part
    limit = tolerance(
        torch.float32 if workload.precision == "fp32" else torch.bfloat16,
        gated=training and workload.activation == "relu",
    )

    def results_of(step: Step) -> list[torch.Tensor]:
        output, *gradients = step()
        results = [real_part(output), *gradients]
        torch.cuda.empty_cache()  # other races are being built on the same GPU
        return results

    def check(name: str, step: Step, noise: float) -> Step:
        require_agreement(name, distance(results_of(step), reference), limit + 1.25 * noise)
        return step

    reference = results_of(build_step("eager", exact, training=training))
    noise = distance(results_of(build_step("eager", workload, training=training)), reference)
    if training and workload.dropout > 0:
        for name in {"tileformer", "expert"}.intersection(names):
            check(name, build_step(name, exact, training=training, compiled=False), 0.0)
    built = {name: build_step(name, workload, training=training) for name in names}
    notes = []
    for name, step in built.items():
        try:
            check(name, step, noise)
        except DisagreementError as error:
            # That peer is PyTorch's own module, so the fault is the compiler's. It is raced as it
            # is, since options that mend it could also slow it.
            if name != "compile":
                raise
            notes.append(str(error))

    def measure() -> list[Row]:
        steps: dict[str, Callable[[], object]] = {
            name: check(name, graphed(step), noise) if name in GRAPHED else step
            for name, step in built.items()
        }
        steps["GEMMs"] = graphed(weight_gemms(workload, training=training))

        def ms_a_layer(seconds: dict[str, float]) -> dict[str, float]:
            return {name: time * 1e3 / workload.layers for name, time in seconds.items()}

        row = {
            "workload": workload.name,
            "mode": "training" if training else "inference",
            "ms_per_layer": ms_a_layer(race(steps)),
            "kernel_ms_per_layer": ms_a_layer(kernel_seconds(steps["tileformer"])),
            "notes": notes,
        }
        return [row]

    return measure
