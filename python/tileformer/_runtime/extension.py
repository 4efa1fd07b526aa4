"""Loading the extension, and what it was built for."""

import functools
import importlib
import importlib.metadata
import json
import shlex
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from . import no_kernels

_RECORD_FILE = Path(__file__).parents[1] / "_build.json"
_EXTENSION = "tileformer._C"
_NO_KERNELS = "it was installed beside a PyTorch without CUDA, and has no kernels"

# Empty if the package has no extension.
RECORD: dict[str, Any] = json.loads(_RECORD_FILE.read_bytes()) if _RECORD_FILE.exists() else {}


def load_extension() -> None:
    """PyTorch's C++ interface can change with any release, and not always with a link error."""
    if not RECORD:
        sys.modules[_EXTENSION] = no_kernels
        message = f"tileformer uses stock PyTorch, because {_NO_KERNELS}."
        remedy = f" {rebuild_advice()}" if torch.version.cuda else ""
        warnings.warn(message + remedy, stacklevel=2)
        return
    built = RECORD["torch"], RECORD["torch_cuda"]
    running = torch.__version__, torch.version.cuda
    if _interface(*built) != _interface(*running):
        raise ImportError(
            f"tileformer was built against {describe(*built)}, but this is {describe(*running)}. "
            f"{rebuild_advice()}"
        )
    try:
        importlib.import_module(_EXTENSION)
    except ImportError as error:
        raise ImportError(
            "tileformer was built for another Python, or another build of PyTorch or CUDA, than "
            f"this. {rebuild_advice()}"
        ) from error


def build_number() -> int:
    """Tells this build of the extension from others."""
    file = getattr(sys.modules[_EXTENSION], "__file__", None)
    return int(Path(file).stat().st_mtime) if file else 0


def describe(version: str, cuda: str | None) -> str:
    return f"PyTorch {version} " + (f"with CUDA {cuda}" if cuda else "without CUDA")


def _interface(version: str, cuda: str | None) -> tuple[str, str | None]:
    return version.split("+")[0], cuda and cuda.split(".")[0]


def rebuild_advice() -> str:
    """pip would otherwise keep the build that it has, or take the same one from its cache."""
    flags = "--force-reinstall", "--no-deps", "--no-cache-dir"
    source = _installed_from()
    where = "" if source else ", in a checkout of tileformer"
    command = sys.executable, "-m", "pip", "install", *flags, *(source or ["."])
    return f"To rebuild it, run{where}: {shlex.join(command)}"


def _installed_from() -> list[str]:
    """pip's arguments for the source that it recorded, unless that was a wheel."""
    for installed in importlib.metadata.distributions(name="tileformer"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
        if origin and not origin["url"].endswith(".whl"):
            return [*["-e"] * origin.get("dir_info", {}).get("editable", False), origin["url"]]
    return []


def runs_on(target: str, capability: int) -> bool:
    """Whether code for an nvcc target such as "sm_80" runs on a compute capability such as 86."""
    form, name = target.split("_")
    built = int(name.rstrip("af"))
    if name.endswith("a"):
        return capability == built
    return capability >= built and (form == "compute" or capability // 10 == built // 10)


@functools.cache
def is_hopper(device_index: int) -> bool:
    """Every build has the kernels for sm_90a."""
    return torch.cuda.get_device_capability(device_index) == (9, 0)


@functools.cache
def missing_kernels(device_index: int) -> str | None:
    """Why this GPU has no kernels, or None if it has."""
    if not RECORD:
        return _NO_KERNELS
    major, minor = torch.cuda.get_device_capability(device_index)
    if any(runs_on(target, 10 * major + minor) for target in RECORD["targets"]):
        return None
    return (
        f"the GPU has compute capability {major}.{minor}, "
        f"and the kernels were built for {', '.join(RECORD['targets'])}"
    )
