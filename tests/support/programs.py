"""Stand-ins for the programs that a build runs."""


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def fake_toolkit(folder, version):
    """A CUDA_HOME whose nvcc can only give its version."""
    script(folder / "bin" / "nvcc", f"echo 'Cuda compilation tools, release {version}, V{version}'")
    return str(folder)
