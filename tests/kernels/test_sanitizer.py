"""compute-sanitizer over small cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.cpp_extension import CUDA_HOME

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitizer_report(*options, **variables):
    cases = Path(__file__).parents[1] / "sanitizer_cases.py"
    command = [
        "compute-sanitizer",
        *options,
        "--print-limit",
        "0",
        "--show-backtrace",
        "no",
        sys.executable,
        cases,
    ]
    # With its cache, PyTorch's allocator would hide an access just past a tensor.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert "all cases ran" in result.stdout, result.stdout[-4000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_finds_nothing(tool):
    quiet = ("--report-api-errors", "no") if tool == "memcheck" else ()
    report = sanitizer_report("--tool", tool, "--kernel-name", "kns=tileformer", *quiet)
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def assert_nothing_in_our_kernels(report):
    assert "SUMMARY" in report and "dropped" not in report, report[-2000:]
    ours = [line for line in report.splitlines() if "tileformer::" in line]
    assert not ours, "\n".join(ours[:40])


def test_racecheck_finds_nothing_in_our_kernels():
    """It reports hazards in cuBLAS's Hopper kernels, and crashes if told to leave those out."""
    assert_nothing_in_our_kernels(sanitizer_report("--tool", "racecheck"))


def test_initcheck_finds_nothing_in_our_kernels(tmp_path):
    source, library = (
        Path(__file__).parents[1] / "support/cublas_outputs.cpp",
        tmp_path / "preload.so",
    )
    include = Path(CUDA_HOME, "include")
    command = ["c++", "-shared", "-fPIC", "-I", include, "-I", include / "cccl", source]
    subprocess.run([*command, "-o", library], check=True)
    assert_nothing_in_our_kernels(sanitizer_report("--tool", "initcheck", LD_PRELOAD=str(library)))
