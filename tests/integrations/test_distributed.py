"""DDP and FSDP2, with real process groups on this machine's loopback interface."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn

from support.accuracy import assert_identical
from support.layers import stock_layer

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def load_into(model, folder):
    checkpoint.load(state := model.state_dict(), checkpoint_id=folder, no_dist=True)
    model.load_state_dict(state)
    return model.state_dict()


@pytest.mark.parametrize(
    ("device", "backend", "ranks"),
    [
        ("cpu", "gloo", 2),
        pytest.param("cuda", "gloo", 2, marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", 1, marks=pytest.mark.gpu),
    ],
)
def test_gradients_and_a_checkpoint_that_stock_loads(device, backend, ranks, tmp_path):
    script = [sys.executable, TESTS / "distributed_rank.py", device, backend]
    processes = [
        subprocess.Popen([*script, str(rank), str(ranks), tmp_path], env=os.environ | ENVIRONMENT)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(180) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    torch.manual_seed(1)
    stock = nn.TransformerEncoder(stock_layer("cpu"), 2)
    assert_identical(
        load_into(stock, tmp_path / "checkpoint"), torch.load(tmp_path / "expected.pt")
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_torchrun_example_learns(strategy, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    example = [TESTS.parent / "examples/train_distributed.py", "--strategy", strategy]
    command = [*torchrun, *example, "--steps", "60", "--checkpoint", tmp_path]
    process = subprocess.Popen(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True
    )
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.terminate()  # if it were killed, torchrun would leave its workers behind
    assert process.returncode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert (tmp_path / ".metadata").exists()
