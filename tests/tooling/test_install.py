"""pip in a new environment, and what the installed package says of its build.

No kernel is compiled here. pip needs its index, for the build's requirements.
"""

import ast
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tileformer
from support.layers import our_layer
from support.programs import fake_toolkit
from tileformer import _C
from tileformer.__main__ import main
from tileformer._diagnostics import self_check
from tileformer._runtime import binding_cache, extension

ROOT = Path(__file__).parents[2]
TORCH_FOLDER = Path(torch.__file__).parents[1]
# As far as a build looks: it has a version, and no CUDA.
CPU_TORCH = """
import types
class Version(str):
    def __lt__(self, other):
        return int(self.split(".")[1]) < int(other.split(".")[1])
__version__, version = Version("{}"), types.SimpleNamespace(cuda=None)
"""


def run(*command, cwd=None, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=cwd, env=environment, text=True, **pipes)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    ignored = shutil.ignore_patterns(".*", "build", "results", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    command = "from building import backend; backend.build_sdist('..')"
    result = run(sys.executable, "-c", command, cwd=source, CUDA_HOME="/no/toolkit")
    assert result.returncode == 0, result.stdout
    return next(folder.glob("*.tar.gz"))


class Environment:
    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.python, self.pip = folder / "bin" / "python", folder / "bin" / "pip"
        self.packages = next(folder.glob("lib/*/site-packages"))

    def add_real_torch(self):
        shutil.rmtree(self.packages / "torch", ignore_errors=True)
        (self.packages / "torch.pth").write_text(str(TORCH_FOLDER))

    def add_cpu_torch(self, version):
        record = self.packages / f"torch-{version}.dist-info"
        for folder in (record, self.packages / "torch"):
            folder.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}")
        (self.packages / "torch" / "__init__.py").write_text(CPU_TORCH.format(version))


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")


def test_an_isolated_build_sees_the_users_torch_and_stops_on_another_cuda(
    sdist, environment, tmp_path
):
    environment.add_real_torch()
    result = run(environment.pip, "install", sdist, CUDA_HOME=fake_toolkit(tmp_path, "11.8"))
    assert result.returncode != 0
    assert f"your PyTorch {torch.__version__} was built with" in result.stdout


def test_an_old_torch_is_not_replaced(sdist, environment):
    environment.add_cpu_torch("2.9.1")
    result = run("./python", "-m", "pip", "install", sdist, cwd=environment.python.parent)
    assert result.returncode != 0
    assert "will not replace your 2.9.1" in result.stdout


def test_a_torch_without_cuda_gets_the_stock_path(sdist, environment):
    environment.add_cpu_torch("2.11.0a0")
    result = run(environment.pip, "install", sdist, CUDA_HOME="/no/toolkit")
    assert "Successfully installed tileformer" in result.stdout
    files = {path.name for path in (environment.packages / "tileformer").iterdir()}
    assert {"py.typed", "_C.pyi"} <= files

    environment.add_real_torch()
    result = run(environment.python, "-m", "tileformer", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout
    assert "installed beside a PyTorch without CUDA" in result.stdout
    assert f"--no-cache-dir {sdist.as_uri()}" in result.stdout
    assert "float32 on cpu: passed" in result.stdout


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("torch_cuda", "11.8", r"built for CUDA 11, but this is .* wheel .* pip install"),
        ("oldest_torch", "99.0", r"needs PyTorch 99\.0 or later, but this is"),
    ],
)
def test_a_pytorch_that_the_kernels_cannot_serve_is_refused(monkeypatch, field, value, cause):
    monkeypatch.setitem(extension.RECORD, field, value)
    with pytest.raises(ImportError, match=cause):
        extension.load_extension()


def test_a_library_that_does_not_load_says_how_to_rebuild(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "_LIBRARY", tmp_path / "absent.so")
    with pytest.raises(ImportError, match=r"do not load .*absent\.so.* pip install"):
        extension.load_extension()


@pytest.fixture
def _as_built(monkeypatch):
    monkeypatch.setitem(extension.RECORD, "torch", torch.__version__)
    monkeypatch.setitem(extension.RECORD, "torch_commit", torch.version.git_version)


@pytest.mark.usefixtures("_as_built")
def test_a_binding_that_does_not_load_says_how_to_rebuild(monkeypatch):
    monkeypatch.setitem(sys.modules, "tileformer._C", None)
    with pytest.raises(ImportError, match=r"binding does not load.* pip install"):
        extension.load_extension()


@pytest.mark.usefixtures("_as_built")
@pytest.mark.parametrize("other", ["torch", "torch_commit", "python"])
def test_the_binding_for_another_torch_or_python_comes_from_the_cache(monkeypatch, tmp_path, other):
    (damaged := tmp_path / "_C.so").write_text("damaged")
    monkeypatch.setattr(binding_cache, "cached_binding", lambda *_: damaged)
    extension.load_extension()

    if other == "python":
        monkeypatch.setattr(extension, "EXTENSION_SUFFIXES", [".cpython-399.so"])
    else:
        monkeypatch.setitem(extension.RECORD, other, "2.11.9")
    with pytest.raises(ImportError, match=r"Delete .*_C\.so, and it is built again"):
        extension.load_extension()


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, ["git+file:///a@1f"]),
        ({"url": "file:///a;b", "dir_info": {"editable": True}}, ["-e", "file:///a;b"]),
        ({"url": "file:///a.tar.gz", "archive_info": {}}, ["file:///a.tar.gz"]),
        ({"url": "file:///a.whl", "archive_info": {}}, ["."]),
        ({}, ["."]),
    ],
)
def test_the_rebuild_command_names_the_source(monkeypatch, origin, source):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [installed])
    words = shlex.split(extension.rebuild_advice().split(": ", 1)[1])
    assert words[words.index("--no-cache-dir") + 1 :] == source


def test_the_stub_declares_what_the_extension_binds():
    stub = ast.parse(Path(tileformer.__file__).with_name("_C.pyi").read_bytes()).body
    declared = {node.target.id for node in stub if isinstance(node, ast.AnnAssign)}
    declared |= {node.name for node in stub if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert declared == {name for name in vars(_C) if not name.startswith("_")}


@pytest.fixture
def report(monkeypatch, capsys):
    def run_main():
        monkeypatch.setattr(sys, "argv", ["tileformer"])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run_main


def test_the_report_of_a_healthy_machine(report, device):
    status, text = report()
    assert status == 0
    assert torch.__version__ in text
    assert extension.RECORD["targets"][0] in text
    assert ("bfloat16 on cuda: passed; fused" if device == "cuda" else ": passed") in text


def test_the_self_check_catches_a_wrong_result(report, monkeypatch):
    def convert_wrongly(layer):
        layer.norm2.eps = 0.1
        return layer

    monkeypatch.setattr(self_check, "convert", convert_wrongly)
    status, text = report()
    assert status == 1
    assert "FAILED" in text


@pytest.mark.gpu
def test_a_gpu_without_kernels_takes_the_stock_path_with_one_warning(monkeypatch, lenient):
    monkeypatch.setitem(extension.RECORD, "targets", ["sm_70"])
    monkeypatch.setattr(extension, "missing_kernels", extension.missing_kernels.__wrapped__)
    layer, x = our_layer("cuda"), torch.randn(2, 5, 64, device="cuda")
    with pytest.warns(UserWarning, match="built for sm_70") as warned:
        reports = [tileformer.explain(layer, x) for _ in range(2)]
    assert len(warned) == 1
    assert {row.path for rows in reports for row in rows} == {"stock"}
