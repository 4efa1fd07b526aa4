"""Running the kernels' index arithmetic on the host, with no GPU and no nvcc."""

import subprocess
from pathlib import Path

from torch.utils.cpp_extension import CUDA_HOME

from building.extension import cute_headers

ROOT = Path(__file__).parents[2]
HOST_PROGRAMS = ROOT / "tests" / "host"
SOURCES = ROOT / "csrc"


def build_and_run(name, sources, folder):
    """A program without a `main` gets GoogleTest's."""
    program = folder / "program"
    command = ["c++", "-std=c++20", "-O1", "-Wall", "-Werror", "-Wno-sign-compare", "-I", sources]
    command += ["-isystem", cute_headers(), "-isystem", Path(CUDA_HOME, "include")]
    command += ["-isystem", Path(CUDA_HOME, "include", "cccl")]
    command += [HOST_PROGRAMS / name, "-lgtest_main", "-lgtest", "-pthread", "-o", program]
    subprocess.run(command, check=True)
    return subprocess.run([program], capture_output=True, text=True)
