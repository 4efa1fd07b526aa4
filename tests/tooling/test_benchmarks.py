"""The benchmarks, as far as they run without a GPU."""

import dataclasses
import functools
import importlib.machinery
import itertools
import json
import os
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

import tileformer
from benchmarks import agreement, command, contenders, host, parallel, report, timing, workloads
from benchmarks.decode.filling import filling_race
from benchmarks.generation import __main__ as generation
from benchmarks.generation.watching import time_tokens
from benchmarks.models import race, stock
from benchmarks.models.cases import CASES
from benchmarks.models.contenders import Contender
from benchmarks.models.report import write_report
from support.stand_in import reference_for_kernels


@pytest.fixture
def short_races(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)


@pytest.fixture
def jobs_in_this_process(monkeypatch):
    """New processes would each import PyTorch."""

    def run_here(jobs, _at_once):
        for name, job in jobs.items():
            outcome = parallel.Future()
            outcome.set_result(job()())
            yield name, outcome

    monkeypatch.setattr(command, "run_jobs", run_here)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # which a command sets up for them


def require_libraries(case):
    if case.family != "nn.Transformer":
        pytest.importorskip("timm" if case.family == "timm" else "transformers")
    if case.lora:
        pytest.importorskip("peft")


def test_the_workloads_load():
    loaded = workloads.load_workloads(Path(workloads.__file__).with_name("workloads.json"))
    assert loaded["bert-large"].dtype is torch.bfloat16
    assert loaded["causal-long"].causal


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_one_wrong_tensor_stops_a_race(wrong):
    reference = [torch.randn(1000), torch.randn(3)]
    found = agreement.distance([reference[0], wrong * reference[1]], reference)
    with pytest.raises(RuntimeError, match="expert disagrees"):
        agreement.require_agreement("expert", found, agreement.tolerance(torch.bfloat16))


def test_the_report_gives_ratios_and_three_files(tmp_path):
    times = {"tileformer": 2.0, "save_memory": 2.1, "compile": 3.0, "GEMMs": 1.0}
    times |= {"unskipped": 3.4}
    peaks = {"tileformer": 80, "save_memory": 55, "eager": 100}
    row = {"workload": "tiny", "mode": "training", "ms_per_layer": times, "peak_MiB": peaks}
    results = {
        "gpu": "a GPU",
        "torch": "2.11",
        "layers": [{**row, "notes": ["a remark"]}],
        "kernels": [
            {"kernel": "softmax", "TB_per_s": {"tileformer": 2.7, "PyTorch": 1.0, "copy": 3.0}},
            {"attention": "1, 2, 3, 4", "us": {"tileformer": 10, "cuDNN": 40, "other": 20}},
            {"errors": "linear", "relative": {"tileformer": 1.2e-7, "stock": 4e-7}},
            {"compiled": "tiny, training", "ms_per_layer": {"plain": 2.0, "compiled": 1.9}},
            {"scaling": "8 x 5", "figures": {"MiB": 10}},
            {"scaling": "80 x 5", "figures": {"MiB": 97}},
        ],
    }
    tables = report.write_report(results, tmp_path)
    for figure in (
        "1.2e-07",
        "1.50x",
        "90%",
        "2.00x",
        "(0.55)",
        "+5.0%",
        "1.70x",
        "(9.7x)",
        "1.900 (0.95)",
        ": a remark",
    ):
        assert figure in tables
    assert json.loads((tmp_path / "benchmark.json").read_text()) == results
    assert (tmp_path / "benchmark.png").stat().st_size > 0


def test_the_report_needs_no_peer_and_gives_the_time_over_the_floor(tmp_path):
    times = {"tileformer": 0.6, "in a graph": 0.3, "idle": 0.4, "GEMMs": 0.1}
    row = {"workload": "tiny", "mode": "training", "ms_per_layer": times, "peak_MiB": {}}
    results = {"gpu": "a GPU", "torch": "2.11", "layers": [{**row, "notes": []}], "kernels": []}
    assert "| 1.50 " in report.write_report(results, tmp_path)


@pytest.mark.parametrize("name", ["tileformer", "eager", "expert"])
def test_a_training_step_starts_from_no_gradients(name):
    workload = dataclasses.replace(host.TINY, dropout=0.0)
    expected = contenders.build_step("eager", workload, training=True)()
    step = contenders.build_step(name, workload, training=True, compiled=False)
    step()
    assert agreement.distance(step(), expected) < agreement.tolerance(torch.bfloat16)


def test_idle_gives_a_tensor_for_every_result():
    idle, eager = (contenders.build_step(n, host.TINY, training=True)() for n in ("idle", "eager"))
    assert [(t.shape, t.dtype) for t in idle] == [(t.shape, t.dtype) for t in eager]


@pytest.mark.parametrize("name", CASES)
def test_every_model_races(name, short_races):
    require_libraries(CASES[name])
    (row,) = race.model_job(CASES[name].tiny(), ["eager"])()
    assert list(row["ms"]) == ["tileformer", "eager"]
    assert ("gradients" in row["errors"]["tileformer"]) != CASES[name].infer
    assert row["layers"] >= 2


def test_the_report_says_which_layers_were_fused(short_races, monkeypatch, tmp_path):
    case = CASES["translation"].tiny()

    def convert(model, real=tileformer.convert, **_):
        real(model).encoder.layers[1].linear1.register_forward_hook(lambda *_: None)

    monkeypatch.setattr(tileformer, "convert", convert)
    with reference_for_kernels():
        case = dataclasses.replace(case, config=case.config | {"dropout": 0.0}, precision="fp32")
        (row,) = race.model_job(case, ["eager"])()
    row["peak_MiB"] = {"tileformer": 3.0, "eager": 4.0}
    tables = write_report({"gpu": "", "torch": ""}, [row], tmp_path)
    assert "5 of 6" in tables and "because linear1 has a hook" in tables and "| 0.75" in tables


def test_a_wrong_model_is_not_timed(monkeypatch):
    monkeypatch.setattr(tileformer, "convert", lambda m, **_: m.decoder.norm.weight.data.mul_(1.1))
    with pytest.raises(agreement.DisagreementError, match="tileformer"):
        race.model_job(CASES["translation"].tiny(), [])


def test_a_failing_peer_is_left_out_with_a_note(monkeypatch, short_races):
    monkeypatch.setattr(torch, "compile", None)
    (row,) = race.model_job(CASES["translation"].tiny(), ["compiled-layers", "eager"])()
    assert list(row["ms"]) == ["tileformer", "eager"]
    assert any("compiled-layers is left out" in note for note in row["notes"])


@pytest.mark.parametrize("peer", ["compiled-graph", "compiled-layers"])
@pytest.mark.parametrize("name", ["translation", "gpt2", "timm-vit", "bert-lora"])
def test_a_compiled_peer_reaches_the_compiler(name, peer, monkeypatch):
    case, graphs = CASES[name].tiny(), []
    require_libraries(case)

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    Contender(peer, case, stock.make_batches(case)).step()
    assert graphs


def test_ligers_patches_reach_no_other_contender(monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    rotate, calls = llama.apply_rotary_pos_emb, []

    def patch(**_):
        llama.apply_rotary_pos_emb = lambda *a, **k: calls.append(a) or rotate(*a, **k)

    package = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("liger_kernel", None))
    patchers = types.SimpleNamespace(apply_liger_kernel_to_llama=patch)
    monkeypatch.setitem(sys.modules, "liger_kernel", package)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.monkey_patch", patchers)
    case = CASES["smollm-135m"].tiny()
    liger, eager = (Contender(name, case, stock.make_batches(case)) for name in ("liger", "eager"))
    for contender in (eager, liger, eager):
        contender.step()
    assert len(calls) == case.config["num_hidden_layers"]
    # Its norm's backward writes over the gradient that it is given.
    output = liger.passes(stock.make_batches(case)[0])
    liger._gradient_for(output).zero_()
    assert eager._gradient_for(output).any()
    assert torch.equal(liger._gradient_for(output), eager._gradient_for(output))


def test_fine_tuning_draws_new_lengths_and_pads_to_the_longest():
    pytest.importorskip("transformers")
    masks = [batch["attention_mask"] for batch in stock.make_batches(CASES["bert-fine-tune"])[:20]]
    assert all(mask.sum(1).max() == mask.shape[1] and mask.sum(1).min() >= 20 for mask in masks)
    assert len({int(mask.sum()) for mask in masks}) > 15
    assert len({mask.shape for mask in masks}) > 1


def test_sizes_both_change_and_repeat():
    sizes = list(itertools.islice(host.changing_sizes(host.STACK), 1000))
    assert 200 < len(set(sizes)) < 800


def test_a_job_that_dies_loses_no_other():
    jobs = {"dies": functools.partial(os._exit, 1), "lives": functools.partial(type, [])}
    outcomes = dict(parallel.run_jobs(jobs, 2))
    assert outcomes["dies"].exception() is not None
    assert outcomes["lives"].result() == []


def test_the_models_command(tmp_path):
    flags = "--tiny", "--models", "translation", "--peers", "eager", "--output", tmp_path
    root = Path(command.__file__).parents[1]
    subprocess.run([sys.executable, "-m", "benchmarks.models", *flags], cwd=root, check=True)
    (row,) = json.loads((tmp_path / "models.json").read_text())["models"]
    assert (
        f"{row['ms']['eager'] / row['ms']['tileformer']:.2f}x"
        in (tmp_path / "models.md").read_text()
    )


def test_the_host_command(tmp_path, monkeypatch, jobs_in_this_process):
    monkeypatch.setattr(sys, "argv", ["host", "--tiny", "--steps", "20", "--output", str(tmp_path)])
    host.main()
    rows = json.loads((tmp_path / "host.json").read_text())["rows"]
    assert [row["ms"]["first call"] > 0 for row in rows if "calls" in row] == [True] * 4
    assert [row["steps"] for row in rows if "steps" in row] == [0, 5, 10, 15, 20]


def test_the_generation_command(tmp_path, monkeypatch, jobs_in_this_process, short_races):
    pytest.importorskip("transformers")
    names = ["stock", "converted", "16-bit", "4-bit"]  # on a GPU, "static" would compile
    flags = ["--tiny", "--output", str(tmp_path), "--contenders", *names]
    monkeypatch.setattr(sys, "argv", ["generation", *flags])
    generation.main()
    *cases, llama, qwen, qwen_int4 = json.loads((tmp_path / "generation.json").read_text())["rows"]
    assert [sorted(row["contenders"]) for row in cases] == [sorted(names)] * 4
    stock, ours = (cases[0]["contenders"][name] for name in ("stock", "4-bit"))
    # Keys and values of 2 layers and 3 sequences: all but the last of 37 tokens, at 64 bytes each.
    assert stock["cache_MiB"] * 2**20 == 2 * 2 * 3 * 36 * 64
    assert 0 < ours["cache_MiB"] < cases[0]["contenders"]["16-bit"]["cache_MiB"]
    tables = (tmp_path / "generation.md").read_text()
    assert f"{stock['median_ms'] / ours['median_ms']:.2f}x" in tables
    assert f"{llama['us']:.1f}" in tables and qwen_int4["MB_read"] < qwen["MB_read"]


def test_a_cache_that_forgets_is_not_timed(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.DynamicCache, "update", lambda _, k, v, *a, **kw: (k, v))
    with pytest.raises(agreement.DisagreementError, match="stock on llama"):
        generation.generation_job(generation.CASES["llama-1b-chat"].tiny(), ["stock"])


def test_the_clock_tells_the_prompt_from_the_steps(monkeypatch):
    now = [0]

    class Model:
        def prepare_inputs_for_generation(self):
            pass

        def generate(self):
            now[0] += 100
            for seconds in (20, 1, 2, 3):
                self.prepare_inputs_for_generation()
                now[0] += seconds

    model = Model()
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert time_tokens(model, model.generate) == (120, [1, 2])
    assert not vars(model)


def test_filling_a_cache_races(short_races):
    shares = filling_race(64, elements=2**18)["share_of_copy"]
    assert len(shares) == 4 and min(shares.values()) > 0
