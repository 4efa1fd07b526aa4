"""Building the binding for another PyTorch, once, into the user's cache."""

import contextlib
import fcntl
import hashlib
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

_BINDING = "_C.so"
_SHOWN_CHARACTERS = 3000


def cached_binding(archive: Path, library: Path, pytorch: str, commit: str) -> Path:
    """The binding that `archive` gives for the running PyTorch, which the last two describe."""
    folder = _cache() / f"tileformer-{_key(archive, pytorch, commit)}"
    binding = folder / _BINDING
    if binding.exists():  # so a finished cache may be read-only
        return binding
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder / "lock"):
            if not binding.exists():
                _say(
                    f"building its binding for {pytorch} in {folder}. This is done once, and takes "
                    "about a minute."
                )
                _build(archive, library, binding, pytorch)
                _say("the binding is built.")
    except OSError as error:
        raise ImportError(
            f"tileformer cannot build its binding for {pytorch}: {error}. It builds in {folder}; "
            "set TORCH_EXTENSIONS_DIR to use another folder."
        ) from error
    return binding


def _cache() -> Path:
    """Where PyTorch's loader keeps extensions. Asking it would import setuptools and start CUDA."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("TORCH_EXTENSIONS_DIR") or Path(caches, "torch_extensions")
    return Path(folder).absolute()


def _key(archive: Path, pytorch: str, commit: str) -> str:
    """One home folder can serve several machines, containers and environments."""
    system = sysconfig.get_config_var("SOABI"), platform.machine(), platform.libc_ver()
    facts = repr((pytorch, commit, system)).encode()
    return hashlib.sha256(archive.read_bytes() + facts).hexdigest()[:16]


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system ends this lock with its process, however that ends.

    It only saves work. On a file system without locks, each process builds for itself.
    """
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            _say("waiting for another process, which is building its binding.")
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError:
            pass
        yield


def _build(archive: Path, library: Path, binding: Path, pytorch: str) -> None:
    """In a new folder, so that no lock or half-written file of a killed build is met again.

    And in a new process, since PyTorch's loader reads the environment, and starts CUDA.
    """
    with tempfile.TemporaryDirectory(dir=binding.parent, ignore_cleanup_errors=True) as folder:
        with zipfile.ZipFile(archive) as files:
            files.extractall(folder)
        modules = os.pathsep.join([folder, *map(os.path.abspath, sys.path)])
        result = subprocess.run(
            [sys.executable, "-m", "building.rebuild", library.absolute()],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": modules},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if result.returncode != 0:
            log = binding.with_name("failure.log")
            log.write_text(result.stdout)
            raise ImportError(
                f"tileformer could not build its binding for {pytorch}. This is the end of {log}:"
                f"\n{result.stdout[-_SHOWN_CHARACTERS:].strip()}"
            )
        Path(folder, _BINDING).replace(binding)  # whole, or not at all


def _say(message: str) -> None:
    print(f"tileformer: {message}", file=sys.stderr, flush=True)
