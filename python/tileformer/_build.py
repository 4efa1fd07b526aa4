"""What the extension was built for."""

import functools
import json
from pathlib import Path

import torch

_RECORD = json.loads(Path(__file__).with_name("_build.json").read_text())


def check_torch_version() -> None:
    """PyTorch's C++ interface changes with each minor release."""
    built, running = _RECORD["torch"], torch.__version__
    if built.split(".")[:2] != running.split(".")[:2]:
        raise ImportError(
            f"tileformer was built against PyTorch {built}, but this is {running}. "
            "Install it again, with pip's --no-build-isolation."
        )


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
    major, minor = torch.cuda.get_device_capability(device_index)
    if any(runs_on(target, 10 * major + minor) for target in _RECORD["targets"]):
        return None
    return (
        f"the GPU has compute capability {major}.{minor}, "
        f"and the kernels were built for {', '.join(_RECORD['targets'])}"
    )
