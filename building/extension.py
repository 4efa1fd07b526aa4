"""The extension's sources and flags, and the command that compiles it."""

import copy
import importlib.util
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

from .jobs import job_count
from .targets import code_targets, gencode_flags
from .toolchain import check_toolchain, find_nvcc

_ROOT = Path(__file__).resolve().parents[1]


def cute_headers() -> Path:
    package = importlib.util.find_spec("cutlass_library")
    if package is None or package.origin is None:
        raise SystemExit("The build needs CuTe: pip install --no-deps 'nvidia-cutlass==4.2.*'")
    return Path(package.origin).parent / "source" / "include"


def _flags(targets: list[str]) -> dict[str, list[str]]:
    return {
        "cxx": ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden"],
        "nvcc": [
            "-std=c++20",
            "-O3",
            # PyTorch turns these off for the sake of its own headers, which nvcc never sees.
            "-U__CUDA_NO_HALF_OPERATORS__",
            "-U__CUDA_NO_HALF_CONVERSIONS__",
            "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
            *gencode_flags(targets),
        ],
    }


def _sources(pattern: str) -> list[str]:
    return sorted(str(path.relative_to(_ROOT)) for path in _ROOT.glob(f"csrc/**/{pattern}"))


_HOPPER_SOURCES = _sources("hopper/*.cu")
# Reading PyTorch's and the standard library's headers is most of the time that these files take.
# So each group is compiled as one file, and no two files of a group can share a private name.
_GROUPS = {
    "ops": ("csrc/ops/",),
    "bindings": ("csrc/bindings/", "csrc/module.cpp"),
    "layer": ("csrc/layer/",),
}


def _grouped(sources: list[str], folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    units, rest = [], sources
    for name, prefixes in _GROUPS.items():
        members = [Path(source) for source in rest if source.startswith(prefixes)]
        rest = [source for source in rest if not source.startswith(prefixes)]
        text = "".join(f'#include "{member.relative_to("csrc")}"\n' for member in members)
        unit = folder / f"all_{name}.cpp"
        if not unit.exists() or unit.read_text() != text:  # or ninja would compile it again
            unit.write_text(text)
        units.append(str(unit))
    return units + rest


class _Build(BuildExtension):
    def build_extension(self, extension: Any) -> None:
        """The Hopper files go first, for sm_90a alone, since an extension has one set of flags."""
        extension.extra_objects = self.compiler.compile(
            _HOPPER_SOURCES,
            output_dir=str(Path(self.build_temp, "hopper")),
            include_dirs=extension.include_dirs,
            extra_postargs=_flags(["sm_90a"]),
        )
        grouped = copy.copy(extension)
        grouped.sources = _grouped(extension.sources, Path(self.build_temp))
        super().build_extension(grouped)

    def run(self) -> None:
        """Notes beside the extension what it was built for, which the import checks."""
        os.environ["MAX_JOBS"] = str(job_count())
        self.force = True  # ninja knows what is out of date; setuptools does not see flags change
        super().run()
        record = {
            "torch": torch.__version__,
            "torch_cuda": torch.version.cuda,
            "nvcc": find_nvcc()[1],
            "targets": code_targets(),
        }
        path = Path(self.get_ext_fullpath("tileformer._C")).with_name("_build.json")
        path.write_text(json.dumps(record))


def setup_arguments() -> dict[str, Any]:
    check_toolchain()
    extension = CUDAExtension(
        "tileformer._C",
        [path for path in _sources("*.cu") + _sources("*.cpp") if path not in _HOPPER_SOURCES],
        include_dirs=[str(_ROOT / "csrc"), str(cute_headers())],
        libraries=["cublasLt"],
        extra_compile_args=_flags(code_targets()),
    )
    return {"ext_modules": [extension], "cmdclass": {"build_ext": _Build}}
