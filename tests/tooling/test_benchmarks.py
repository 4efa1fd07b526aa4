"""The benchmarks, as far as they run without a GPU."""

import argparse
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
from benchmarks import __main__ as layers_command
from benchmarks import agreement, command, contenders, host, parallel, timing, workloads
from benchmarks.decode.filling import filling_race
from benchmarks.generation import __main__ as generation
from benchmarks.generation.watching import time_tokens
from benchmarks.layers import layer_job
from benchmarks.models import race, stock
from benchmarks.models.cases import CASES
from benchmarks.models.contenders import Contender
from benchmarks.reports import decode, layers, models
from benchmarks.reports.report import Report
from benchmarks.results import Results
from support.stand_in import reference_for_kernels


@pytest.fixture
def short_races(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr("benchmarks.generation.race.ROUNDS", 1)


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


def test_the_command_line_is_recorded_without_this_machines_paths(tmp_path, monkeypatch):
    text = tmp_path / "my text"
    text.touch()
    parser = argparse.ArgumentParser(prog="python -m it")
    for name in ("text", "--model", "--other", "--steps"):
        parser.add_argument(name)
    parser.add_argument("--tiny", action="store_true")
    words = [
        "--jobs=3",
        text,
        f"--model={tmp_path}/",
        "--out",
        tmp_path,
        "--other",
        "a/b",
        "--tiny",
    ]
    monkeypatch.setattr(sys, "argv", ["it", *map(str, words)])
    recorded = command.parse_with_common_flags(parser).command
    assert recorded == f"python -m it 'my text' --model={tmp_path.name} --other a/b --tiny"


def test_neither_a_failed_race_nor_a_fault_in_a_table_loses_a_measurement(tmp_path):
    measures = {"first": lambda: {"ms": 1 / 3}, "bad": lambda: 1 / 0, "last": lambda: {"ms": 2.0}}
    arguments = argparse.Namespace(output=tmp_path, command="it")
    with pytest.raises(KeyError):
        command.measure_and_report(measures, arguments, Report("it", [lambda rows: rows[0]["us"]]))
    results = Results.read(tmp_path / "it.json")
    assert (results.rows, results.unfinished) == ([{"ms": 0.33333}, {"ms": 2.0}], ["bad"])
    with pytest.raises(SystemExit, match="failed: bad"):
        command.measure_and_report(measures, arguments, Report("it", []))


@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        ([], ["attention", "rows", "errors", "scaling"]),
        (["--sweep"], ["attention"]),
        (["--kernels", "attention", "errors"], ["attention", "errors"]),
        (["--no-kernels"], []),
        (["--compiled"], []),
    ],
)
def test_the_flags_choose_the_races(flags, kernels, monkeypatch):
    monkeypatch.setattr(command, "ON_GPU", True)
    monkeypatch.setattr(sys, "argv", ["it", "--workloads", "tiny-fp32", *flags])
    jobs = layers_command.chosen_jobs(layers_command.parse_arguments())
    assert [*jobs] == ["tiny-fp32, training", "tiny-fp32, inference", *kernels]


def test_the_layers_race_and_need_no_peer(short_races):
    (row,) = layer_job(workloads.MAIN["bert-padded"].tiny(), False, [])()
    ms = row["ms_per_layer"]
    tables = layers.REPORT.text(Results(None, {"PyTorch": "2.11"}, "it", [], [row]))
    assert f"{ms['unskipped'] / ms['tileformer']:.2f}x" in tables
    assert "Width 32, feed-forward 64, 2 heads, batch 2, 8 to 16 tokens" in tables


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
    is_full_size = CASES[name].everyday or CASES[name].infer
    assert set(row["ms"]) == {"tileformer", "eager", *["in a graph"] * is_full_size}
    assert set(row["errors"]) == set(row["ms"]) - {"eager"}
    assert ("gradients" in row["errors"]["tileformer"]) != CASES[name].infer
    assert row["layers"] >= 2


def test_the_report_says_which_layers_were_fused(short_races, monkeypatch):
    case = CASES["translation"].tiny()

    def convert(model, real=tileformer.convert, **_):
        real(model).encoder.layers[1].linear1.register_forward_hook(lambda *_: None)

    monkeypatch.setattr(tileformer, "convert", convert)
    with reference_for_kernels():
        case = dataclasses.replace(case, config=case.config | {"dropout": 0.0}, precision="fp32")
        (row,) = race.model_job(case, ["eager"])()
    row["peak_MiB"] = {"tileformer": 3.0, "eager": 4.0}
    tables = models.whole_models([row])
    assert "5 of 6" in tables and "because linear1 has a hook" in tables and "| 75%" in tables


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


@pytest.mark.parametrize("peer", ["compiled-graph", "compiled-layers"])
def test_a_compiled_peer_fine_tunes_at_one_length(peer, monkeypatch):
    pytest.importorskip("transformers")
    case, lengths = CASES["bert-fine-tune"].tiny(), []

    def compile_(module, **_):
        module.register_forward_pre_hook(
            lambda _, args: lengths.append(
                (args[0]["input_ids"] if peer == "compiled-graph" else args[0]).size(1)
            )
        )
        return module

    monkeypatch.setattr(torch, "compile", compile_)
    batches = stock.make_batches(case)
    short = next(batch for batch in batches if batch["input_ids"].size(1) < case.seq)
    found, expected = (
        race.results_of(Contender(name, case, batches), short, dropout=False)
        for name in (peer, "eager")
    )
    assert set(lengths) == {case.seq}
    assert agreement.pooled_distance(found["gradients"], expected["gradients"]) < 0.03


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
    arguments = [sys.executable, "-m", "benchmarks.models", *flags]
    printed = subprocess.check_output(arguments, cwd=root, text=True)
    results = Results.read(tmp_path / "models.json")
    assert (
        results.command == "python -m benchmarks.models --tiny --models translation --peers eager"
    )
    assert results.versions["PyTorch"] == torch.__version__
    (row,) = results.rows
    assert f"{row['ms']['eager'] / row['ms']['tileformer']:.2f}x" in printed
    assert {path.name for path in tmp_path.iterdir()} == {"models.json", "models.png"}


def test_the_host_command(tmp_path, monkeypatch, jobs_in_this_process, capsys):
    monkeypatch.setattr(sys, "argv", ["host", "--tiny", "--steps", "20", "--output", str(tmp_path)])
    host.main()
    rows = json.loads((tmp_path / "host.json").read_text())["rows"]
    assert [row["ms"]["first call"] > 0 for row in rows if "calls" in row] == [True] * 4
    assert [row["steps"] for row in rows if "steps" in row] == [0, 5, 10, 15, 20]
    assert f"| {rows[0]['ms']['first call']:.1f} " in capsys.readouterr().out


def test_the_generation_command(tmp_path, monkeypatch, jobs_in_this_process, short_races, capsys):
    pytest.importorskip("transformers")
    names = ["stock", "converted", "16-bit", "4-bit"]  # on a GPU, "static" would compile
    flags = ["--tiny", "--output", str(tmp_path), "--contenders", *names]
    monkeypatch.setattr(sys, "argv", ["generation", *flags])
    generation.main()
    *cases, llama, qwen, qwen_int4 = json.loads((tmp_path / "generation.json").read_text())["rows"]
    assert [sorted(row["contenders"]) for row in cases] == [sorted(names)] * 4
    stock, ours = (cases[0]["contenders"][name] for name in ("stock", "4-bit"))
    # Keys and values of 2 layers and 3 sequences: all but the last of 37 tokens, at 64 bytes each.
    assert stock["cache_MiB"] * 2**20 == pytest.approx(2 * 2 * 3 * 36 * 64, abs=1)
    assert 0 < ours["cache_MiB"] < cases[0]["contenders"]["16-bit"]["cache_MiB"]
    tables = capsys.readouterr().out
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
    row = filling_race(64, elements=2**18)
    shares = row["share_of_copy"]
    assert f"{shares['append, bits=4']:.0%}" in decode.filling([row])
    assert len(shares) == 4 and min(shares.values()) > 0
