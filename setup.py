"""Builds the extension, for the GPUs present or for TORCH_CUDA_ARCH_LIST."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

ROOT = Path(__file__).resolve().parent
OLDEST_ARCHITECTURE = 80
DEFAULT_ARCHITECTURES = "8.0 9.0"


def requested_architectures() -> list[str]:
    """Names as nvcc spells them, oldest first: "80", "90", "90a"."""
    present = (torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count()))
    request = (
        os.environ.get("TORCH_CUDA_ARCH_LIST")
        or " ".join(f"{major}.{minor}" for major, minor in present if major >= 8)
        or DEFAULT_ARCHITECTURES
    )
    names = set()
    for entry in request.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; use numbers, as in '8.0;9.0'")
        # Lists are often set once for many packages, so older entries are passed over.
        if int(match[1] + match[2]) >= OLDEST_ARCHITECTURE:
            names.add(match[1] + match[2] + match[3])
    if not names:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST is {request!r}; tileformer needs 8.0 or later")
    return sorted(names, key=lambda name: (int(name.rstrip("af")), name))


def code_targets() -> list[str]:
    """Machine code for each architecture, and PTX for the newest unless it is chip-specific."""
    names = requested_architectures()
    machine_code = dict.fromkeys("sm_90a" if name == "90" else f"sm_{name}" for name in names)
    return [*machine_code, *([f"compute_{names[-1]}"] if names[-1].isdigit() else [])]


def cute_headers() -> Path:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        raise SystemExit("The build needs CuTe: pip install --no-deps 'nvidia-cutlass==4.2.*'")
    return Path(package.origin).parent / "source" / "include"


def compile_flags(targets: list[str]) -> dict[str, list[str]]:
    return {
        "cxx": ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"],
        "nvcc": [
            "-std=c++20",
            "-O3",
            # PyTorch turns these off for the sake of its own headers, which nvcc never sees.
            "-U__CUDA_NO_HALF_OPERATORS__",
            "-U__CUDA_NO_HALF_CONVERSIONS__",
            "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
            *(f"-gencode=arch=compute_{target.split('_')[1]},code={target}" for target in targets),
        ],
    }


def sources(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob(f"csrc/**/{pattern}"))


HOPPER_SOURCES = sources("hopper/*.cu")


class Build(BuildExtension):
    def build_extension(self, extension: Any) -> None:
        """The Hopper files go first, for sm_90a alone, since an extension has one set of flags."""
        extension.extra_objects = self.compiler.compile(
            HOPPER_SOURCES,
            output_dir=str(Path(self.build_temp, "hopper")),
            include_dirs=extension.include_dirs,
            extra_postargs=compile_flags(["sm_90a"]),
        )
        super().build_extension(extension)

    def run(self) -> None:
        """Notes beside the extension what it was built for, which the import checks."""
        self.force = True  # ninja knows what is out of date; setuptools does not see flags change
        super().run()
        record = Path(self.get_ext_fullpath("tileformer._C")).with_name("_build.json")
        record.write_text(json.dumps({"torch": torch.__version__, "targets": code_targets()}))


setup(
    ext_modules=[
        CUDAExtension(
            "tileformer._C",
            [path for path in sources("*.cu") + sources("*.cpp") if path not in HOPPER_SOURCES],
            include_dirs=[str(ROOT / "csrc"), str(cute_headers())],
            libraries=["cublasLt"],
            extra_compile_args=compile_flags(code_targets()),
        )
    ],
    cmdclass={"build_ext": Build},
)
