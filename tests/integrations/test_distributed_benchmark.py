"""The race on one rank, and its profile of when FSDP2 gets each layer's gradients."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import timing
from benchmarks.models import contenders
from benchmarks.models.cases import CASES
from benchmarks.models.stock import make_batches
from benchmarks.reports.sharded import one_rank
from benchmarks.sharded import race
from benchmarks.sharded.contenders import FSDP, distributed
from benchmarks.sharded.handover import ideal_order, order_of
from support.huggingface import fusing

ON_THE_GPU_IF_ANY = [pytest.mark.gpu] if torch.cuda.is_available() else []
pytestmark = ON_THE_GPU_IF_ANY
DEVICE = "cuda" if ON_THE_GPU_IF_ANY else "cpu"


@pytest.fixture(autouse=True)
def _one_rank(monkeypatch):
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    with fusing(DEVICE):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()


def test_each_layers_gradients_are_handed_over_as_its_backward_ends():
    case = CASES["qwen3-0.6b"].tiny()
    case = dataclasses.replace(case, config=case.config | {"num_hidden_layers": 3})
    contender = distributed("tileformer", FSDP, case, make_batches(case))
    for _ in range(5):  # by now it replays graphs
        contender.step()
    stand_in = {} if DEVICE == "cuda" else {"node": "SiluBackward"}  # of which a layer has one
    assert order_of(contender.step, **stand_in) == ideal_order(3)
    assert ideal_order(2) == ["backward", "reduce 1", "backward", "reduce 0"]


def test_the_race_runs_every_setup_and_reports_the_lead(monkeypatch):
    monkeypatch.setattr(
        race, "race", lambda steps: {n: timing.seconds_each(s, 1) for n, s in steps.items()}
    )
    (row,) = race.sharded_job(CASES["llama-8b"].tiny(), ["eager"])()
    assert [list(times) for times in row["ms"].values()] == [["tileformer", "eager"]] * 3
    assert (row["fused"], row["notes"]) == (2, [])
    row["ms"] = {
        "alone": {"tileformer": 2, "eager": 4, "liger": 3},
        FSDP: {"tileformer": 3, "liger": 4},
    }
    tables = one_rank([row])
    assert all(figure in tables for figure in ("1.50x", "1.33x", "88.9%"))


def test_a_peer_that_fails_to_import_is_left_out_with_a_note(monkeypatch):
    monkeypatch.setattr(race, "race", lambda steps: dict.fromkeys(steps, 1.0))
    monkeypatch.setattr(contenders, "_liger_patcher", mock.Mock(side_effect=OSError))
    (row,) = race.sharded_job(CASES["llama-8b"].tiny(), ["liger"])()
    assert [list(times) for times in row["ms"].values()] == [["tileformer"]] * 3
    assert row["notes"] == [
        f"liger, {setup}, is left out: it raised OSError" for setup in ("alone", FSDP)
    ]
