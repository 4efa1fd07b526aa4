"""The race on one whole model."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from ..agreement import pooled_distance, require_agreement, tolerance
from ..device import ON_GPU
from ..notes import noting_failure, noting_our_warnings
from ..results import IN_A_GRAPH, Row
from ..timing import ROUND_SECONDS, graphed, peak_bytes, race
from .cases import Case
from .contenders import COMPILED, GRAPHED, Contender, applies
from .stock import Batch, make_batches

FINE_TUNING_ROUND_SECONDS = 0.15  # a round must average over several batches' lengths
# Gradients pass through the model twice, and in some through ReLU's gate.
LIMITS = {"output": tolerance(torch.bfloat16), "gradients": tolerance(torch.bfloat16, gated=True)}

Results = dict[str, list[Tensor]]


def model_job(case: Case, peers: Sequence[str]) -> Callable[[], list[Row]]:
    """An optional peer that fails is left out with a note. If tileformer fails, the job does."""
    batches = make_batches(case)
    notes: list[str] = []
    errors: dict[str, dict[str, float]] = {}
    eager = Contender("eager", case, batches)
    reference = results_of(eager, batches[0], dropout=False)

    def errors_of(contender: Contender, *, dropout: bool) -> dict[str, float]:
        found = results_of(contender, batches[0], dropout=dropout)
        return {part: pooled_distance(found[part], reference[part]) for part in reference}

    noise = max(errors_of(eager, dropout=True).values())

    def checked(name: str) -> Contender:
        contender = Contender(name, case, batches)
        if name not in COMPILED:  # those would compile a second time
            errors[name] = errors_of(contender, dropout=False)
            for part, error in errors[name].items():
                require_agreement(f"{name} ({part})", error, LIMITS[part])
        # One draw of dropout is too rough a measure to stop a race.
        found = max(errors_of(contender, dropout=True).values())
        if not found <= LIMITS["gradients"] + 1.25 * noise:
            notes.append(f"{name} strays from eager by {found:.3g}, and dropout by {noise:.3g}")
        return contender

    with noting_our_warnings(notes):
        built = {"tileformer": checked("tileformer")}
        if case.everyday or case.infer:
            built[IN_A_GRAPH] = checked(IN_A_GRAPH)
        reasons = built["tileformer"].why_not_fused(batches[0])
    notes += [f"a layer is not fused, because {why}" for why in dict.fromkeys(reasons) if why]
    for peer in peers:
        with noting_failure(peer, notes):
            if applies(peer, case, notes):
                built[peer] = eager if peer == "eager" else checked(peer)
    warm_up(case, built.values(), batches)

    def measure() -> list[Row]:
        steps: dict[str, Callable[[], object]] = {name: c.step for name, c in built.items()}
        peaks = {name: peak_bytes(step) / 2**20 for name, step in steps.items()} if ON_GPU else {}
        for name in (name for name in GRAPHED if name in built):
            gc.collect()  # an autograd graph left from another stream would break the capture
            with noting_failure(name, notes) if name in peers else contextlib.nullcontext():
                steps[name] = graphed(steps.pop(name))
        seconds = race(steps, round_seconds(case))
        row = {
            "case": dataclasses.asdict(case),
            "ms": {name: 1e3 * time for name, time in seconds.items()},
            "peak_MiB": peaks,
            "layers": len(reasons),
            "fused": reasons.count(None),
            "errors": errors,
            "notes": notes,
        }
        return [row]

    return measure


def round_seconds(case: Case) -> float:
    return FINE_TUNING_ROUND_SECONDS if case.fine_tune else ROUND_SECONDS


def warm_up(case: Case, contenders: Collection[Contender], batches: Sequence[Batch]) -> None:
    if case.fine_tune:  # cuDNN plans each new length once
        for batch in {batch["input_ids"].shape: batch for batch in batches}.values():
            for contender in contenders:
                contender.passes(batch)
                contender.model.zero_grad()


def results_of(contender: Contender, batch: Batch, *, dropout: bool) -> Results:
    training = not contender.case.infer
    contender.model.train(training and dropout)
    results = {"output": [contender.passes(batch)]}
    if training:
        results["gradients"] = [
            torch.zeros_like(p) if p.grad is None else p.grad for p in contender.trained
        ]
    contender.model.train(training).zero_grad()
    torch.cuda.empty_cache()  # other races are being built on the same GPU
    return results
