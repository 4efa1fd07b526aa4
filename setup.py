"""Adds the extension to what `pyproject.toml` describes. `building` has the parts."""

import sys
from typing import Any

from setuptools import setup

from building.users_torch import import_users_torch


def extension_arguments() -> dict[str, Any]:
    if "sdist" in sys.argv:  # which needs neither PyTorch nor a compiler
        return {}
    torch = import_users_torch()
    if torch is None:
        raise SystemExit("The build needs PyTorch: install it, or leave out --no-build-isolation")
    if torch.version.cuda is None:
        print(f"PyTorch {torch.__version__} has no CUDA, so tileformer is built without kernels")
        return {}
    from building.extension import setup_arguments

    return setup_arguments()


arguments = extension_arguments()
# With a bound, pip would replace a PyTorch outside it. The build and the import check the version.
setup(install_requires=["torch", *arguments.pop("install_requires", [])], **arguments)
