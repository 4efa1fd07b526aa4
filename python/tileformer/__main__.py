"""Prints all that a bug report needs: versions, the GPUs, the build, and a short self-check."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ._diagnostics.self_check import self_check
from ._runtime import extension

_DRIVER = Path("/proc/driver/nvidia/version")


def _facts() -> Iterator[tuple[str, str]]:
    for package in ("tileformer", "transformers"):
        for installed in [*importlib.metadata.distributions(name=package)][:1]:
            yield package, installed.version
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "running with", extension.describe(torch.__version__, torch.version.cuda)
    if record := extension.RECORD:
        against = extension.describe(record["torch"], record["torch_cuda"])
        yield "built against", f"{against}, by nvcc {record['nvcc']}"
        yield "binding", str(extension.binding_file())
    yield "built for", ", ".join(record.get("targets", ["no GPU: this build has no kernels"]))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        capability = f"compute capability {gpu.major}.{gpu.minor}"
        yield f"GPU {index}", f"{gpu.name}, {capability}, {gpu.total_memory / 2**30:.0f} GiB"
    if _DRIVER.exists():
        yield "driver", " ".join(_DRIVER.read_text().partition("\n")[0].split())
    if not torch.cuda.is_available():
        yield "GPU", "none found, so every call uses stock PyTorch"


def main() -> None:
    argparse.ArgumentParser("python -m tileformer", description=__doc__).parse_args()
    for name, value in _facts():
        print(f"{name:14} {value}", flush=True)
    passed = True
    for case, is_right, outcome in self_check():
        print(f"{'self-check':14} {case}: {'passed' if is_right else 'FAILED'}; {outcome}")
        passed &= is_right
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
