"""Finding out in seconds whether this machine's compilers can build the extension."""

import os
import re
import subprocess
from pathlib import Path

import torch
from torch.utils import cpp_extension

from .compiler import CUDA_LIBRARY_USE, NEWEST_LIBRARY_USE, checked_compiler, require
from .targets import code_targets, gencode_flags

_OLDEST_CUDA = "12.6"


def check_toolchain() -> None:
    """Exits with what is wrong, and what to do."""
    nvcc, version = find_nvcc()
    wanted = str(torch.version.cuda)
    if version.split(".")[0] != wanted.split(".")[0]:
        raise SystemExit(
            f"{nvcc} is from CUDA {version}, but your PyTorch {torch.__version__} was built with "
            f"CUDA {wanted}. Set CUDA_HOME to a CUDA {wanted} toolkit, or install a PyTorch that "
            f"was built with CUDA {version}."
        )
    if _numbers(version) < _numbers(_OLDEST_CUDA):
        raise SystemExit(
            f"{nvcc} is from CUDA {version}, but tileformer needs {_OLDEST_CUDA} or later. "
            "Install a newer toolkit, and set CUDA_HOME to it."
        )
    compiler = checked_compiler()
    # PyTorch gives nvcc the same host compiler.
    cuda = [nvcc, "-x", "cu", *(["-ccbin", os.environ["CC"]] if "CC" in os.environ else [])]
    require(
        cuda,
        NEWEST_LIBRARY_USE,
        f"CUDA {version} does not support this host compiler. Install a GCC, 11 or later, that it "
        "supports, and set CC and CXX to its gcc and g++.",
    )
    require(
        [*compiler, *(f"-I{path}" for path in cpp_extension.include_paths("cuda"))],
        CUDA_LIBRARY_USE,
        f"This CUDA {version} lacks headers that PyTorch needs. Install the whole toolkit, with "
        "cuBLAS, cuSOLVER and cuSPARSE.",
    )
    targets = code_targets()
    require(
        [*cuda, "--dryrun", *gencode_flags(targets)],
        "",
        f"CUDA {version} cannot compile for all of {', '.join(targets)}. Use a newer toolkit, or "
        "name other architectures in TORCH_CUDA_ARCH_LIST.",
    )


def find_nvcc() -> tuple[str, str]:
    """Its path, and its toolkit's version."""
    home = cpp_extension.CUDA_HOME
    nvcc = Path(home or "", "bin", "nvcc")
    if home is None or not nvcc.is_file():
        where = f" at {nvcc}" if home else ""
        raise SystemExit(
            f"tileformer compiles CUDA kernels, and finds no nvcc{where}. Install the CUDA "
            f"{torch.version.cuda} toolkit, and put its nvcc on PATH or set CUDA_HOME."
        )
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    return str(nvcc), re.findall(r"release (\d+\.\d+)", banner)[0]


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
