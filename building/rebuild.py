"""Building the binding alone, on a user's machine, with no CUDA toolkit.

The package holds an archive of the binding's source and of this program. It unpacks that into a new
folder and runs `python -m building.rebuild LIBRARY` there, which leaves `_C.so`.
"""

import contextlib
import ctypes
import os
import re
import shlex
import sys
import zipfile
from pathlib import Path

import torch
from torch.utils import cpp_extension

from . import sources
from .compiler import CUDA_LIBRARY_USE, checked_compiler, require

_PROGRAM = [f"building/{name}.py" for name in ("__init__", "compiler", "rebuild", "sources")]


def write_archive(path: Path) -> None:
    """The same files give the same bytes, by which the user's cache knows them."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in (*_PROGRAM, *sources.find("*.h"), *sources.of_binding()):
            archive.writestr(zipfile.ZipInfo(name), (sources.ROOT / name).read_bytes())


def cuda_major() -> int:
    return int(str(torch.version.cuda).split(".")[0])


def requirements(major: int) -> list[str]:
    """PyTorch's own packages have CUDA's headers, but for `crt/` and `nv/`."""
    if major == 12:
        return ["ninja", "nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"]
    return ["ninja", f"nvidia-cuda-crt=={major}.*", f"nvidia-cuda-cccl=={major}.*"]


def cuda_headers(major: int) -> list[Path]:
    """Those of NVIDIA's Python packages; then any toolkit's, for a PyTorch that has no packages."""
    folders = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]
    if major == 12:  # a folder for each package; later releases have one for each major version
        folders = [folder for folder in folders if not re.fullmatch(r"cu\d+", folder.name)]
    else:
        folders = [folder for folder in folders if folder.name == f"cu{major}"]
    if home := cpp_extension.CUDA_HOME:
        folders += [Path(home), *sorted(Path(home).glob("targets/*"))]
    return [
        folder / "include" for folder in dict.fromkeys(folders) if (folder / "include").is_dir()
    ]


def check_tools(headers: list[Path]) -> None:
    """Exits with what is missing, and what to do."""
    major = cuda_major()
    install = shlex.join([sys.executable, "-m", "pip", "install", *requirements(major)])
    require(
        [*checked_compiler(), *(f"-I{folder}" for folder in headers)],
        f"#include <cuda_runtime_api.h>\nstatic_assert(CUDART_VERSION / 1000 == {major});"
        + CUDA_LIBRARY_USE,
        f"The headers of CUDA {major} are missing. Run: {install}\nIf PyTorch did not come from "
        f"pip, set CUDA_HOME to a CUDA {major} toolkit instead.",
    )
    if not cpp_extension.is_ninja_available():
        raise SystemExit(f"ninja is missing. Run: {install}")


def advice_for(failure: str) -> str:
    if re.search(r"version .(GLIBCXX|CXXABI)_\S+ not found", failure):
        return (
            f"{cpp_extension.get_cxx_compiler()} is newer than the libstdc++ that this Python "
            "loads. Set CXX to the system's g++."
        )
    return "If this PyTorch is newer than this tileformer, upgrade tileformer."


def main(library: str) -> None:
    with contextlib.suppress(ImportError):  # the environment may not be active
        import ninja

        os.environ["PATH"] = os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])
    headers = cuda_headers(cuda_major())
    check_tools(headers)
    # The loader quotes no path for the linker, so it gets these two by plain names.
    Path("library.so").symlink_to(library)
    Path("torch_libraries").symlink_to(cpp_extension.TORCH_LIB_PATH)
    cpp_extension.TORCH_LIB_PATH = "torch_libraries"
    ctypes.CDLL(library)  # the loader ends with an import, which shows that nothing is undefined
    try:
        cpp_extension.load(
            "_C",
            sources.grouped(sources.of_binding(), sources.ROOT),
            extra_cflags=sources.BINDING_FLAGS,
            extra_ldflags=["library.so", "-lc10_cuda", "-ltorch_cuda"],
            extra_include_paths=[str(folder) for folder in (sources.ROOT / "csrc", *headers)],
            build_directory=str(sources.ROOT),
            with_cuda=False,  # which would ask for a toolkit
        )
    except (RuntimeError, ImportError) as error:
        raise SystemExit(f"{error}\n{advice_for(str(error))}") from None


if __name__ == "__main__":
    main(sys.argv[1])
