"""The race on one model: every contender in every setup, in the same rounds."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..agreement import pooled_distance, require_agreement
from ..models.cases import Case
from ..models.contenders import Contender, applies
from ..models.race import LIMITS, results_of
from ..models.stock import make_batches
from ..notes import noting_failure, noting_our_warnings
from ..reports.sharded import ALONE, FSDP, TENSOR_PARALLEL
from ..results import Row
from ..timing import race
from .contenders import distributed
from .handover import ideal_order, order_of

MODELS = ("qwen3-0.6b", "llama-8b")
PEERS = ("eager", "compiled-layers", "liger")  # FSDP2's hooks would break a whole model's graph
OURS = "tileformer"


def sharded_job(case: Case, peers: Sequence[str]) -> Callable[[], list[Row]]:
    """An optional peer that fails is left out with a note. If tileformer fails, the job does."""
    batches = make_batches(case)
    reference = results_of(Contender("eager", case, batches), batches[0], dropout=False)
    built: dict[tuple[str, str], Contender] = {}
    notes: list[str] = []

    def add(name: str, setup: str) -> None:
        contender = distributed(name, setup, case, batches)
        for part, found in results_of(contender, batches[0], dropout=False).items():
            error = pooled_distance([*map(_whole, found)], reference[part])
            require_agreement(f"{name}, {setup} ({part})", error, LIMITS[part])
        built[setup, name] = contender

    with noting_our_warnings(notes):
        for setup in (ALONE, FSDP, TENSOR_PARALLEL):
            add(OURS, setup)
    for peer in peers:
        for setup in (ALONE, FSDP, TENSOR_PARALLEL)[: 3 if peer == "eager" else 2]:
            with noting_failure(f"{peer}, {setup},", notes):
                if not applies(peer, case, notes):  # which imports the peer
                    break
                add(peer, setup)

    def measure() -> list[Row]:
        seconds = race({" ".join(key): contender.step for key, contender in built.items()})
        times: dict[str, dict[str, float]] = {}
        for setup, name in built:
            times.setdefault(setup, {})[name] = 1e3 * seconds[f"{setup} {name}"]
        sharded = built[FSDP, OURS]
        order = order_of(sharded.step)  # only now, since a profiler slows what follows it
        reasons = sharded.why_not_fused(batches[0])
        row = {
            "case": dataclasses.asdict(case),
            "ms": times,
            "layers": len(reasons),
            "fused": reasons.count(None),
            "order": order,
            "hands_over": order == ideal_order(len(reasons)),
            "notes": notes,
        }
        return [row]

    return measure


def _whole(x: Tensor) -> Tensor:
    return x.to_local() if isinstance(x, DTensor) else x
