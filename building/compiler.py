"""Finding out in seconds whether the C++ compiler can build the binding."""

import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from torch.utils import cpp_extension

NEWEST_LIBRARY_USE = """
#include <bit>
#include <span>
static_assert(std::bit_cast<int>(0.0F) == 0);
"""
CUDA_LIBRARY_USE = """
#include <cublasLt.h>
#include <cusolverDn.h>
#include <cusparse.h>
"""


def checked_compiler() -> list[str]:
    """Its command. Otherwise exits with what is wrong, and what to do."""
    name = cpp_extension.get_cxx_compiler()
    compiler = [*shlex.split(name), "-xc++"]
    require(
        compiler,
        NEWEST_LIBRARY_USE,
        f"{name} cannot compile C++20. Install GCC 11 or later: on Debian and Ubuntu, the package "
        "is g++. If it is not the default compiler, set CC and CXX to its gcc and g++.",
    )
    require(
        [*compiler, f"-I{sysconfig.get_path('include')}"],
        "#include <Python.h>\n",
        f"The headers of {sys.executable} are missing. Install them: on Debian and Ubuntu, the "
        "package is python3-dev.",
    )
    return compiler


def require(compiler: list[str], source: str, otherwise: str) -> None:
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
