"""setuptools' backend, but for what a wheel needs, which depends on the user's PyTorch."""

from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from .users_torch import OLDEST_TORCH, import_users_torch

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

_FOR_KERNELS = ["nvidia-cutlass==4.2.*", "ninja"]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    """The first hook to run, so a machine that cannot build hears so before any large download."""
    torch = import_users_torch()
    if torch is None:  # then pip installs the same, newest, release here and for the user
        return [f"torch>={OLDEST_TORCH}", *_FOR_KERNELS]
    if torch.version.cuda is None:
        return []
    from .toolchain import check_toolchain

    check_toolchain()
    return _FOR_KERNELS


get_requires_for_build_editable = get_requires_for_build_wheel
