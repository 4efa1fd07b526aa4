"""Finding out in seconds whether this machine's compilers can build the extension."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

from .targets import code_targets, gencode_flags

_NEWEST_LIBRARY_USE = """
#include <bit>
#include <span>
static_assert(std::bit_cast<int>(0.0F) == 0);
"""
_LIBRARY_HEADERS = ("cublasLt.h", "cusolverDn.h", "cusparse.h")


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
    compiler = shlex.split(cpp_extension.get_cxx_compiler())
    _require(
        [*compiler, "-xc++"],
        _NEWEST_LIBRARY_USE,
        f"{shlex.join(compiler)} cannot compile C++20. Install GCC 11 or later, and set CC and CXX "
        "to its gcc and g++.",
    )
    _require(
        [*compiler, "-xc++", f"-I{sysconfig.get_path('include')}"],
        "#include <Python.h>\n",
        f"The headers of {sys.executable} are missing. Install them: on Debian and Ubuntu, the "
        "package is python3-dev.",
    )
    # PyTorch gives nvcc the same host compiler.
    cuda = [nvcc, "-x", "cu", *(["-ccbin", os.environ["CC"]] if "CC" in os.environ else [])]
    _require(
        cuda,
        _NEWEST_LIBRARY_USE,
        f"CUDA {version} does not support this host compiler. Install a GCC, 11 or later, that it "
        "supports, and set CC and CXX to its gcc and g++.",
    )
    _require(
        [*compiler, "-xc++", *(f"-I{path}" for path in cpp_extension.include_paths("cuda"))],
        "".join(f"#include <{header}>\n" for header in _LIBRARY_HEADERS),
        f"This CUDA {version} lacks headers that PyTorch needs. Install the whole toolkit, with "
        "cuBLAS, cuSOLVER and cuSPARSE.",
    )
    targets = code_targets()
    _require(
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


def _require(compiler: list[str], source: str, otherwise: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        probe = Path(folder, "probe")
        probe.write_text(source)
        command = [*compiler, "-std=c++20", "-c", str(probe), "-o", f"{probe}.o"]
        try:
            subprocess.check_output(command, stderr=subprocess.STDOUT, errors="replace")
        except subprocess.CalledProcessError as error:
            raise SystemExit(f"{error.output[:2000]}\n{otherwise}") from None
        except OSError as error:
            raise SystemExit(f"{error}\n{otherwise}") from None
