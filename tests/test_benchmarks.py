"""The parts of the benchmarks that need no GPU."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks import agreement, report, workloads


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
