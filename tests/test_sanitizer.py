"""compute-sanitizer over small cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]


def sanitizer_report(*options):
    cases = Path(__file__).with_name("sanitizer_cases.py")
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
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert "all cases ran" in result.stdout, result.stdout[-4000:] + result.stderr[-2000:]
    return result.stdout


@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_finds_nothing(tool):
    quiet = ("--report-api-errors", "no") if tool == "memcheck" else ()
    report = sanitizer_report("--tool", tool, "--kernel-name", "kns=tileformer", *quiet)
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


@pytest.mark.parametrize("tool", ["racecheck", "initcheck"])
def test_finds_nothing_in_our_kernels(tool):
    """These cannot leave cuBLAS's kernels out: racecheck crashes, and initcheck misses writes."""
    report = sanitizer_report("--tool", tool)
    assert "SUMMARY" in report
    ours = [line for line in report.splitlines() if "tileformer::" in line]
    assert not ours, "\n".join(ours[:40])
