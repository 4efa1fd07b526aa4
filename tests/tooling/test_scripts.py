"""The environment that the scripts prepare, by real pip, from empty stand-ins for the packages."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support.programs import fake_toolkit

ROOT = Path(__file__).parents[2]
PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
BACKEND = """
import shutil
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("{0}", wheel_directory)
    return "{0}"
"""


def write_wheel(folder, name, version, *fields):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    metadata = "Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields
    files = {
        "METADATA": "\n".join(metadata),
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        "RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(f"{name}-{version}.dist-info/{file}", text)
    return path


def test_an_extra_does_not_replace_the_torch_that_was_compiled_against(tmp_path):
    wheels, project, venv = tmp_path / "wheels", tmp_path / "project", tmp_path / "project/.venv"
    wheels.mkdir()
    for name in ("setuptools", "ninja", "numpy", "psutil"):
        write_wheel(wheels, name, "80")
    write_wheel(wheels, "nvidia_cutlass", "4.2.0")
    for torch, vision in (("2.11.0", "0.26.0"), ("2.12.0", "0.27.0")):
        write_wheel(wheels, "torch", torch)
        write_wheel(wheels, "torchvision", vision, f"Requires-Dist: torch=={torch}")

    shutil.copytree(ROOT / "scripts", project / "scripts")
    extra = "Provides-Extra: test", "Requires-Dist: torchvision; extra == 'test'"
    built = write_wheel(project, "tileformer", "1", "Requires-Dist: torch", *extra)
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "backend.py").write_text(BACKEND.format(built.name))
    # Made here, since the script would lend it this interpreter's real PyTorch.
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)

    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": wheels.as_uri(),
        "CUDA_HOME": fake_toolkit(tmp_path, "13.0"),
    }
    command = "bash", "-ec", "source scripts/environment.sh; prepare test"
    subprocess.run(command, cwd=project, env=variables, check=True)

    folders = [str(folder) for folder in venv.glob("lib/*/site-packages")]
    installed = {one.name: one.version for one in importlib.metadata.distributions(path=folders)}
    assert (installed["torch"], installed["torchvision"]) == ("2.11.0", "0.26.0")
