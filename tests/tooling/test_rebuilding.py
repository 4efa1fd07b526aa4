"""Building the binding again, for another PyTorch.

One test compiles it. Those of the cache have a stand-in for the program that compiles.
"""

import errno
import fcntl
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from torch.utils import cpp_extension

import tileformer
from building import rebuild
from support.programs import script
from tileformer._runtime import binding_cache

PACKAGE = Path(tileformer.__file__).parent
# It notes that it ran, starts its file, and finishes that once `gate` exists.
STAND_IN = """
import pathlib, sys, time
here = pathlib.Path(sys.argv[1]).parent
with (here / "builds").open("a") as builds:
    print("started", file=builds)
pathlib.Path("_C.so").write_text("half")
while not (here / "gate").exists():
    time.sleep(0.01)
if problem := (here / "gate").read_text():
    sys.exit(problem)
pathlib.Path("_C.so").write_text("whole")
"""
# The file is run alone, which spares each rank the import of PyTorch.
LIGHT_RANK = """
import pathlib, runpy, sys
file, archive, library = map(pathlib.Path, sys.argv[1:])
print(runpy.run_path(file)["cached_binding"](archive, library, "PyTorch 9", "abc").read_text())
"""
# Plans cross between the two parts, with the standard library's types in them. So do exceptions.
REAL_RANK = """
import torch, tileformer
assert not torch.cuda.is_initialized()
from host import test_plans
test_plans.test_a_token_takes_a_launch_for_each_projection_and_attention(1)
test_plans.test_a_plans_refusal_reaches_python()
print(tileformer._C.__file__)
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start():
    """Starts Python in a group of its own, which ends with the test."""
    started = []

    def start_python(*arguments, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command, environment = [sys.executable, "-c", *arguments], os.environ | variables
        started.append(subprocess.Popen(command, env=environment, start_new_session=True, **pipes))
        return started[-1]

    yield start_python
    for process in started:
        if process.poll() is None:
            kill(process)


def kill(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


class StandIn:
    def __init__(self, folder):
        self.archive, self.library = folder / "binding.zip", folder / "library.so"
        self.gate, self._builds = folder / "gate", folder / "builds"
        self._builds.touch()
        self.write_archive("")
        self.rank = LIGHT_RANK, binding_cache.__file__, self.archive, self.library

    def write_archive(self, source):
        with zipfile.ZipFile(self.archive, "w") as archive:
            archive.writestr("building/__init__.py", "")
            archive.writestr("building/rebuild.py", STAND_IN)
            archive.writestr("csrc/module.cpp", source)

    def builds(self):
        return len(self._builds.read_text().splitlines())

    def binding(self, pytorch="PyTorch 9", commit="abc"):
        return binding_cache.cached_binding(self.archive, self.library, pytorch, commit)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    return StandIn(tmp_path)


def test_of_many_ranks_one_builds_and_all_say_what_is_happening(stand_in, start):
    ranks = [start(*stand_in.rank) for _ in range(8)]
    said = sorted(rank.stderr.readline() for rank in ranks)
    assert "building its binding for PyTorch 9" in said[0]
    assert all("waiting for another process" in line for line in said[1:])
    stand_in.gate.touch()
    assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["whole\n"] * 8
    assert stand_in.builds() == 1


def test_a_waiting_rank_takes_over_from_one_that_is_killed(stand_in, start, tmp_path):
    first = start(*stand_in.rank)
    wait_until(lambda: any(tmp_path.glob("cache/*/*/_C.so")))
    second = start(*stand_in.rank)
    assert "waiting" in second.stderr.readline()
    kill(first)
    stand_in.gate.touch()
    assert second.communicate(timeout=60)[0] == "whole\n"
    assert stand_in.builds() == 2


def test_each_pytorch_system_and_source_has_its_own_binding(stand_in, monkeypatch, capsys):
    stand_in.gate.touch()
    first = stand_in.binding()
    capsys.readouterr()
    assert stand_in.binding() == first
    assert (stand_in.builds(), capsys.readouterr().err) == (1, "")

    paths = {first, stand_in.binding(pytorch="PyTorch 10"), stand_in.binding(commit="def")}
    stand_in.write_archive("// a later release")
    paths.add(stand_in.binding())
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "9.9"))
    paths.add(stand_in.binding())
    assert len(paths) == stand_in.builds() == 5


def test_a_failure_gives_its_cause_and_is_not_kept(stand_in):
    stand_in.gate.write_text("no compiler")
    with pytest.raises(ImportError, match=r"for PyTorch 9.*failure\.log:\nno compiler"):
        stand_in.binding()
    stand_in.gate.write_text("")
    assert stand_in.binding().read_text() == "whole"


def test_a_file_system_without_locks(stand_in, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    stand_in.gate.touch()
    assert stand_in.binding().read_text() == "whole"


def test_a_cache_that_cannot_be_written(stand_in, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(stand_in.archive / "cache"))
    with pytest.raises(ImportError, match=r"Not a directory.*set TORCH_EXTENSIONS_DIR"):
        stand_in.binding()


def test_the_default_cache_is_pytorchs(stand_in, monkeypatch, tmp_path):
    monkeypatch.delenv("TORCH_EXTENSIONS_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    stand_in.gate.touch()
    assert stand_in.binding().parents[1] == Path(cpp_extension.get_default_build_root())


def test_the_same_source_gives_the_same_archive(tmp_path, monkeypatch):
    rebuild.write_archive(tmp_path / "now.zip")
    monkeypatch.setattr(time, "time", lambda: 4e9)
    rebuild.write_archive(tmp_path / "later.zip")
    assert (tmp_path / "now.zip").read_bytes() == (tmp_path / "later.zip").read_bytes()


@pytest.mark.parametrize(
    ("major", "expected"),
    [(12, ["nvidia/cublas", "nvidia/cuda_nvcc", "toolkit"]), (13, ["nvidia/cu13", "toolkit"])],
)
def test_the_headers_are_those_of_pytorchs_cuda(major, expected, tmp_path, monkeypatch):
    for name in ("nvidia/cu13", "nvidia/cu14", "nvidia/cublas", "nvidia/cuda_nvcc", "toolkit"):
        (tmp_path / name / "include").mkdir(parents=True)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path / "toolkit"))
    assert rebuild.cuda_headers(major) == [tmp_path / name / "include" for name in expected]


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match=r"Install GCC 11.*the package is g\+\+"):
        rebuild.check_tools([])


def test_headers_of_another_cuda_are_refused(tmp_path):
    for name in ("cuda_runtime_api.h", "cublasLt.h", "cusolverDn.h", "cusparse.h"):
        (tmp_path / name).write_text("#define CUDART_VERSION 11080\n")
    with pytest.raises(SystemExit, match=r"headers of CUDA \d+ are missing.*install ninja .*nv"):
        rebuild.check_tools([tmp_path])


def test_a_compiler_newer_than_the_systems_library_is_named():
    failure = "/lib/libstdc++.so.6: version `CXXABI_1.3.15' not found (required by _C.so)"
    assert "Set CXX" in rebuild.advice_for(failure)
    assert "upgrade tileformer" in rebuild.advice_for("error: 'at::cuda' has no such member")


def test_the_library_knows_neither_pytorch_nor_python():
    library = PACKAGE / "libtileformer.so"
    needed = re.findall(r"NEEDED.*\[lib(\w+)", subprocess.getoutput(f"readelf -d '{library}'"))
    assert {"cudart", "cublasLt"} <= set(needed)
    assert not [name for name in needed if re.match(r"torch|c10|python|cuda$", name)]
    exported = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert all(re.search(r" _Z[A-Z]+10tileformer", line) for line in exported.splitlines())


def compiler_without_a_toolkit(folder):
    """Some machines have CUDA's headers in a folder that every compiler searches."""
    compiler = shutil.which("c++")
    listing = subprocess.getoutput(f"LC_ALL=C {compiler} -xc++ -E -v /dev/null")
    searched = listing.split("<...> search starts here:")[1].split("End of search")[0].split()
    kept = [f"-idirafter{path}" for path in searched if not Path(path, "cuda_runtime.h").exists()]
    command = shlex.join([compiler, "-nostdinc", *kept])
    return script(folder / "c++", f'exec {command} "$@" -O0')  # which is quicker


@pytest.mark.skipif(
    not any(one.name.startswith("nvidia-cusolver") for one in importlib.metadata.distributions()),
    reason="a PyTorch that has no packages of CUDA needs a toolkit's headers",
)
def test_ranks_rebuild_the_real_binding_with_no_toolkit_after_a_killed_build(tmp_path, start):
    folder = tmp_path / "a folder"
    record = shutil.copytree(PACKAGE, folder / "tileformer") / "_build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"torch": "2.11.99"}))
    variables = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1]), *sys.path]),
        "TORCH_EXTENSIONS_DIR": str(folder / "cache"),
        "CUDA_HOME": "/no/toolkit",
        "CXX": str(compiler_without_a_toolkit(tmp_path)),
        "PATH": os.defpath,
    }
    killed = start(REAL_RANK, **variables)
    wait_until(lambda: any(folder.glob("cache/*/*/build.ninja")) or killed.poll() is not None)
    assert killed.poll() is None, killed.communicate()[1]
    kill(killed)
    assert any(folder.glob("cache/*/*/lock")), "the loader's own lock is left behind"

    ranks = [start(REAL_RANK, **variables) for _ in range(2)]
    outputs, errors = zip(*(rank.communicate(timeout=900) for rank in ranks), strict=True)
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert "".join(errors).count("building its binding for") == 1
    assert set(outputs) == {f"{next(folder.glob('cache/*/_C.so'))}\n"}
