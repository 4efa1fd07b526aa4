"""The demo, as a user runs it."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEMO = Path(__file__).parents[2] / "examples" / "train_bytes.py"


def run_demo(*arguments):
    return subprocess.run([sys.executable, DEMO, *arguments], capture_output=True, text=True)


def test_both_models_learn_alike(tmp_path):
    result = run_demo("--output", tmp_path)
    assert result.returncode == 0, result.stderr
    stock, ours = map(float, re.findall(r"final loss ([\d.]+)", result.stdout))
    assert ours == pytest.approx(stock, rel=0.01)
    assert ours < 3.2
    assert ("No GPU" in result.stdout) != torch.cuda.is_available()
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
    continuation = ast.literal_eval(re.search(r"continues .* with (b['\"].*)", result.stdout)[1])
    assert len(continuation) >= 40
    assert sum(byte in b" etaoinsrl" for byte in continuation) > len(continuation) / 3


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), (b"short", "has 5 bytes")])
def test_an_unusable_file_is_named(tmp_path, content, cause):
    text = tmp_path / "my text.txt"
    if content is not None:
        text.write_bytes(content)
    result = run_demo(text, "--output", tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr
    assert "my text.txt" in result.stderr
