"""Reaching the user's PyTorch from an isolated build.

Installers hide the user's packages from a build. A PyTorch among the build's own requirements would
be the newest release, and the extension would not load beside any other.
"""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import psutil

OLDEST_TORCH = "2.11"
_DESCRIBE = """
import importlib.util, json, sys
torch = importlib.util.find_spec("torch")
print(json.dumps([sys.implementation.cache_tag, torch and torch.origin, sys.path]))
"""


def import_users_torch() -> ModuleType | None:
    """None if the user has no PyTorch."""
    if importlib.util.find_spec("torch") is None:
        sys.path += _folders_for_torch()
    if importlib.util.find_spec("torch") is None:
        return None
    torch = importlib.import_module("torch")
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":  # it compares as a version
        raise SystemExit(
            f"tileformer needs PyTorch {OLDEST_TORCH} or later, and will not replace your "
            f"{torch.__version__}. Upgrade PyTorch, and then install again."
        )
    return torch


def _folders_for_torch() -> list[str]:
    """The user's module path if it holds a PyTorch for this Python; otherwise nothing."""
    python, environment = _users_python()
    if python is None:
        return []
    # Its last line, since a .pth file may print too.
    output = subprocess.check_output([python, "-c", _DESCRIBE], env=environment)
    version, origin, folders = json.loads(output.splitlines()[-1])
    if version != sys.implementation.cache_tag or origin is None:
        return []
    return [str(Path(origin).parents[1]), *filter(None, folders)]


def _users_python() -> tuple[str | None, dict[str, str]]:
    """The interpreter that runs the installer, and its variables from before the isolation."""
    installer = psutil.Process(os.getppid())
    environment, program = installer.environ(), installer.cmdline()[0]
    if not Path(installer.exe()).name.lower().startswith("python"):
        program = "python3"  # uv, for one, installs into the active environment
    elif os.sep in program:
        program = os.path.join(installer.cwd(), program)
    return shutil.which(program, path=environment.get("PATH")), environment
