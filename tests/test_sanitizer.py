"""compute-sanitizer over small cases."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_finds_nothing(tool):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    command += ["--kernel-name", "kns=tileformer", "--report-api-errors", "no"]
    command += [sys.executable, str(Path(__file__).with_name("sanitizer_cases.py"))]
    # With its cache, PyTorch's allocator would hide an access just past a tensor.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[:4000] + result.stderr[-2000:]
    assert "all cases ran" in result.stdout
