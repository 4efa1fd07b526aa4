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
    command = ["compute-sanitizer", *options, "--print-limit", "0", sys.executable, cases]
    # With its cache, PyTorch's allocator would hide an access just past a tensor.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert "all cases ran" in result.stdout, result.stdout[-4000:] + result.stderr[-2000:]
    return result.stdout


def test_memcheck_finds_nothing():
    report = sanitizer_report(
        "--tool", "memcheck", "--kernel-name", "kns=tileformer", "--report-api-errors", "no"
    )
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def test_racecheck_finds_nothing_in_our_kernels():
    """It reports hazards in cuBLAS's Hopper kernels, and crashes if told to leave those out."""
    report = sanitizer_report("--tool", "racecheck")
    assert "RACECHECK SUMMARY" in report
    ours = [line for line in report.splitlines() if "tileformer::" in line]
    assert not ours, "\n".join(ours[:40])
